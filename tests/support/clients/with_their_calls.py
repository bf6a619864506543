"""What four trainers do to an engine, beyond the calls of Transformers and Accelerate.

It takes the name of a function below and a stage, and trains beside plain PyTorch. The calls are
those of OpenRLHF 0.11, ms-swift 4.6, LLaMA-Factory 0.9 and axolotl 0.21.
"""

import copy
import inspect
import sys
from functools import partial
from types import MethodType
from unittest import mock

import deepspeed
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from deepspeed.checkpoint.utils import clone_tensors_for_torch_save
from deepspeed.runtime.zero.offload_config import OffloadDeviceEnum, OffloadStateTypeEnum
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.zero import GatheredParameters
from models import VOCABULARY, WIDTH, Block, LanguageModel, language_loss, square_loss, tokens
from moving_through_data import Gpu, offload_model, reload_model, train_with_rollouts
from oracle import Twins, adamw, assert_released, batch, close, config
from safetensors.torch import load_file
from simulated import simulated
from torch import nn


def initialize(model, settings, **arguments):
    local_rank = {"local_rank": dist.get_rank()}
    return deepspeed.initialize(model=model, config=settings, args=local_rank, **arguments)[0]


def twins_of(model, settings):
    with mock.patch("zeroimpl.testing.oracle.ZeroEngine", initialize):
        return Twins(model, settings, adamw)


def lora_model():
    torch.manual_seed(0)
    shape = transformers.GPT2Config(vocab_size=VOCABULARY, n_embd=12, n_layer=2, n_head=2)
    adapters = peft.LoraConfig(r=3, init_lora_weights=False, fan_in_fan_out=True)
    return peft.get_peft_model(transformers.GPT2LMHeadModel(shape), adapters).eval()


def lora_loss(model, rank, step):
    return model(input_ids=tokens(rank, step), labels=tokens(rank, step)).loss


def openrlhf_sleeps(stage):
    names = ["optim_states", "contiguous_grad_buffer", "hp_params", "lp_grads"]
    settings = config(stage, "bf16", zero={"offload_optimizer": {"device": "none"}})
    with simulated():
        twins, gpu = twins_of(LanguageModel(layers=2), settings), Gpu()
        engine = twins.engine
        assert engine.config["zero_optimization"]["offload_optimizer"]["device"] == "none"
        for _ in range(3):  # the first sleep comes before any step
            before, memory = gpu.allocated(), engine.memory()
            engine.optimizer.offload_states(
                include=[OffloadStateTypeEnum[name] for name in names],
                device=OffloadDeviceEnum.cpu,
                pin_memory=True,
                non_blocking=True,
            )
            engine.empty_partition_cache()
            assert before - gpu.allocated() >= memory.model_state - memory.weights > 0

            # Asleep, the actor scores samples, and rank 0 sends its weights to vLLM.
            with torch.no_grad():
                close(language_loss(engine, 0, 9), language_loss(twins.plain.model, 0, 9), 0.01)
            for name, param in engine.module.named_parameters():
                with GatheredParameters([param], enabled=stage == 3):
                    if dist.get_rank() == 0:
                        assert param.shape == (param.ds_shape if stage == 3 else param.data.shape)
                        close(param.data.clone(), twins.plain.params[name], 0.02)
                    dist.barrier()

            engine.reload_states(non_blocking=True)
            twins.train(language_loss, steps=1)
            assert engine.memory().on_host == 0


def openrlhf_saves(stage):
    """Only rank 0 writes, while the others wait in a barrier of the script's own."""
    twins = twins_of(lora_model(), config(stage)).train(lora_loss, steps=2)
    average = initialize(copy.deepcopy(twins.plain.model), config(stage))  # with no optimizer
    for engine in (average, twins.engine):
        if stage == 3:
            state = engine._consolidated_16bit_state_dict()
        else:
            state = clone_tensors_for_torch_save(engine.module.state_dict())
        if dist.get_rank() == 0:
            assert set(engine.module.state_dict()) == set(state)
            engine.module.save_pretrained("adapters")
            expected = peft.get_peft_model_state_dict(twins.plain.model)
            torch.testing.assert_close(load_file("adapters/adapter_model.safetensors"), expected)
            torch.testing.assert_close(state, twins.plain.model.state_dict())
        dist.barrier()
    twins.train(lora_loss, steps=1)

    assert isinstance(engine, deepspeed.DeepSpeedEngine)
    engine.save_checkpoint("saved", tag="best", client_state={"samples": 6}, save_latest=True)
    wanted = dict.fromkeys(["load_optimizer_states", "load_lr_scheduler_states"], True)
    _, found = engine.load_checkpoint("saved", None, load_module_strict=True, **wanted)
    assert (found, engine.global_steps) == ({"samples": 6}, 3)
    twins.train(lora_loss, steps=1)


def peft_saves_prompts(stage):
    """To save a prompt, rank 0 alone runs its encoder, while the others wait in a barrier."""
    kinds = {
        peft.PromptTuningConfig: {},
        peft.PrefixTuningConfig: {"prefix_projection": True, "encoder_hidden_size": 5},
        peft.PromptEncoderConfig: {"encoder_hidden_size": 5},
    }
    for kind, options in kinds.items():
        torch.manual_seed(0)
        shape = transformers.GPT2Config(vocab_size=VOCABULARY, n_embd=12, n_layer=2, n_head=2)
        prompt = kind(task_type="CAUSAL_LM", num_virtual_tokens=3, **options)
        model = peft.get_peft_model(transformers.GPT2LMHeadModel(shape), prompt).eval()
        twins = twins_of(model, config(stage, own={"timeout": 20})).train(lora_loss, steps=2)
        assert_released(twins.engine)
        state = twins.engine._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters=True)
        if dist.get_rank() == 0:
            expected = peft.get_peft_model_state_dict(twins.plain.model)
            for given in (state, None):
                model.save_pretrained("prompt", state_dict=given)
                torch.testing.assert_close(load_file("prompt/adapter_model.safetensors"), expected)
        dist.barrier()
        twins.train(lora_loss, steps=1)


def openrlhf_averages(stage):
    """Its moving average gathers only those of the two weights that are not at hand."""
    twins = twins_of(LanguageModel(layers=1), config(stage))
    expected = copy.deepcopy(twins.plain.model)
    offload = {"offload_param": {"device": "cpu"}} if stage == 3 else {}
    average = initialize(copy.deepcopy(expected), config(stage if offload else 0, zero=offload))
    for _ in range(2):
        twins.train(language_loss, steps=1)
        for source, target in ((twins.engine, average), (twins.plain.model, expected)):
            for pair in zip(source.parameters(), target.parameters(), strict=True):
                sharded = [p for p in pair if hasattr(p, "ds_id")]
                away = [p for p in sharded if p.ds_status == ZeroParamStatus.NOT_AVAILABLE]
                with GatheredParameters(away, enabled=bool(away)):
                    pair[1].data.copy_(0.3 * pair[0].data.to("cpu") + 0.7 * pair[1].data)
    torch.testing.assert_close(average.full_state_dict(), expected.state_dict())


def swift_offloads(stage):
    with simulated():
        twins, gpu = twins_of(LanguageModel(layers=2), config(stage, "bf16")), Gpu()
        reference = copy.deepcopy(twins.plain.model)
        teacher = initialize(copy.deepcopy(reference), config(3 if stage == 3 else 0, "bf16"))
        before = gpu.allocated()
        offload_model(teacher.module, gpu)
        assert before - gpu.allocated() >= teacher.memory().weights
        train_with_rollouts(twins, language_loss)
        reload_model(teacher.module, gpu)
        assert teacher.memory().on_host == 0
        assert language_loss(teacher, 0, 0) == language_loss(reference, 0, 0)


def swift_patches(stage):
    """It moves a hook of its own behind the engine's, and has saves leave out frozen weights."""
    from deepspeed.git_version_info import version

    assert version == deepspeed.__version__
    model, seen = lora_model(), []
    hook = model.register_forward_pre_hook(
        lambda module, *_: seen.append(module.get_input_embeddings()(tokens(0, 0))),
        with_kwargs=True,
    )
    twins = twins_of(model, config(stage))
    model._forward_pre_hooks.move_to_end(hook.id)
    engine = twins.train(lora_loss, steps=2).engine
    assert len(seen) == 6 and all(torch.equal(each, seen[-1]) for each in seen)

    consolidate = engine._zero3_consolidated_16bit_state_dict
    assert "exclude_frozen_parameters" in inspect.signature(consolidate).parameters
    patched = MethodType(lambda self, exclude_frozen_parameters=False: consolidate(True), engine)
    engine._zero3_consolidated_16bit_state_dict = patched
    if (state := engine._zero3_consolidated_16bit_state_dict()) is not None:
        trained = {name: p for name, p in twins.plain.params.items() if p.requires_grad}
        torch.testing.assert_close(state, trained)


def llama_factory_swaps_heads(stage):
    """Its PPO scores with the reward model's head, kept in buffers, in the value head's place."""

    def swap(head, values):
        with GatheredParameters([head.weight, head.bias], modifier_rank=0, enabled=stage == 3):
            before = head.weight.data.clone(), head.bias.data.clone()
            head.weight.data, head.bias.data = (value.clone() for value in values)
        return before

    def score(model):
        own = swap(model[1], (batch(0, 1, 1, WIDTH), batch(0, 2, 1)))
        with torch.no_grad():
            reward = model(batch(dist.get_rank(), 3, 4, WIDTH))
        swap(model[1], own)
        return reward

    twins = twins_of(nn.Sequential(Block(), nn.Linear(WIDTH, 1)), config(stage))
    for _ in range(2):
        close(score(twins.model), score(twins.plain.model))
        twins.train(square_loss, steps=1)


def llama_factory_adds_tokens(stage):
    """Before there is an engine, it counts the weights, and gives new rows the others' mean."""
    torch.manual_seed(0)
    with deepspeed.zero.Init(config_dict_or_path=config(stage)):
        model = LanguageModel(layers=1)
    deepspeed.utils.set_z3_leaf_modules(model, [Block])
    assert sum(p.ds_numel for p in model.parameters()) == sum(p.numel() for p in model.parameters())
    with GatheredParameters([model.embed.weight], modifier_rank=0):
        table = model.embed.weight.data
        table[-2:] = table[:-2].mean(0)
    twins = twins_of(model, config(stage))
    table = twins.engine.full_state_dict()["head.weight"]
    close(table[-1], table[:-2].mean(0))
    twins.train(language_loss, steps=2)


class Halves(torch.autograd.Function):
    """Runs a block on half of the rows at a time, with a backward of its own for each."""

    @staticmethod
    def forward(ctx, block, x):
        ctx.block, ctx.x = block, x.detach()
        return torch.cat([block(half) for half in x.chunk(2)])

    @staticmethod
    def backward(ctx, grad):
        halves = [half.clone().requires_grad_() for half in ctx.x.chunk(2)]
        for half, incoming in zip(halves, grad.chunk(2), strict=True):
            for param in ctx.block.parameters():
                param.ds_grad_is_ready = half is halves[-1]
            with torch.enable_grad():
                ctx.block(half).backward(incoming)
        return None, torch.cat([half.grad for half in halves])


class Tiled(nn.Sequential):
    def forward(self, x):
        return Halves.apply(self[1], self[0](x))


def axolotl_tiles_and_saves(stage):
    """Its tiled experts mark gradients as not ready, and it saves without the frozen weights."""
    model = Tiled(Block(), Block())
    model[0].up.requires_grad_(False)
    twins = twins_of(model, config(stage)).train(square_loss)
    engine = twins.engine
    assert_released(engine)
    assert "exclude_frozen_parameters" in inspect.signature(engine.save_checkpoint).parameters
    engine.save_checkpoint = partial(engine.save_checkpoint, exclude_frozen_parameters=True)
    engine.save_checkpoint("lean")
    del engine.save_checkpoint
    engine.save_checkpoint("whole")
    read = deepspeed.utils.zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint
    assert set(read("whole")) - set(read("lean")) == {"0.up.weight", "0.up.bias"}
    with pytest.raises(ImportError, match=r"lora_fp32_gradients, set data_types\.grad_accum_dtype"):
        from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer  # noqa: F401


deepspeed.comm.init_distributed(auto_mpi_discovery=False, dist_init_required=True)
globals()[sys.argv[1]](int(sys.argv[2]))
model, history = nn.Module(), [sys.argv[1]]
