"""While a model with experts is loaded and handed over, a rank handles only its own pieces."""

import copy
from unittest import mock

import oracle
import pytest
import torch
import torch.distributed as dist
from experts import WIDTH, Experts, config, mixture, mixture_loss
from live_bytes import LiveBytes
from oracle import Twins, batch, close, sgd
from ranks import on_ranks
from safetensors.torch import save_file
from sharded_building import assert_same, counting_reads, pieces_bytes
from torch import nn

from zeroimpl import ZeroEngine, zero
from zeroimpl.moe import MoE
from zeroimpl.sharding.parameters.info import param_info
from zeroimpl.sharding.split import handover

SPELLINGS = {"mixtral": ("w1", "w3", "w2"), "qwen": ("gate_proj", "up_proj", "down_proj")}


def save_apart(model, path, spelling=None, leave_out=None):
    state = {k: v for k, v in model.state_dict().items() if not k.endswith("_proj")}
    for stem, module in model.named_modules():
        for number in range(module.num_experts) if isinstance(module, Experts) else ():
            parts = *module.gate_up_proj[number].chunk(2), module.down_proj[number]
            for layer, part in zip(SPELLINGS[spelling], parts, strict=True):
                state[f"{stem}.{number}.{layer}.weight"] = part.detach().clone()
    state.pop(leave_out, None)
    if dist.get_rank() == 0:
        save_file(state, path)
    dist.barrier()
    return path


def train_beside(model, plain, settings):
    twins = Twins(copy.deepcopy(plain), settings)
    twins.model, twins.engine = model, ZeroEngine(model, settings, optimizer=sgd)
    twins.train(mixture_loss, steps=1)


@pytest.mark.parametrize(
    ("stage", "ways", "precision", "zero_keys"),
    [
        (0, 2, "fp32", {}),
        (1, 2, "bf16", {}),
        (3, 2, "fp32", {}),
        (3, 4, "bf16", {"mics_shard_size": 2}),
    ],
)
@on_ranks(4)
def test_a_model_from_init_is_handed_over_in_pieces(stage, ways, precision, zero_keys):
    plain = mixture(blocks=2)
    with zero.Init():
        model = mixture(blocks=2)
    before = param_info(model.blocks[0].experts.down_proj).unit.resources.stats
    before.gathers.clear()
    with mock.patch.object(handover, "CHUNK", 50):
        train_beside(model, plain, config(stage, ways, precision, zero=zero_keys))
    assert before.gathers and not any("Experts" in name for name in before.gathers)


@on_ranks(2)
def test_sharded_experts_in_another_memory_format_are_gathered_instead():
    plain, model = mixture(blocks=1), mixture(blocks=1)
    experts = model.blocks[0].experts
    experts.down_proj = nn.Parameter(experts.down_proj.detach().mT.contiguous().mT)
    zero.Init(model)
    with mock.patch.object(handover, "CHUNK", 50):
        train_beside(model, plain, config(3))


@pytest.mark.slow
@on_ranks(4)
def test_another_engine_takes_experts_over_at_another_size():
    plain, model = mixture(blocks=1), mixture(blocks=1)
    with torch.no_grad():
        model.blocks[0].experts.down_proj.add_(dist.get_rank())  # rank 0's values count
    with mock.patch.object(handover, "CHUNK", 50):
        for stage, ways in (0, 2), (3, 1), (3, 4), (1, 1), (1, 2):
            ZeroEngine(model, config(stage, ways) if ways > 1 else oracle.config(stage))
        train_beside(model, plain, config(3, 2))


@on_ranks(4)
def test_an_moe_layer_from_init_and_files_is_handed_over_in_pieces(tmp_path):
    def build():
        return MoE(
            WIDTH, nn.Linear(WIDTH, WIDTH), 4, ep_size=2, k=2, top2_2nd_expert_sampling=False
        )

    torch.manual_seed(0)
    plain, x = build(), batch(dist.get_rank(), 0, 6, WIDTH)
    for param in plain.parameters():
        nn.init.normal_(param)
    with zero.Init():
        model = build()
    zero.load_safetensors(model, save_apart(plain, tmp_path / "moe.safetensors"))
    before = param_info(model.deepspeed_moe.gate.wg.weight).unit.resources.stats
    before.gathers.clear()
    engine = ZeroEngine(model, oracle.config(2))
    assert before.gathers.total() == 1  # the gate's
    close(engine(x)[0], plain(x)[0])


@on_ranks(4)
def test_an_moe_layer_needs_room_only_for_its_own_experts():
    def build(width):
        expert = nn.Linear(width, width)
        return MoE(width, expert, 32, ep_size=4).to(torch.float64)

    ZeroEngine(build(4), oracle.config(1)).destroy()  # connects, which takes memory too
    with mock.patch.object(handover, "CHUNK", 2**14), LiveBytes() as building:
        ZeroEngine(model := build(256), oracle.config(1))
    assert building.peak < 0.4 * sum(param.nbytes for param in model.parameters())


@pytest.mark.parametrize("stage", [2, pytest.param(3, marks=pytest.mark.slow)])
@on_ranks(4)
def test_no_rank_ever_holds_a_layers_experts(tmp_path, stage):
    def build():
        return nn.ModuleDict({"experts": Experts(8, inner=8192)})

    path = save_apart(build(), tmp_path / "apart.safetensors", "qwen")
    with torch.device("meta"):
        model = build()
    whole = sum(param.nbytes for param in model.parameters())
    ZeroEngine(mixture(blocks=1), config(stage, 4)).destroy()  # connects, which takes memory too
    with counting_reads() as reads, LiveBytes() as loading:
        zero.load_safetensors(model, path)
    assert sum(nbytes for _, nbytes in reads) == whole / 4
    assert loading.peak < 0.55 * whole  # a quarter, and the larger piece on its way there
    with mock.patch.object(handover, "CHUNK", 2**14), LiveBytes() as handing_over:
        ZeroEngine(model, config(stage, 4))
    assert handing_over.peak < 0.35 * whole


@pytest.mark.parametrize(("spelling", "stage"), [("mixtral", None), ("qwen", 1), ("mixtral", 3)])
@on_ranks(4)
def test_files_with_a_tensor_for_each_expert_fill_a_meta_model_or_an_engine(
    tmp_path, spelling, stage
):
    plain = mixture(blocks=2)
    path = save_apart(plain, tmp_path / "apart.safetensors", spelling)
    with torch.device("meta" if stage is None else "cpu"):
        model = type(plain)(2, 4)
    engine = stage and ZeroEngine(model, config(stage))
    with counting_reads() as reads:
        assert zero.load_safetensors(model, path) == ([], [])
    assert sum(nbytes for _, nbytes in reads) == pieces_bytes(model.parameters())
    close(
        mixture_loss(engine or model, dist.get_rank(), 0), mixture_loss(plain, dist.get_rank(), 0)
    )
    assert_same(model, plain)


@pytest.mark.parametrize("number", [1, 3])
@on_ranks(2)
def test_files_that_lack_an_expert_are_refused(tmp_path, number):
    model, key = mixture(blocks=1), f"blocks.0.experts.{number}.w3.weight"
    path = save_apart(model, tmp_path / "apart.safetensors", "mixtral", leave_out=key)
    with pytest.raises(ValueError, match=rf"gate_up_proj is \({number}, 10, 7\) in the checkpoint"):
        zero.load_safetensors(model, path, strict=False)
