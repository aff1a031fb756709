"""A vLLM worker that needs no GPU and no weights, for the models that cannot run on a CPU.

The rest of the engine is real: its scheduler, its cache specs and memory layout as `model_specs`
gets them for an H100, and the connector. In place of KV, this worker writes a hash of the layer's
name and of every token that the KV would depend on. When a request starts with tokens that are
already computed, it checks all that each layer would read for the next token. The number of layers
that find anything wrong, negated, is the log-probability of the first token that it samples.
"""

import contextlib
import hashlib
from dataclasses import dataclass, field

import numpy as np
import torch

from tests.vllm import model_specs  # isort: split

from vllm.distributed import kv_transfer
from vllm.v1.outputs import DraftTokenIds, KVConnectorOutput, LogprobsLists, ModelRunnerOutput
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
from vllm.v1.worker.utils import allocate_kv_cache
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from kvferry_vllm.allocation import Allocator


def digest(*values):
    return int.from_bytes(hashlib.blake2b(repr(values).encode(), digest_size=8).digest())


def extended(hashes, tokens):
    """Return the hashes of all prefixes, where item n is that of the first n tokens."""
    hashes = list(hashes)
    for token in tokens:
        hashes.append(digest(hashes[-1], token))
    return hashes


def next_token(prefix_hash):
    return 10 + prefix_hash % 490


@dataclass
class Sequence:
    """One request, with its block tables as a model runner has them."""

    hashes: list
    computed: int
    tables: list
    forced_token: int | None
    wrong_layers: int = 0
    drafts: list = field(default_factory=list)


class Layer:
    """One layer's cache, as bytes of shape (blocks, heads, slots, bytes in a slot)."""

    def __init__(self, name, cache, group_index, group, lookahead):
        self.name, self._seed = name, np.uint64(digest(name))
        self.pages = cache.view(torch.uint8).numpy()
        self._group_index, self._block_tokens = group_index, group.block_size
        self._params, self.lookahead = group.manager_config.params, lookahead
        self._manager = group.manager_cls.__name__

    def values(self, hashes, ends):
        """Return the bytes of a slot for each of the prefixes of these lengths."""
        words = np.array([hashes[min(end, len(hashes) - 1)] for end in ends], np.uint64)
        pattern = (words ^ self._seed).view(np.uint8).reshape(-1, 1, 8)
        width = self.pages.shape[-1]
        return np.tile(pattern, -(-width // 8))[..., :width]


class AttentionLayer(Layer):
    """Has a slot for each token, or for each run of tokens that it compresses into one."""

    def write(self, sequence, hashes, end, accepted_end, checkpoints):
        slots, values = self._slots(sequence, hashes, sequence.computed, end)
        self.pages[slots] = values

    def is_right(self, sequence):
        first, end = 0, sequence.computed
        if self._manager == "SlidingWindowManager":
            first = max(end - self._params.sliding_window + 1, 0)
        slots, values = self._slots(sequence, sequence.hashes, first, end)
        return (self.pages[slots] == values).all()

    def _slots(self, sequence, hashes, first, end):
        per_block = self.pages.shape[2]
        tokens = self._block_tokens // per_block
        numbers = np.arange(first // tokens, end // tokens)
        blocks = np.array(sequence.tables[self._group_index])[numbers // per_block]
        values = self.values(hashes, (numbers + 1) * tokens + self.lookahead)
        return (blocks, slice(None), numbers % per_block), values


class RecurrentLayer(Layer):
    """Has one state in a block, and puts it where vLLM's kernels do in the mode "align"."""

    def write(self, sequence, hashes, end, accepted_end, checkpoints):
        table, start = sequence.tables[self._group_index], sequence.computed
        running = (end - 1) // self._block_tokens
        # A step with drafts leaves a state for each of its tokens, in consecutive blocks.
        ends = range(start + 1, end + 1) if sequence.drafts else [end]
        states = dict(zip(table[running:], ends, strict=False))
        boundary = accepted_end // self._block_tokens
        if sequence.drafts and boundary * self._block_tokens > start:
            states[table[boundary - 1]] = boundary * self._block_tokens
        if checkpoint := checkpoints.get(self._group_index):
            states[checkpoint[1]] = start + checkpoint[0]
        for block, state_end in states.items():
            self.pages[block] = self.values(hashes, [state_end])

    def is_right(self, sequence):
        block = sequence.tables[self._group_index][(sequence.computed - 1) // self._block_tokens]
        return (self.pages[block] == self.values(sequence.hashes, [sequence.computed])).all()


class RingLayer(Layer):
    """Has the latest tokens in one block. They are needed until a compressor has used them."""

    def write(self, sequence, hashes, end, accepted_end, checkpoints):
        self.pages[sequence.tables[self._group_index][0]] = self.values(hashes, [accepted_end])

    def is_right(self, sequence):
        page = self.pages[sequence.tables[self._group_index][0]]
        is_needed = sequence.computed % 128
        return not is_needed or (page == self.values(sequence.hashes, [sequence.computed])).all()


_LAYERS = {"MambaManager": RecurrentLayer, "CircularBufferManager": RingLayer}


class StandInWorker(WorkerBase):
    """The worker that vLLM makes when it is given this class as `worker_cls`."""

    def init_device(self):
        self._sequences, self._drafts = {}, None
        self._cleanup = contextlib.ExitStack()
        self._cleanup.enter_context(model_specs.first_rank_of(1))

    def load_model(self):
        model_specs.build_model(self.vllm_config)

    def get_kv_cache_layer_configs(self):
        return get_kv_cache_layer_configs(self.vllm_config)

    def determine_available_memory(self):
        return 512 << 20

    def initialize_from_config(self, config):
        assert not self.cache_config.enable_extensible_kv_cache  # It has no CUDA IPC handle.
        self.cache_config.num_gpu_blocks = config.num_blocks
        kv_transfer.ensure_kv_transfer_initialized(self.vllm_config, config)
        self._connector = kv_transfer.get_kv_transfer_group()
        layout = self.cache_config.get_resolved_kv_cache_layout()
        with Allocator():
            caches = allocate_kv_cache(config, torch.device("cpu"), layout)
        self._connector.register_kv_caches(caches)
        modules = self.compilation_config.static_forward_context
        lookahead = self.vllm_config.num_prefill_lookahead_tokens
        self._layers = [
            _LAYERS.get(group.manager_cls.__name__, AttentionLayer)(
                name, caches[name], index, group, lookahead * modules[name].is_draft_layer
            )
            for index, group in enumerate(config.kv_cache_groups)
            for name in group.layer_names
        ]
        assert any(modules[name].is_draft_layer for name in caches) == bool(lookahead)

    def get_kv_connector_handshake_metadata(self):
        return {(0, 0): self._connector.get_handshake_metadata()}

    def compile_or_warm_up_model(self):
        return CompilationTimes(0, 0)

    def get_supported_tasks(self):
        return ("generate",)

    def sleep(self, level):
        self._connector.unregister_kv_caches()
        for layer in self._layers:
            layer.pages[:] = 0

    def wake_up(self, tags):
        self._connector.restore_kv_caches()

    def index_bytes(self, tokens):
        index = next(layer for layer in self._layers if "indexer.k_cache" in layer.name)
        return index.values(extended([0], tokens), [len(tokens)]).tobytes()

    def shutdown(self):
        kv_transfer.ensure_kv_transfer_shutdown()

    def _do_nothing(self, *_):
        pass

    reset_encoder_cache = set_kv_cache_reclaimable = synchronize_device = _do_nothing

    def execute_model(self, step):
        self._connector.bind_connector_metadata(step.kv_connector_metadata)
        self._prepare(step)
        ids = list(step.num_scheduled_tokens)
        sampled = [self._compute(step, request_id) for request_id in ids]
        results = self._connector.get_transfer_results(step.finished_req_ids)
        report = KVConnectorOutput(
            finished_recving=results.finished_recving,
            failed_recving=results.failed_recving,
            kv_connector_worker_meta=self._connector.build_connector_worker_meta(),
        )
        self._connector.clear_connector_metadata()
        self._drafts = DraftTokenIds(ids, [self._sequences[each].drafts for each in ids])
        logprobs = self._logprobs(ids, sampled)
        self._output = ModelRunnerOutput(ids, sampled, logprobs, kv_connector_output=report)
        return None if ids else self._output

    def sample_tokens(self, _):
        return self._output

    def take_draft_token_ids(self):
        return self._drafts

    def _prepare(self, step):
        """Zero and copy blocks, and follow the requests' block tables."""
        for layer in self._layers:
            layer.pages[step.new_block_ids_to_zero or []] = 0
            for source, target in step.kv_cache_block_copies or []:
                layer.pages[target] = layer.pages[source]
        for new in step.scheduled_new_reqs:
            [forced] = new.sampling_params.allowed_token_ids or [None]
            hashes, tables = extended([0], new.prefill_token_ids), list(map(list, new.block_ids))
            sequence = Sequence(hashes, new.num_computed_tokens, tables, forced)
            if sequence.computed:
                sequence.wrong_layers = sum(not layer.is_right(sequence) for layer in self._layers)
            self._sequences[new.req_id] = sequence
        running = step.scheduled_cached_reqs
        for request_id, new_blocks in zip(running.req_ids, running.new_block_ids, strict=True):
            for table, blocks in zip(self._sequences[request_id].tables, new_blocks or ()):  # noqa: B905
                table += blocks

    def _compute(self, step, request_id):
        """Write the KV of a request's scheduled tokens, and return the tokens that it samples."""
        sequence = self._sequences[request_id]
        del sequence.drafts[len(step.scheduled_spec_decode_tokens.get(request_id, ())) :]
        end = sequence.computed + step.num_scheduled_tokens[request_id]
        known, sampled = len(sequence.hashes) - 1, []
        with_drafts = extended(sequence.hashes, sequence.drafts)
        if end >= known:
            for position, draft in enumerate([*sequence.drafts, None], known):
                sampled.append(sequence.forced_token or next_token(with_drafts[position]))
                if draft != sampled[-1]:
                    break
        sequence.hashes = extended(sequence.hashes, sampled)
        accepted_end = len(sequence.hashes) - 2 if sampled else end
        checkpoints = {
            group: by_request.get(request_id)
            for group, by_request in (step.mamba_prefill_checkpoints or {}).items()
        }
        for layer in self._layers:
            # A draft layer runs after the sampler. The others also compute the rejected tokens.
            hashes = sequence.hashes if layer.lookahead else with_drafts
            layer.write(sequence, hashes, end, accepted_end, checkpoints)
        sequence.computed = accepted_end
        sequence.drafts = self._propose(sequence.hashes) if sampled else []
        return sampled

    def _propose(self, hashes):
        """Return draft tokens, of which about a third are wrong."""
        drafts, last = [], hashes[-1]
        for _ in range(self.vllm_config.num_speculative_tokens):
            drafts.append(next_token(last) + (last % 3 == 0))
            last = digest(last, drafts[-1])
        return drafts

    def _logprobs(self, ids, sampled):
        rows, starts = [], [0]
        for request_id, tokens in zip(ids, sampled, strict=True):
            sequence = self._sequences[request_id]
            for token in tokens:
                rows.append((token, -sequence.wrong_layers))
                sequence.wrong_layers = 0
            starts.append(len(rows))
        table = np.array(rows, int).reshape(-1, 2)
        return LogprobsLists(
            table[:, :1], table[:, 1:].astype(float), np.ones(len(rows), int), starts
        )
