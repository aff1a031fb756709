"""Small models, and real SGLang servers that serve them."""

import itertools
import random

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from kvferry_bench.sglang_server import SglangServer, storage_flags
from tests.support import ROOT, wait_until

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HIT = 448  # The tokens in the full pages of a prompt.
# Large random weights make every page show in the log-probabilities.
_COMMON = {
    "vocab_size": 512,
    "eos_token_id": 2,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "initializer_range": 0.2,
    "tie_word_embeddings": False,
}
LLAMA = {"model_type": "llama"}
WINDOWED = {
    "model_type": "olmo3",
    "sliding_window": 128,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
LATENT = {
    "model_type": "deepseek_v3",
    "num_hidden_layers": 2,
    "first_k_dense_replace": 3,
    "num_key_value_heads": 4,
    "kv_lora_rank": 512,
    "q_lora_rank": 64,
    "initializer_range": 0.1,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 10000.0,
        "factor": 2.0,
        "original_max_position_embeddings": 2048,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}
_ENVIRONMENT = {"PYTHONPATH": str(ROOT), "SGLANG_EXTERNAL_MODEL_PACKAGE": "tests.sglang.cpu_models"}
_seeds = itertools.count()


def write_model(folder, config=LLAMA, seed=0):
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**_COMMON | config))
    model.save_pretrained(folder)
    return folder


def new_prompt(length=HIT + 3):
    return random.Random(next(_seeds)).choices(range(10, 500), k=length)


def serve(model, settings, fault_file=None, **flags):
    """Return a server with these settings of kvferry, or with no hierarchical cache for None."""
    if fault_file:
        control = {"module_path": "tests.sglang.faulty_storage", "class_name": "FaultyStorage"}
        settings = settings | control
    storage = {} if settings is None else storage_flags(**settings)
    flags = (
        storage
        | {"max_total_tokens": 2048, "max_running_requests": 4, "sleep_on_idle": True}
        | flags
    )
    return SglangServer(model, flags, _ENVIRONMENT | {"FAULT_FILE": str(fault_file)})


class Output:
    """What a server generates for a prompt, once its own caches are empty."""

    def __init__(self, server, prompt, **fields):
        server.flush_cache()
        answer = server.generate(prompt, 4, return_logprob=True, **fields)
        self.tokens, facts = answer["output_ids"], answer["meta_info"]
        self.hit = facts["cached_tokens"]
        self.logprobs = [logprob for logprob, *_ in facts["output_token_logprobs"]]

    def distance(self, other):
        """Return the largest difference of log-probabilities, or infinity if the tokens differ."""
        if self.tokens != other.tokens:
            return float("inf")
        return max(abs(a - b) for a, b in zip(self.logprobs, other.logprobs, strict=True))


def overwrite_memory(server):
    """Serve another prompt, since a flush leaves bytes behind that would hide a bad read."""
    Output(server, new_prompt())


def wait_for_hit(server, prompt):
    """Repeat a request until it is a whole hit, as it is once kvferry is back."""

    def hit():
        overwrite_memory(server)
        output = Output(server, prompt)
        return output.hit == HIT and output

    return wait_until(hit, timeout_s=60)
