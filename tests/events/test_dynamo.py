"""Dynamo's own indexer, fed by a real leader. It listens everywhere, so it has no network."""

import contextlib
import json
import random
import socket
import subprocess
import urllib.request

import pytest

from kvferry import PLACEHOLDER, FullAttention, SlidingWindow
from tests.cache.engine import Engine
from tests.events.subscriber import (
    add_group,
    endpoints,
    pools,
    publishing,
    wait_until_offloaded,
    wait_until_saved,
)
from tests.network import in_loopback_network
from tests.support import free_port, http_get, restart, wait_until

pytestmark = pytest.mark.needs("dynamo-indexer")
HEX_SALT = "5f" * 32  # It looks like the digest of an image.
NAMES = [{}, {"cache_salt": "tenant"}, {"lora_name": "sql"}]
NAMES += [{"cache_salt": HEX_SALT}, {"cache_salt": "tenant", "lora_name": "sql"}]


class Indexer:
    def __init__(self, address):
        self._address, self._instances = address, {}

    def register(self, leader, group):
        self._instances[group] = instance = len(self._instances) + 1
        found = endpoints(leader, group)
        urls = {name: found[name] for name in ("endpoint", "replay_endpoint")}
        self._post("/register", instance_id=instance, block_size=4, **urls)

    def query(self, tokens, **names):
        """Return each group's matched tokens: in all, and in host memory."""
        found = self._post("/query", token_ids=list(tokens), **names)["instances"]
        scores = {group: found.get(str(n), {}) for group, n in self._instances.items()}
        return {g: (s.get("longest_matched", 0), s.get("cpu", 0)) for g, s in scores.items()}

    def _post(self, path, **body):
        data, headers = json.dumps(body | {"model_name": "m"}), {"Content-Type": "application/json"}
        request = urllib.request.Request(f"http://{self._address}{path}", data.encode(), headers)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(request, timeout=10) as response:
            return json.load(response)


@contextlib.contextmanager
def running_indexer():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "it would be exposed"
    port = free_port()

    def is_up():
        assert process.poll() is None
        with contextlib.suppress(OSError):
            return http_get(f"127.0.0.1:{port}", "/health")[0] == 200

    with subprocess.Popen(["dynamo-indexer", "--port", str(port)]) as process:
        try:
            wait_until(is_up, 60)
            yield Indexer(f"127.0.0.1:{port}")
        finally:
            process.kill()


def prompt_of(engine, tokens, names):
    """Build a prompt as a connector does, with a salt and an adapter that no router knows."""
    names = {"cache_salt": "", "lora_name": ""} | names
    salt, adapter = json.dumps(["identity", names["cache_salt"]]), names["lora_name"].encode().hex()
    return engine.cache.prompt(tokens, salt=salt, adapter=adapter, **names)


@in_loopback_network
def test_the_indexer_agrees_with_locate_through_stores_evictions_and_restarts(tmp_path):
    rng, stored = random.Random(1), []
    with publishing(tmp_path) as (cluster, client), running_indexer() as indexer:
        settings = {"a": pools(tmp_path / "a", on_disk=48), "b": pools(host=24)}
        groups = [add_group(cluster, client, name, **each) for name, each in settings.items()]
        a, b = engines = [Engine(group, send_tokens=True, policy="lru") for group in groups]

        def store(count):
            for _ in range(count):
                tokens, names = rng.choice(stored[-3:] or [([], {})])
                if rng.random() < 0.6:
                    tokens, names = [], rng.choice(NAMES)
                tokens = tokens[:8] + [rng.randrange(200_000) for _ in range(rng.randint(4, 14))]
                stored.append((tokens, names))
                for engine in rng.sample(engines, rng.randint(1, 2)):
                    engine.store(prompt_of(engine, tokens, names))
                    wait_until_offloaded(engine.group)

        def check(indexer):
            """Wait for agreement on every prompt under every name, and return a's and b's sums."""
            queries = [(tokens, names) for tokens, _ in stored for names in NAMES]
            located = [client.locate(prompt_of(a, *query), group="a").result() for query in queries]
            expected = [{name: hits.get(name, 0) for name in "ab"} for hits in located]

            def overlaps():
                answers = (indexer.query(tokens, **names) for tokens, names in queries)
                return [{name: hit for name, (hit, _) in each.items()} for each in answers]

            with contextlib.suppress(AssertionError):
                wait_until(lambda: overlaps() == expected)
            assert overlaps() == expected
            return [sum(each[name] for each in expected) for name in "ab"]

        def wait_ready():
            for group in groups:
                client.wait_ready(group.name, timeout=30)

        for name in "ab":
            indexer.register(cluster.leader, name)
        for names in NAMES:
            stored.append((list(range(8)), names))
            a.store(prompt_of(a, range(8), names))
        assert check(indexer) == [8 * len(NAMES) ** 2, 0]
        store(4)
        assert all(check(indexer))

        store(30)
        assert all(e.tier(t).evicted_blocks for e, t in [(a, "host"), (a, "disk"), (b, "host")])
        before = check(indexer)
        scores = [indexer.query(tokens, **names)["a"] for tokens, names in stored]
        assert any(hit and not on_host for hit, on_host in scores), "no hit was only on disk"

        wait_until_saved(cluster.leader)
        restart(cluster.leader)
        wait_ready()
        assert check(indexer) == before
        store(6)  # This evicts blocks that only the first leader has announced.
        before = check(indexer)

        # Host memory is lost while no leader is there to see it.
        wait_until_saved(cluster.leader)
        for daemon in cluster.daemons:
            daemon.kill()
        for daemon in cluster.daemons:
            daemon.start()
            daemon.wait_ready()
        wait_ready()
        on_a, on_b = check(indexer)
        assert (on_a > 0, on_b, before[1] > 0) == (True, 0, True)

        with running_indexer() as late:
            for name in "ab":
                late.register(cluster.leader, name)
            assert check(late) == [on_a, 0]

        a.cache.reset().result()
        assert check(indexer) == [0, 0]


@in_loopback_network
def test_the_indexer_differs_from_locate_where_the_manual_says(tmp_path):
    with publishing(tmp_path) as (cluster, client), running_indexer() as indexer:
        mixed = add_group(cluster, client, "mixed", **pools(tmp_path / "disk"))
        hybrid = add_group(cluster, client, "hybrid", **pools())
        for group in (mixed, hybrid):
            indexer.register(cluster.leader, group.name)

        # Two blocks that are only on disk are followed by two that are only in host memory.
        engine = Engine(mixed, send_tokens=True, policy="lru", spare_disk=True)
        engine.store(engine.cache.prompt(range(8)))
        engine.reuse(engine.cache.prompt(range(8)))
        wait_until_offloaded(mixed)
        engine.store(engine.cache.prompt(range(100, 164)))
        engine.store(prompt := engine.cache.prompt(range(16)))
        assert client.locate(prompt, group="mixed").result()["mixed"] == 16
        wait_until(lambda: indexer.query(range(100, 164))["mixed"] == (56, 56))
        assert indexer.query(range(16))["mixed"] == (8, 0)

        # The window has only the last block, so no shorter prefix can be reused.
        layers = [SlidingWindow(4), FullAttention()]
        engine = Engine(hybrid, send_tokens=True, layer_groups=layers)
        window, full = engine.compute(prompt)
        engine.cache.store(prompt, [[PLACEHOLDER] * 3 + window[3:], full]).result()
        wait_until(lambda: indexer.query(range(16))["hybrid"] == (16, 16))
        assert client.locate(prompt, group="hybrid").result()["hybrid"] == 16
        assert client.locate(engine.cache.prompt(range(8)), group="hybrid").result()["hybrid"] == 0
        assert indexer.query(range(8))["hybrid"] == (8, 8)

        # The same tokens under other keys, as another model's, lose to those that came first.
        rival = Engine(add_group(cluster, client, "rival", **pools()), send_tokens=True)
        indexer.register(cluster.leader, "rival")
        for tokens in (range(16), range(200, 208)):
            rival.store(rival.cache.prompt(tokens, salt="other weights", cache_salt=""))
        wait_until(lambda: indexer.query(range(200, 208))["rival"] == (8, 8))
        assert indexer.query(range(16))["rival"] == (0, 0)
