"""`MoE`, and the modules within it, whose names are those in DeepSpeed's checkpoints.

    MoE
    ├── deepspeed_moe            `MOELayer`: sorts the tokens by expert, and adds up the results
    │   ├── gate.wg
    │   └── experts              `Experts`: the module that an engine splits
    │       └── deepspeed_experts.0, .1, ...
    └── mlp, coefficient         only in the residual form

DeepSpeed pads each expert's tokens to its capacity. Here an expert gets just the rows that it has
taken, so ranks may have different numbers of tokens.
"""

import copy
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from zeroimpl.distributed.mesh import Mesh
from zeroimpl.moe.gating import Routing, TopKGate, count_choices
from zeroimpl.moe.split import SplitExperts
from zeroimpl.torch_private import in_backward, lazily_shared_address, lazy_clone

_MEGATRON_MARKS = "tensor_model_parallel", "model_parallel", "partition_dim", "partition_stride"
"""The attributes of a weight that the script has split. A deep copy would lose them."""


class MoE(nn.Module):
    """A mixture of `num_experts` copies of `expert`, of which each token uses `k`.

    Args:
        expert: maps (rows, hidden_size) to the same shape, or to a tuple that starts with that.
            With no token it runs on no rows, and gets a gradient of zeros.
        ep_size: the number of ranks across which an engine splits the experts.
        capacity_factor: an expert takes from each rank at most this many times its even share of
            the choices. `eval_capacity_factor` is the same after `eval()`.
        min_capacity: the least that this limit can be.
        use_residual: mix the result with that of `expert` itself, by learnt weights.
        noisy_gate_policy: in training, "Jitter" scales the gate's inputs by up to 1%, and "RSample"
            samples the expert from the gate's probabilities, for k=1.
        drop_tokens: if false, there is no limit.
        use_rts: for k=1, a full expert takes tokens at random, and not the earliest.
        use_tutel: must be false.
        enable_expert_tensor_parallelism: says that the script has split `expert` itself, with an
            `mpu`. Each rank of that split sends all its tokens, so either value works.
        top2_2nd_expert_sampling: for k=2, sample the second expert, and do not take the runner-up.
    """

    def __init__(
        self,
        hidden_size: int,
        expert: nn.Module,
        num_experts: int = 1,
        ep_size: int = 1,
        k: int = 1,
        capacity_factor: float = 1.0,
        eval_capacity_factor: float = 1.0,
        min_capacity: int = 4,
        use_residual: bool = False,
        noisy_gate_policy: str | None = None,
        drop_tokens: bool = True,
        use_rts: bool = True,
        use_tutel: bool = False,
        enable_expert_tensor_parallelism: bool = False,
        top2_2nd_expert_sampling: bool = True,
    ) -> None:
        super().__init__()
        if not isinstance(expert, nn.Module):
            raise TypeError(f"expert must be an nn.Module, not a {type(expert).__name__}.")
        if not isinstance(num_experts, int) or num_experts < 1:
            raise ValueError(f"num_experts must be a positive integer, not {num_experts!r}.")
        divisors = [size for size in range(1, num_experts + 1) if num_experts % size == 0]
        if not isinstance(ep_size, int) or ep_size not in divisors:
            raise ValueError(
                f"ep_size is {ep_size!r}, which does not divide {num_experts} experts. Use one of "
                f"{divisors}."
            )
        self.num_experts, self.ep_size, self.use_residual = num_experts, ep_size, use_residual
        self.num_local_experts = num_experts // ep_size
        self.expert_group_name = name = f"ep_size_{ep_size}"
        self.enable_expert_tensor_parallelism = enable_expert_tensor_parallelism
        gate = TopKGate(
            hidden_size,
            num_experts,
            k,
            capacity_factor,
            eval_capacity_factor,
            min_capacity,
            noisy_gate_policy,
            drop_tokens,
            use_rts,
            top2_2nd_expert_sampling=top2_2nd_expert_sampling,
        )
        experts = Experts(expert, num_experts, name)
        self.deepspeed_moe = MOELayer(
            gate, experts, name, ep_size, self.num_local_experts, use_tutel
        )
        if use_residual:
            self.mlp, self.coefficient = expert, nn.Linear(hidden_size, 2)

    def forward(
        self, hidden_states: Tensor, used_token: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the output, the loss that balances the experts, and how many tokens chose each.

        `used_token` has a flag for each token. The experts' output is zero for a token that is
        unused or dropped.
        """
        mixture = self.deepspeed_moe
        output = mixture(hidden_states, used_token)
        if self.use_residual:
            dense = _first(self.mlp(hidden_states))
            of_experts, of_dense = self.coefficient(hidden_states).softmax(-1).split(1, dim=-1)
            output = of_experts * output + of_dense * dense
        return output, mixture.l_aux, mixture.exp_counts

    def set_deepspeed_parallelism(self, use_data_before_expert_parallel_: bool = False) -> None:
        """DeepSpeed makes its groups here. An engine makes them when it splits the layer."""
        if use_data_before_expert_parallel_:
            raise ValueError(
                'To choose the expert groups, give the engine a DeviceMesh with an "expert" '
                "dimension, and leave use_data_before_expert_parallel_ out."
            )


class Experts(nn.Module):
    """Copies of `expert`. They are all of a layer's experts, and not only this rank's.

    Their parameters share one expert's memory until they are written. So a rank needs room only for
    the experts that an engine gives it, as in DeepSpeed.
    """

    def __init__(
        self, expert: nn.Module, num_local_experts: int = 1, expert_group_name: str | None = None
    ) -> None:
        super().__init__()
        self.deepspeed_experts = nn.ModuleList()
        for number in range(num_local_experts):
            # The first is a real copy, since the script may have the address of `expert`'s weights.
            shared = _lazy_copies(expert, self.deepspeed_experts[0]) if number else {}
            self.deepspeed_experts.append(_copy_of(expert, expert_group_name, shared))
        self.num_local_experts = num_local_experts
        self.split: SplitExperts | None = None
        """Set while an engine has split the experts."""

    def forward(self, inputs: Tensor, counts: Tensor | None = None) -> Tensor:
        """Run rows that are sorted by expert, of which `counts[e]` are for expert e.

        Without `counts`, dimension 1 has an equal part for each expert, as in DeepSpeed.
        """
        experts = self.deepspeed_experts
        if counts is None:
            return torch.cat(_run(experts, inputs.chunk(len(experts), dim=1)), dim=1)
        if self.split is not None and self.split.is_in_effect():
            return self.split.forward(inputs, counts, _run)
        return torch.cat(_run(experts, inputs.split(counts.tolist())))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Experts":
        """For `to`, `cuda` and `half`: convert shared memory once, and share the result too."""
        converted: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}

        def convert(tensor: Tensor) -> Tensor:
            if type(tensor) is not nn.Parameter or not (address := lazily_shared_address(tensor)):
                return fn(tensor)
            key = address, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
            if key in converted:
                return lazy_clone(converted[key][1])
            if (result := fn(tensor)) is not tensor and not result.is_meta:
                converted[key] = tensor.data, result  # the former keeps its address from reuse
            return result

        return super()._apply(convert, recurse)

    def __getstate__(self) -> dict[str, Any]:
        """A copy is in no engine."""
        return {**super().__getstate__(), "split": None}


class MOELayer(nn.Module):
    """A gate and its experts. `l_aux` and `exp_counts` are those of the latest forward."""

    l_aux: Tensor
    exp_counts: Tensor

    def __init__(
        self,
        gate: nn.Module,
        experts: Experts,
        ep_group_name: str,
        ep_size: int,
        num_local_experts: int,
        use_tutel: bool = False,
    ) -> None:
        super().__init__()
        if use_tutel:
            raise ValueError(
                "zeroimpl does not use Tutel; it sorts the tokens. Leave use_tutel out."
            )
        total = ep_size * num_local_experts
        if not isinstance(experts, Experts) or len(experts.deepspeed_experts) != total:
            raise ValueError(
                "Here a layer holds the experts of all ranks, and the engine splits them. Pass "
                f"Experts(expert, {total}), or build an MoE."
            )
        self.gate, self.experts, self.ep_group_name = gate, experts, ep_group_name
        self.ep_size, self.num_local_experts = ep_size, num_local_experts

    def forward(self, hidden_states: Tensor, used_token: Tensor | None = None) -> Tensor:
        tokens = hidden_states.reshape(-1, hidden_states.shape[-1])
        routing = Routing(*self.gate(tokens, used_token, True))
        counts = count_choices(routing.experts, routing.num_experts).cpu()
        order = routing.experts.flatten().argsort(stable=True)
        taken = order[len(order) - int(counts.sum()) :]  # the dropped choices come first
        results = self.experts(tokens.index_select(0, taken % max(len(tokens), 1)), counts)

        # Each choice gets a row of its own, since a GPU adds into shared rows in any order.
        rows = results.new_zeros(len(order), results.shape[1]).index_copy_(0, taken, results)
        rows = rows.view(*routing.weights.shape, results.shape[1])
        output = (rows * routing.weights[..., None]).sum(0).to(results.dtype)

        self.l_aux, self.exp_counts = routing.l_aux, routing.exp_counts
        if routing.weights.requires_grad:
            routing.weights.register_hook(partial(_forget_recompute, weakref.ref(self)))
        self._is_recomputed = in_backward()
        return output.view(hidden_states.shape)

    def _zeroimpl_split(self, path: str, mesh: Mesh) -> list[SplitExperts]:
        return [SplitExperts(self, path, mesh)]

    def __getstate__(self) -> dict[str, Any]:
        """Leave `l_aux` out, since a tensor within a graph cannot be copied."""
        return {key: value for key, value in super().__getstate__().items() if key != "l_aux"}


def _forget_recompute(reference: "weakref.ref[MOELayer]", _: Tensor) -> None:
    """The `l_aux` of a checkpoint's recompute would keep that block's activations alive."""
    if (layer := reference()) is not None and layer._is_recomputed:
        layer.l_aux = layer.l_aux.detach()


def _lazy_copies(expert: nn.Module, twin: nn.Module) -> dict[int, Any]:
    """Return a memo by which a deep copy of `expert` shares the plain parameters of its `twin`."""
    return {
        id(original): nn.Parameter(lazy_clone(param.detach()), param.requires_grad)
        for original, param in zip(expert.parameters(), twin.parameters(), strict=True)
        if type(param) is nn.Parameter and param.layout is torch.strided and not param.is_meta
    }


def _copy_of(expert: nn.Module, group_name: str | None, memo: dict[int, Any]) -> nn.Module:
    twin = copy.deepcopy(expert, memo)
    for original, param in zip(expert.parameters(), twin.parameters(), strict=True):
        marks = {name: vars(original)[name] for name in _MEGATRON_MARKS if name in vars(original)}
        vars(param).update(marks, allreduce=False, group_name=group_name)  # for `is_moe_param`
    return twin


def _run(experts: Iterable[nn.Module], inputs: Sequence[Tensor]) -> list[Tensor]:
    results = [_first(expert(rows)) for expert, rows in zip(experts, inputs, strict=True)]
    if results[0].shape != inputs[0].shape:
        raise ValueError(
            f"An expert must keep the shape of its input, but has made {tuple(results[0].shape)} "
            f"of {tuple(inputs[0].shape)}."
        )
    return results


def _first(output: Any) -> Tensor:
    """Megatron's layers return their bias too. DeepSpeed leaves it out."""
    return output[0] if isinstance(output, tuple) else output
