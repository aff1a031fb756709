"""Several `vllm serve` processes behind the example proxy and router, and data parallelism."""

import contextlib
import json
import os
import re
import shlex
import urllib.request
from pathlib import Path

import pytest

from kvferry import Client, shared_array
from kvferry_bench.vllm_engine import connector_config
from kvferry_engine.local_cluster import LocalCluster
from kvferry_vllm import build_prompt
from tests.events.subscriber import Subscriber, endpoints, publishing
from tests.support import PORT, ROOT, Group, documented_cluster, free_port, http_get, wait_until
from tests.vllm.remote_engine import MARKS, SMOL, B, Engine, prompt, running

pytestmark = [*MARKS, pytest.mark.matrix]
ON_A_CPU = f"""--dtype float32 --enforce-eager --max-model-len 512 --kv-cache-memory-bytes 256M
    --block-size {B} --enable-prompt-tokens-details --no-enable-prefix-caching
    --gpu-memory-utilization 0.1"""


@contextlib.contextmanager
def serving(*commands):
    """Run Python commands that take --port, and yield their URLs once all of them listen."""
    python, ports = Path(os.environ["VLLM_ENV"], "bin/python"), [free_port() for _ in commands]
    # On a CPU, vLLM otherwise wants a NUMA node for each data-parallel replica.
    environment = {"VLLM_CPU_SIM_MULTI_NUMA": "1", "VLLM_CPU_OMP_THREADS_BIND": "auto"}
    environment["VLLM_ENABLE_V1_MULTIPROCESSING"] = "1"

    def answers(process, port):
        assert process.poll() is None
        with contextlib.suppress(OSError):
            return http_get(f"127.0.0.1:{port}", "/health")

    with contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(running([python, *command, "--port", port], environment, cwd=ROOT))
            for command, port in zip(commands, ports, strict=True)
        ]
        wait_until(lambda: all(map(answers, processes, ports)), 300)
        yield [f"http://127.0.0.1:{port}" for port in ports]


def vllm(arguments):
    return ["-m", "vllm.entrypoints.cli.main", "serve", *arguments, *ON_A_CPU.split()]


def complete(url, headers=(), path="/v1/completions", **body):
    """Return the answer's headers and its body."""
    headers = {"Content-Type": "application/json", **dict(headers)}
    body = json.dumps({"max_tokens": 8, "temperature": 0, "ignore_eos": True} | body).encode()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(urllib.request.Request(url + path, body, headers), timeout=120) as answer:
        return answer.headers, json.load(answer)


def cached_tokens(answer):
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.fixture(scope="module")
def documented():
    """Run the manual's example. Yield a client, and a function that runs a page's Python line."""
    page = (ROOT / "docs/vllm.md").read_text().partition("## Prefill and decode")[2]
    with documented_cluster(page) as address, Client(address) as client:
        page = page.replace("127.0.0.1:7420", address)
        commands = re.findall(r"vllm serve (.*?}}')", re.sub(r"--port \d+", "", page), re.S)
        with serving(*(vllm(shlex.split(command)) for command in commands)) as (prefill, decode):

            def example(name):
                [line] = re.findall(r"^python (examples.*)", (ROOT / name).read_text(), re.M)
                line = line.replace("127.0.0.1:7420", address)
                line = line.replace("http://127.0.0.1:8001", prefill)
                return serving(line.replace("http://127.0.0.1:8002", decode).split())

            yield client, example, decode


def test_the_manuals_proxy_hands_a_prompt_from_prefill_to_decode(documented):
    client, example, decode = documented
    text = "The capital of France is"
    chat = {"path": "/v1/chat/completions", "messages": [{"role": "user", "content": text}]}
    with example("docs/vllm.md") as [proxy]:
        for body in ({"prompt": text}, chat):
            _, expected = complete(decode, cache_salt="apart", **body)
            assert complete(proxy, **body)[1]["choices"] == expected["choices"]
    wait_until(lambda: client.state().groups["prefill"].handoffs == {"taken": 2})


def test_the_example_router_sends_a_request_to_the_group_that_has_its_prompt(documented):
    client, example, decode = documented
    text = " ".join(map(str, range(40)))
    chat = {"path": "/v1/chat/completions", "messages": [{"role": "user", "content": text}]}
    with example("docs/routers.md") as [router]:
        for body in ({"prompt": text}, {"prompt": prompt("routed"), "cache_salt": "a"}, chat):
            complete(decode, **body)
            Group(client, [], "decode").assert_drained()
            headers, answer = complete(router, **body)
            assert (headers["X-Group"], cached_tokens(answer) >= 3 * B) == ("decode", True)
        assert complete(router, prompt=prompt("new"))[0]["X-Group"] == "prefill"


def test_data_parallel_replicas_have_a_group_each_and_share_and_hand_off():
    prompts = {name: prompt(name) for name in ("stored", "handed", "damaged")}
    with Engine() as plain:
        expected = {name: plain.generate(tokens)["logprob"] for name, tokens in prompts.items()}

    def ask(url, replica, name, **body):
        """Return the number of cached tokens, and whether the output is right."""
        headers = {"X-data-parallel-rank": str(replica)}
        _, answer = complete(url, headers, prompt=prompts[name], logprobs=0, **body)
        logprob = sum(answer["choices"][0]["logprobs"]["token_logprobs"])
        return cached_tokens(answer), logprob == pytest.approx(expected[name], abs=2e-3)

    with LocalCluster() as cluster, Client(cluster.address) as client:
        groups = [
            Group(client, cluster.add_group(group=name, host_size="256m", **PORT), name)
            for name in ("replica-0", "replica-1")
        ]
        config = json.dumps(connector_config(leader=cluster.address, group="replica-{replica}"))
        flags = ["--host", "127.0.0.1", "--data-parallel-size", "2", "--api-server-count", "1"]
        command = vllm([SMOL, *flags, "--kv-transfer-config", config])
        with serving(command) as [url]:
            assert ask(url, 0, "stored") == (0, True)
            wait_until(lambda: groups[0].state().cache.stored_blocks == 4)
            assert groups[1].state().cache.stored_blocks == 0
        with serving(command) as [url]:
            assert [ask(url, replica, "stored") for replica in (0, 1)] == [(4 * B, True)] * 2
            prefill = {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
            _, answer = complete(
                url, {"X-data-parallel-rank": "1"}, prompt=prompts["handed"], **prefill
            )
            assert ask(url, 0, "handed", kv_transfer_params=answer["kv_transfer_params"])[1]
            wait_until(lambda: groups[1].state().handoffs == {"taken": 1})
            store_a_wrong_block(groups[0], prompts["damaged"])
            assert ask(url, 1, "damaged") == (B, False)


def store_a_wrong_block(group, tokens):
    state = group.state()
    memory = shared_array((1, state.workers[0].block_bytes))
    memory[:] = 0x3F
    with group.client.attach("wrong", memory, group=group.name, format=state.format):
        cache = group.open_cache(pool="wrong", block_tokens=B)
        cache.store(build_prompt(tokens[:B], state.format.model_id, B), [0]).result()


def test_an_engine_that_sends_its_tokens_has_its_blocks_published(tmp_path):
    with publishing(tmp_path) as (cluster, _):
        cluster.add_group(host_size="256m")
        tokens, config = (
            prompt("published"),
            connector_config(leader=cluster.address, send_tokens=True),
        )
        with Engine(config) as engine, Subscriber(endpoints(cluster.leader)) as subscriber:
            engine.generate(tokens, salt="tenant")
            subscriber.wait_for(lambda _: any("token_ids" in event for event in subscriber.events))
    [stored] = [event for event in subscriber.events if event["type"] == "BlockStored"]
    assert (stored["token_ids"], stored["cache_salt"]) == (tokens[: 4 * B], "tenant")
