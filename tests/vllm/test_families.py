"""Hits and handoffs for each family of models, compared with an engine that has no connector.

The weights are random, so the tests compare log-probabilities, and controls show that one damaged
block is enough to change those. Each engine's own KV is overwritten before every request.
"""

import contextlib
import itertools
import mmap
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from kvferry import Client
from kvferry_bench.vllm_engine import connector_config
from kvferry_engine.local_cluster import LocalCluster
from kvferry_vllm import build_prompt
from tests.support import PORT, Group, metric, restart, wait_until
from tests.vllm.families import FAMILIES
from tests.vllm.remote_engine import MARKS, Engine, prompt, run, same, vllm_minor_version, wait_idle

pytestmark = MARKS
IN_CI = "LFM2", "DeepSeek V4", "Qwen3-Next with MTP"
_seeds = itertools.count()


class Fleet:
    """Two groups with an engine each. `here` has replaced an engine that stored `old_tokens`."""

    def __init__(self, name, folder, stack):
        self.name, self.family = name, FAMILIES[name]
        options = self.family.write(folder / "model")
        cluster = stack.enter_context(LocalCluster(silence_limit=30))
        self.client = stack.enter_context(Client(cluster.address))
        disk = {"disk_dir": folder / "disk", "disk_size": "1g"}
        workers = cluster.add_group(self.family.ranks, host_size="1g", **disk, **PORT)
        self.group = Group(self.client, workers)
        cluster.add_group(self.family.ranks, group="there", host_size="256m", **PORT)

        def engine(group):
            return Engine(connector_config(leader=cluster.address, group=group), **options)

        with engine("default") as earlier:
            self.layers = SimpleNamespace(**earlier.layers())
            self.block = self.layers.block_tokens
            self.old_tokens = self.new_prompt()
            run(earlier, self.old_tokens)
            wait_idle(earlier)
        engines = [engine("default"), engine("there")]
        if not self.family.is_stand_in:
            engines.append(Engine(**options))
        # They start side by side.
        with ThreadPoolExecutor() as threads:
            self.here, self.there, *self._plain = threads.map(stack.enter_context, engines)

    def new_prompt(self, blocks=3, more_tokens=9):
        return prompt(next(_seeds), blocks * self.block + more_tokens)

    def store(self, tokens, **options):
        output = run(self.here, tokens, **options)
        wait_idle(self.here)
        self.group.assert_drained()
        return output

    def is_right(self, output, tokens):
        """Return whether the output is that of a run without kvferry."""
        if self._plain:
            [plain] = self._plain
            assert plain.reset(connector=False)
            return same(output, plain.generate(tokens), self.family.tolerance)
        cold = run(self.there, tokens, salt=f"apart {next(_seeds)}")
        assert (cold["cached"], cold["logprob"]) == (0, 0)
        return same(output, cold, self.family.tolerance)

    def check(self, output, tokens, *, cached):
        """Assert that the output is right, and that this many tokens were loaded, if any can be."""
        assert output["cached"] == (cached if self.layers.is_cacheable else 0)
        assert self.is_right(output, tokens)

    def damage_disk(self, find_offset):
        """Restart the last rank's worker, after changing its disk pool at `find_offset(bytes)`."""
        worker = self.group.workers[-1]
        worker.kill()
        files = worker.settings["disk_dir"].glob(f"default.{self.family.ranks - 1}.*")
        data = max(files, key=lambda file: file.stat().st_size)
        with data.open("r+b") as file, mmap.mmap(file.fileno(), 0) as content:
            content[find_offset(content)] ^= 1
        wait_until(
            lambda: self.here.generate(self.new_prompt(1)) and not self.here.status()["connected"]
        )
        return restart(worker)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=[pytest.mark.matrix] * (name not in IN_CI)) for name in FAMILIES
    ],
)
def fleet(request, tmp_path_factory):
    if vllm_minor_version() not in FAMILIES[request.param].versions:
        pytest.skip("this version of vLLM cannot run the family here")
    with contextlib.ExitStack() as stack:
        yield Fleet(request.param, tmp_path_factory.mktemp("family"), stack)


def only_if(condition):
    if not condition:
        pytest.skip("it does not concern this family")


def test_an_engine_hits_what_the_engine_before_it_stored(fleet):
    fleet.check(run(fleet.here, fleet.old_tokens), fleet.old_tokens, cached=3 * fleet.block)


def test_an_engine_in_another_group_hits(fleet):
    tokens = fleet.new_prompt()
    fleet.check(fleet.store(tokens), tokens, cached=0)
    fleet.check(run(fleet.there, tokens), tokens, cached=3 * fleet.block)


def test_a_hit_with_one_block_damaged_is_wrong(fleet):
    only_if(fleet.layers.is_cacheable)
    tokens = fleet.new_prompt()
    fleet.store(tokens)
    for layer_group in range(fleet.layers.cache_groups):
        fleet.here.damage_loads(layer_group)
        output = run(fleet.here, tokens)
        fleet.here.clear_faults()
        assert (output["cached"], fleet.is_right(output, tokens)) == (3 * fleet.block, False)


@pytest.mark.parametrize("more_tokens", [0, 1, 9])
def test_a_prompt_is_handed_off(fleet, more_tokens):
    tokens = fleet.new_prompt(2, more_tokens)
    wait_idle(fleet.here)
    output = run(fleet.there, tokens, params=fleet.here.prefill(tokens))
    assert (output["cached"], fleet.is_right(output, tokens)) == (len(tokens) - 1, True)


def test_a_handoff_with_one_block_damaged_is_wrong(fleet):
    tokens = fleet.new_prompt(1)
    fleet.there.damage_takes()
    output = run(fleet.there, tokens, params=fleet.here.prefill(tokens))
    fleet.there.clear_faults()
    assert (output["cached"], fleet.is_right(output, tokens)) == (len(tokens) - 1, False)


def test_a_prompt_that_fills_its_last_block_never_resumes_from_a_state_beyond_it(fleet):
    tokens = fleet.new_prompt(3, 0)
    fleet.store([*tokens, 7, 7, 7])
    fleet.store(tokens)
    output = run(fleet.here, tokens)
    assert fleet.is_right(output, tokens)
    if fleet.layers.can_rewind and not fleet.layers.lookahead_tokens:
        assert output["cached"] == len(tokens) - 1
    else:
        assert output["cached"] in (0, 2 * fleet.block)


@pytest.mark.parametrize("more_tokens", [0, 5])
def test_a_prompt_that_leaves_another_in_the_middle_hits_only_what_is_right_for_it(
    fleet, more_tokens
):
    first = fleet.new_prompt()
    fleet.store(first)
    shared = 2 * fleet.block + more_tokens
    tokens = [*first[:shared], 7, *fleet.new_prompt(0)]
    output = run(fleet.here, tokens)
    if fleet.layers.is_recurrent or fleet.name == "DeepSeek V4":
        # One chunk computed the first prompt, so there is no state from its middle.
        fleet.check(output, tokens, cached=0)
    else:
        blocks = (shared - fleet.layers.lookahead_tokens) // fleet.block
        fleet.check(output, tokens, cached=blocks * fleet.block)


def test_the_next_turn_hits_an_answer_that_crossed_several_blocks(fleet):
    only_if(fleet.layers.is_cacheable)
    question = fleet.new_prompt(2, -3)
    answer = fleet.store(question, new=fleet.block + 12)["tokens"]
    tokens = [*question, *answer, 7]
    # Before 0.35, vLLM keeps a state from the prompt, but none from the answer.
    blocks = 1 if fleet.layers.is_recurrent and vllm_minor_version() < 35 else 3
    fleet.check(run(fleet.here, tokens), tokens, cached=blocks * fleet.block)


def test_a_state_is_loaded_when_the_engine_has_kept_only_the_attention_blocks(fleet):
    only_if(fleet.layers.is_recurrent and fleet.layers.is_cacheable)
    tokens = fleet.new_prompt()
    run(fleet.here, tokens)
    wait_until(lambda: not fleet.here.status()["held"])
    assert fleet.here.evict_states()
    fleet.check(fleet.here.generate(tokens), tokens, cached=3 * fleet.block)


def test_the_draft_layers_have_the_same_bytes_after_a_hit_as_after_a_cold_run(fleet):
    """With the stand-in worker, every test checks this."""
    only_if(fleet.layers.lookahead_tokens and not fleet.family.is_stand_in)
    tokens, digests, hits = fleet.new_prompt(), [], []
    for _ in ("cold", "hit"):
        wait_idle(fleet.here)
        fleet.here.add("drafts", tokens, new=40)
        wait_until(lambda: not fleet.here.status()["loading"] and fleet.here.status()["held"])
        fleet.here.step(3)
        digests.append(fleet.here.kv_digests("drafts")[:3])
        hits.append(fleet.here.finish()["drafts"]["cached"])
    assert (hits, digests[0], len(set(digests[0]))) == ([0, 3 * fleet.block], digests[1], 3)


def test_a_router_finds_the_blocks(fleet):
    only_if(fleet.layers.is_cacheable)
    tokens, state = fleet.new_prompt(), fleet.group.state()
    fleet.store(tokens, salt="tenant")
    [identity] = {pool.identity for pool in state.pools.values() if pool.identity}
    for salt, cached in (("tenant", 3 * fleet.block), (None, 0)):
        built = build_prompt(tokens, identity, state.format.block_tokens, cache_salt=salt)
        assert fleet.client.locate(built).result() == {"default": cached, "there": 0}


def test_a_sleeping_engine_is_detached_and_hits_as_soon_as_it_wakes(fleet):
    """vLLM's CPU worker ignores sleep."""
    only_if(fleet.family.is_stand_in)
    tokens = fleet.new_prompt()
    run(fleet.here, tokens, new=1)  # Its store is still under way when the request ends.
    fleet.here.sleep(reset_connector=False)
    wait_until(lambda: not any(pool.attached for pool in fleet.group.state().pools.values()))
    fleet.here.wake_up()
    fleet.check(fleet.here.generate(tokens), tokens, cached=3 * fleet.block)


def test_a_hit_ends_where_the_sparse_index_is_damaged(fleet):
    only_if(fleet.name in ("DeepSeek V3.2", "DeepSeek V4", "GLM-5 with MTP"))
    tokens = fleet.new_prompt()
    fleet.store(tokens[: 2 * fleet.block + 9])
    fleet.store(tokens)
    index = bytes.fromhex(fleet.here.index_bytes(tokens[: 2 * fleet.block + 8]))
    worker = fleet.damage_disk(lambda content: content.find(index[:64]))
    fleet.check(run(fleet.here, tokens), tokens, cached=2 * fleet.block)
    assert metric(worker, "kvferry_worker_disk_blocks_lost_total") == 1


def test_all_stages_agree_on_a_shorter_hit_when_one_cannot_read_a_block(fleet):
    only_if(fleet.family.ranks > 1)
    fleet.group.open_cache(block_tokens=fleet.block, reset=True)
    tokens = fleet.new_prompt()
    fleet.store(tokens)
    # The header occupies the first slot.
    third_block = 3 * fleet.group.state().workers[1].block_bytes
    worker = fleet.damage_disk(lambda _: third_block)
    fleet.check(run(fleet.here, tokens), tokens, cached=2 * fleet.block)
    assert metric(worker, "kvferry_worker_disk_blocks_lost_total") == 1
