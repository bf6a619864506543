"""Build or load a mixture that is nearly all experts, and note the peak of resident memory.

python with_large_experts.py INNER_WIDTH ELEMENTS_OF_A_SLICE
"""

import sys
from contextlib import nullcontext
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from experts import config
from live_bytes import peak_resident
from sharded_building import assert_same
from transformers.integrations import deepspeed as integration

from zeroimpl import ZeroEngine, zero
from zeroimpl.zero import stacks

dist.init_process_group("gloo")
settings, stacks.SLICE = config(3, dist.get_world_size()), int(sys.argv[2])


def from_config(inner):
    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "hidden_size": 128, "num_hidden_layers": 1, "num_local_experts": 32}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": inner}
    return transformers.AutoModelForCausalLM.from_config(transformers.MixtralConfig(**sizes))


def sharded(way, folder, inner):
    """With a stage 3 config, as under Trainer, Transformers enters `zero.Init` by itself."""
    kept = integration.HfDeepSpeedConfig(settings) if "stage 3" in way else None
    with nullcontext() if kept else zero.Init():
        loads = "from_pretrained" in way
        model = type(plain).from_pretrained(folder) if loads else from_config(inner)
    integration.unset_hf_deepspeed_config()
    return model


for folder, inner in ("small", 8), ("large", int(sys.argv[1])):
    plain = from_config(inner)
    plain.save_pretrained(folder)
dist.barrier()
whole = sum(param.nbytes for name, param in plain.named_parameters() if ".experts." in name)
history = {}
for way in "from_config", "from_config, stage 3", "from_pretrained", "from_pretrained, stage 3":
    sharded(way, "small", 8)  # loads code, and connects
    with peak_resident() as peak:
        model = sharded(way, folder, inner)
    history[way] = peak() / whole
    expected = plain
    if way == "from_config, stage 3":  # Transformers leaves the constructors' draws out
        with mock.patch.object(stacks, "SLICE", 2**40):
            expected = sharded(way, folder, inner)
    assert_same(model, expected)
model = ZeroEngine(model, settings)
