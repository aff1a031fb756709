"""`write_random_model.py FOLDER CONFIG` writes a model with random weights. CONFIG is JSON."""

import json
import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM

torch.manual_seed(0)
config = AutoConfig.for_model(**json.loads(sys.argv[2]))
AutoModelForCausalLM.from_config(config).save_pretrained(sys.argv[1])
