"""A device mesh or an `mpu` in place of a process group."""

import copy
import math
import shutil
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from clusters import config, traffic
from models import square_loss, stack
from oracle import Plain, Twins, batch, close, sgd
from ranks import on_ranks
from resuming import assert_identical
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

import zeroimpl
from zeroimpl import CheckpointError, ConfigError, ZeroEngine


@pytest.mark.parametrize("rows", [[0, 1, 2, 3], [[0, 1], [2, 3]], [[0, 2], [1, 3]]])
@on_ranks(4)
def test_device_mesh(rows, tmp_path):
    model, mesh = stack(2), DeviceMesh("cpu", rows)
    twins = Twins(copy.deepcopy(model), config(3, {}))
    twins.model, twins.engine = (
        model,
        ZeroEngine(model, config(3, {}), optimizer=sgd, device_mesh=mesh),
    )
    twins.train(square_loss, steps=2)
    gathered = traffic(twins.engine, lambda: square_loss(twins.engine, 0, 0))
    assert (gathered["internode_bytes"] == 0) == (rows[0] == [0, 1])
    twins.engine.save_checkpoint(tmp_path)
    other = ZeroEngine(stack(2), config(1, {}), optimizer=sgd)
    other.load_checkpoint(tmp_path)
    assert_identical(other.full_state_dict(), twins.engine.full_state_dict())


@on_ranks(4)
def test_part_of_a_device_mesh():
    names = ("replicate", "shard", "other")
    mesh = DeviceMesh("cpu", torch.arange(4).view(1, 2, 2), mesh_dim_names=names)
    with pytest.raises(ValueError, match=r'Pass its data-parallel part, such as mesh\["rep'):
        ZeroEngine(stack(), config(3, {}), device_mesh=mesh)
    part = mesh["replicate", "shard"]
    with pytest.raises(ConfigError, match=r"4.*device mesh.*2 ranks"):
        ZeroEngine(stack(), config(3, {"mics_shard_size": 4}), device_mesh=part)
    with pytest.raises(ValueError, match="each name the ranks; pass one"):
        ZeroEngine(stack(), device_mesh=part, process_group=dist.group.WORLD)

    model = stack(2)
    plain = Plain(model)
    engine, *_ = zeroimpl.initialize(
        model=model, config=config(3, {}), optimizer=sgd, mesh_param=part
    )
    engine.backward(square_loss(engine, dist.get_rank(), 0))
    engine.step()
    for rank in range(dist.get_rank() % 2, 4, 2):
        plain.backward(square_loss(plain.model, rank, 0), 1 / 2)
    plain.step()
    for name, value in engine.full_state_dict().items():
        close(value, plain.params[name], 1e-5, name)


class Across(torch.autograd.Function):
    """Megatron's pair of operators: a sum over the group in one direction, nothing in the other."""

    @staticmethod
    def forward(ctx, x, group, in_forward):
        ctx.group, ctx.in_forward, x = group, in_forward, x.clone()
        if in_forward:
            dist.all_reduce(x, group=group)
        return x

    @staticmethod
    def backward(ctx, grad):
        if not ctx.in_forward:
            dist.all_reduce(grad := grad.clone(), group=ctx.group)
        return grad, None, None


class Split(nn.Module):
    """Half of a block's hidden units."""

    def __init__(self, block, group):
        super().__init__()
        half = slice(0, 14) if group.rank() == 0 else slice(14, None)
        self.norm, self.group = copy.deepcopy(block.norm), group
        parts = block.up.weight[half], block.up.bias[half], block.down.weight[:, half]
        self.up, self.shift, self.down = (nn.Parameter(part.detach().clone()) for part in parts)
        self.bias = nn.Parameter(block.down.bias.detach().clone())
        for param in (self.up, self.shift, self.down):
            param.tensor_model_parallel = True

    def forward(self, x):
        hidden = (Across.apply(self.norm(x), self.group, False) @ self.up.t() + self.shift).tanh()
        return x + Across.apply(hidden @ self.down.t(), self.group, True) + self.bias


def megatron():
    tensor, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    data, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    return SimpleNamespace(
        get_data_parallel_group=lambda: data, get_model_parallel_group=lambda: tensor
    )


def split_engine(whole, mpu, settings):
    model = nn.Sequential(*(Split(block, mpu.get_model_parallel_group()) for block in whole))
    return zeroimpl.initialize(model=model, config=settings, optimizer=sgd, mpu=mpu)[0]


@pytest.mark.parametrize("stage", [1, 3])
@on_ranks(4)
def test_a_split_model_is_clipped_and_saved_as_a_whole(stage, tmp_path):
    mpu, whole, settings = megatron(), stack(2), config(stage, {}, gradient_clipping=0.1)
    engine, plain = split_engine(whole, mpu, settings), Plain(whole, clipping=0.1)
    assert (engine.dp_world_size, engine.mp_world_size) == (2, 2)
    for step in range(3):
        engine.backward(square_loss(engine, dist.get_rank() // 2, step))
        engine.step()
        for rank in range(2):
            plain.backward(square_loss(plain.model, rank, step), 1 / 2)
        assert math.isclose(engine.get_global_grad_norm(), plain.step(), rel_tol=1e-5)
        engine.save_checkpoint(tmp_path)

    resumed, x = split_engine(stack(2), mpu, settings), batch(0, 9, 5, 13)
    resumed.load_checkpoint(tmp_path)
    with torch.no_grad():
        close(resumed(x), plain.model(x), 1e-5)

    dist.barrier()
    if dist.get_rank() == 0:
        (tmp_path / "mp_rank_01" / "latest").write_text("global_step2")
        shutil.rmtree(tmp_path / "mp_rank_01" / "global_step3")
    dist.barrier()
    with pytest.raises(CheckpointError, match=r"loaded different steps, \[3, 2\]"):
        resumed.load_checkpoint(tmp_path)


@on_ranks(4)
def test_an_overflow_in_one_part_skips_the_step_of_all():
    engine = split_engine(stack(1), megatron(), config(2, {}))
    if dist.get_rank() == 1:  # in a weight that counts on another rank
        engine.module[0].bias.register_hook(lambda grad: grad * math.inf)
    engine.backward(square_loss(engine, dist.get_rank() // 2, 0))
    engine.step()
    assert not engine.was_step_applied()
