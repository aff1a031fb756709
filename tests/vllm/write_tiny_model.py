"""`write_tiny_model.py FOLDER SEED` writes a Gemma 2 with random weights, and two LoRA adapters."""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import Gemma2Config, Gemma2ForCausalLM

folder = Path(sys.argv[1])
torch.manual_seed(int(sys.argv[2]))
sizes = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 4}
heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
# The window is one token longer than two blocks, which is where an off-by-one error would show.
config = Gemma2Config(**sizes, **heads, sliding_window=65, initializer_range=0.2)
Gemma2ForCausalLM(config).save_pretrained(folder)
for name in ("a", "b"):
    (adapter := folder / name).mkdir(exist_ok=True)
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.v_proj.lora_{part}.weight": torch.randn(
            shape
        )
        for layer in range(4)
        for part, shape in (("A", (8, 128)), ("B", (64, 8)))
    }
    save_file(weights, adapter / "adapter_model.safetensors")
    settings = {"r": 8, "lora_alpha": 8, "target_modules": ["v_proj"], "peft_type": "LORA"}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
