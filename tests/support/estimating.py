"""Small Transformers models, as the estimator and as a real engine take them."""

import argparse
import json

from ranks import run

from zeroimpl.cli import estimate
from zeroimpl.tools.estimate.configs import config_for
from zeroimpl.tools.estimate.models import checkpoint_blocks, from_transformers

GPT2 = {"model_type": "gpt2", "n_layer": 5, "n_embd": 18, "n_head": 2, "n_positions": 23}

LLAMA = {"model_type": "llama", "num_hidden_layers": 5, "hidden_size": 24, "intermediate_size": 37}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2}

MODELS = {
    "gpt2": GPT2,
    "untied gpt2": GPT2 | {"tie_word_embeddings": False},
    "llama": LLAMA,
    "tied llama": LLAMA | {"tie_word_embeddings": True},
    "mistral": LLAMA | {"model_type": "mistral", "sliding_window": 50},
    "mixtral": LLAMA | {"model_type": "mixtral", "intermediate_size": 12, "num_local_experts": 4},
}


def write_model(folder, name, **changes):
    path, tokens = folder / "config.json", {"vocab_size": 101, "bos_token_id": 1, "eos_token_id": 2}
    path.write_text(json.dumps(tokens | MODELS[name] | changes))
    return str(path)


def estimator_for(*arguments):
    estimate.add_arguments(parser := argparse.ArgumentParser())
    return estimate.estimator_for(parser.parse_args(map(str, arguments)))


def checked_row(estimator, setting, train, path):
    """Run `train` on real ranks, and compare its state and traffic with the estimate's row."""
    job, cluster = estimator.job, estimator.job.cluster
    row, config = estimator.row(setting), config_for(job.base, setting)
    config.setdefault("zeroimpl", {})["ranks_per_node"] = cluster.per_node
    arguments = {"checkpointing": job.checkpointing, "on_gpu": cluster.on_gpus}
    ranks = run(cluster.ranks, train, path=path, config=config, **arguments)

    memory, counted = ranks[0]
    on_device = memory.model_state - memory.on_host - memory.on_disk
    assert [*vars(row.state).values()] == [on_device, memory.on_host, memory.on_disk], setting
    counted["internode_bytes"] = sum(c["internode_bytes"] for _, c in ranks[: cluster.per_node])
    assert counted.pop("optimizer_bytes") == 0
    assert {key: getattr(row.traffic, key) for key in counted} == counted, setting
    return row, memory, counted


def with_weights(path, checkpointing=False):
    empty = from_transformers(path).module
    model = type(empty)(empty.config).train()
    if checkpointing:
        checkpoint_blocks(model)
    return model
