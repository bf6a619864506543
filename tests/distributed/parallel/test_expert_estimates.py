"""`forecast` and `zeroimpl estimate` equal the counters of real ranks whose experts are split."""

import json
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from clusters import traffic
from estimating import checked_row, estimator_for, with_weights, write_model
from experts import WIDTH, config, mixture
from oracle import batch
from overlapping import let_the_worker_finish
from ranks import on_ranks
from simulated import simulated
from tiers import slow
from torch import nn

from zeroimpl import ZeroEngine, forecast, initialize
from zeroimpl.cli import main
from zeroimpl.config import load_config
from zeroimpl.moe import MoE
from zeroimpl.tools.estimate.job import Setting
from zeroimpl.tools.estimate.models import loss_of

ADAM = {"optimizer": {"type": "AdamW"}}
MIXTRAL_8X7B = {
    **{"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "num_local_experts": 8},
    "vocab_size": 32000,
}


def route_evenly(model):
    """Have each token choose the next experts in turn."""

    def hook(experts, args):
        hidden, index, weights = args
        even = torch.arange(index.numel(), device=index.device) % experts.num_experts
        return hidden, even.view_as(index), weights

    for module in model.modules():
        if hasattr(module, "_apply_gate"):
            module.register_forward_pre_hook(hook)
    return model


def measured(engine, loss):
    """Return the memory, and the traffic of the second step."""

    def step():
        for _ in range(engine.gradient_accumulation_steps()):
            engine.backward(loss())
            let_the_worker_finish(engine)
            engine.step()

    step()
    let_the_worker_finish(engine)
    counted = traffic(engine, step)
    return engine.memory(), counted


class WithMoE(nn.Sequential):
    def __init__(self, ways):
        torch.manual_seed(0)
        layer = MoE(WIDTH, nn.Linear(WIDTH, WIDTH), 4, ways, k=2, drop_tokens=False)
        super().__init__(nn.Linear(WIDTH, WIDTH), layer)


@pytest.mark.parametrize(
    ("stage", "ways", "precision", "rest"),
    [
        (0, 2, "bf16", {"gradient_accumulation_steps": 9}),
        (1, 4, "fp32", {}),
        (2, 2, "bf16", {"gradient_accumulation_steps": 2}),
        (3, 2, "fp32", {}),
        (3, 4, "bf16", {}),
    ],
)
@on_ranks(4)
def test_a_forecast_equals_the_counters(stage, ways, precision, rest):
    settings, rank = config(stage, ways, precision, **ADAM, **rest), dist.get_rank()
    model = route_evenly(nn.Sequential(*mixture(blocks=2).blocks))
    predicted = forecast(model, settings, routed_tokens=6 * 2)
    engine = ZeroEngine(model, settings)
    rows = batch(rank, 0, 6, WIDTH).to(model[0].dense.weight.dtype).requires_grad_()
    memory, counted = measured(engine, lambda: engine(rows).float().sum())
    for key in ("weights", "gradients", "optimizer"):
        assert getattr(predicted, key) == getattr(memory, key), key
    for key in ("gather_bytes", "reduce_bytes", "model_bytes"):
        assert getattr(predicted, key) == counted[key], key


@pytest.mark.parametrize(("stage", "ways"), [(1, 2), (3, 2), (2, 4)])
@on_ranks(4)
def test_a_forecast_knows_deepspeeds_layer(stage, ways):
    settings, rank = {"zero_optimization": {"stage": stage}, **ADAM}, dist.get_rank()
    predicted = forecast(model := WithMoE(ways), settings, routed_tokens=6 * 2)
    rows = batch(rank, 0, 6, WIDTH).requires_grad_()
    engine = ZeroEngine(model, settings)
    memory, counted = measured(engine, lambda: engine(rows)[0].sum())
    for key in ("weights", "gradients", "optimizer"):
        assert getattr(predicted, key) == getattr(memory, key), key
    for key in ("gather_bytes", "reduce_bytes"):
        assert getattr(predicted, key) == counted[key], key
    # Uneven routing moves bytes between the ranks' counters, so only their mean is near.
    dist.all_reduce(total := torch.tensor(float(counted["model_bytes"])))
    assert total.item() / 4 == pytest.approx(predicted.model_bytes, rel=0.25)


def train(path, config, checkpointing, on_gpu):
    with simulated() if on_gpu else nullcontext():
        model = route_evenly(with_weights(path, checkpointing))
        engine, *_ = initialize(model=model, model_parameters=model.parameters(), config=config)
        generator = torch.Generator().manual_seed(dist.get_rank())
        found = measured(
            engine, lambda: loss_of(model, torch.randint(101, (2, 7), generator=generator))
        )
        engine.destroy()
    return found


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        slow("--cpu-ranks 2 --precision fp32", [Setting(2), Setting(3)]),
        slow(
            "--cpu-ranks 2 --accumulation 2", [Setting(0), Setting(1), Setting(3, "disk", "disk")]
        ),
        slow("--gpus 2 --nodes 2", [Setting(2, "host"), Setting(3, "host", "host")]),
        slow("--cpu-ranks 4 --nodes 2 --checkpointing", [Setting(2), Setting(3)]),
    ],
)
def test_an_estimate_equals_the_counters(flags, settings, tmp_path):
    path = write_model(tmp_path, "mixtral", num_hidden_layers=6)
    base = json.dumps({"bf16": {"enabled": True}, "gradient_clipping": 1e-6})
    more = "--sequence-length", 7, "--micro-batch", 2, "--nvme-path", tmp_path, "--config", base
    estimator = estimator_for(path, *flags.split(), *more, "--expert-size", 2)
    for setting in settings:
        row, memory, counted = checked_row(estimator, setting, train, path)
        assert counted["model_bytes"]
        assert row.peak_buffers == memory.peak_buffers, setting


@pytest.mark.slow
def test_a_real_mixture_is_offered_expert_parallelism(tmp_path, capsys):
    path, output = write_model(tmp_path, "mixtral", **MIXTRAL_8X7B), tmp_path / "out.json"
    flags = "--gpus 16 --gpu-memory 80GB --sequence-length 1024 --checkpointing --json --output"
    assert main(["estimate", path, *flags.split(), str(output)]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["recommended"]["experts"] == 8
    assert load_config(output).expert_parallel.autoep_size == 8
    rows = {tuple(row["setting"].values()): row for row in found["rows"]}
    plain, split = rows[3, "device", "device"], rows[3, "device", "device", 8]
    # Two trips in each of the forward, the recompute and the backward, of 7/8 of the rows.
    assert split["traffic"]["model_bytes"] == 32 * 6 * (1024 * 2 * 4096 * 2) * 7 // 8
    assert plain["traffic"]["model_bytes"] == 0
    assert split["traffic"]["gather_bytes"] < plain["traffic"]["gather_bytes"] / 8


@pytest.mark.slow
def test_a_mixture_that_must_offload_is_offered_it_too(tmp_path, capsys):
    path = write_model(tmp_path, "mixtral", **MIXTRAL_8X7B | {"num_hidden_layers": 2})
    flags = "--gpus 8 --gpu-memory 6GB --host-memory 1TB --json"
    assert main(["estimate", path, *flags.split()]) == 0
    recommended = json.loads(capsys.readouterr().out)["recommended"]
    assert recommended == {"stage": 1, "optimizer": "host", "weights": "device", "experts": 8}


@pytest.mark.slow
def test_only_the_layers_that_the_config_names_send_tokens(tmp_path):
    path, block = write_model(tmp_path, "mixtral", num_hidden_layers=7), {"enabled": True}
    block |= {"autoep_size": 2, "moe_layer_pattern": r".*\.[345]\.mlp"}
    flags = "--gpus", 2, "--sequence-length", 8, "--config", json.dumps({"expert_parallel": block})
    sent = estimator_for(path, *flags).row(Setting(2)).traffic.model_bytes
    assert sent == 3 * 4 * (8 * 2 * 24 * 4) // 2


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [("mixtral", 3, "autoep_size.* 3"), ("llama", 2, "has no experts")],
)
def test_a_size_that_the_engine_would_refuse_is_refused(name, size, message, tmp_path):
    estimator = estimator_for(write_model(tmp_path, name), "--gpus", 6, "--expert-size", size)
    with pytest.raises(ValueError, match=message):
        estimator.row(Setting(2))
