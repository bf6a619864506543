"""Train a small model with the engine, and compare it with plain PyTorch.

The reference runs on the CPU, so a faulty GPU cannot agree with itself. Both runs only record
their values, and are compared afterwards: a rank that stopped at the first difference would leave
its peers in a collective.
"""

import copy
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zeroimpl.engine.engine import ZeroEngine
from zeroimpl.testing.oracle import Plain
from zeroimpl.tools.doctor.finding import Finding, failure, ok
from zeroimpl.tools.doctor.job import DTYPE_NAMES, SelfTestJob
from zeroimpl.zero.accessors import safe_get_full_fp32_param, safe_get_full_grad

_STEPS, _MICRO_BATCHES, _ROWS, _INPUTS, _OUTPUTS = 3, 2, 3, 19, 5
_MAX_BATCHES = 31
"""Beyond so many ranks the batches repeat, which bounds the work of the reference."""
_MAX_RANKS_IN_16_BITS = 16
"""A 16-bit sum rounds once for each rank. Over more ranks, no useful tolerance would hold."""
_CLIPPING = 0.05
_ADAM: dict[str, Any] = {"lr": 0.02, "eps": 3e-3, "weight_decay": 0.01}
"""With the usual eps, the sign of a rounding error could decide a whole update."""
_LOSS_SCALE = 128
_TOLERANCES = {torch.float32: 2e-4, torch.bfloat16: 0.1, torch.float16: 0.02}
"""The allowed error, relative to a tensor's largest element."""
_ROUNDING = 3e-7
"""An absolute allowance, since an update is a small difference between two fp32 weights."""
_REMEDY = (
    "Do not train with this setup. If only some ranks are named, suspect their device, memory or "
    "disk, and run again without their host. If all are, run on one rank: if that passes, suspect "
    "the network or its library, and otherwise run `zeroimpl doctor` to check the install."
)

Record = dict[str, Tensor]
"""The values of a run, by what they are, in the order in which they were computed."""


class Case(NamedTuple):
    stage: int
    store: str
    """The `device` of the config's offload blocks."""

    def __str__(self) -> str:
        return f"stage {self.stage}" + ("" if self.store == "none" else f", {self.store}")


CASES = [Case(0, "none")] + [Case(s, store) for s in (1, 2, 3) for store in ("none", "cpu", "nvme")]


class Mismatch(NamedTuple):
    position: int
    """Its index in the record. The earliest is reported, since later ones may follow from it."""
    what: str
    how: str


class Parity:
    """Holds the model, the data and the reference's records, which all cases share."""

    def __init__(self, job: SelfTestJob, nvme_path: str) -> None:
        self._job, self._nvme_path = job, nvme_path
        self._dtypes = torch.float32, job.half_dtype
        torch.manual_seed(0)
        width = 67 + 2 * job.size  # odd, and large enough for every rank to own some weights
        self._model = nn.Sequential(
            nn.Linear(_INPUTS, width),
            nn.Tanh(),
            nn.Linear(width, 23),
            nn.LayerNorm(23),
            nn.Linear(23, _OUTPUTS),
        )
        self._model.to(job.half_dtype).float()  # so that both dtypes start from the same weights
        batches = min(job.size, _MAX_BATCHES)
        self._data = torch.rand(_STEPS, _MICRO_BATCHES, batches, _ROWS, _INPUTS + _OUTPUTS) * 2 - 1
        with _without_tf32():
            self._expected = {dtype: self._train_plainly(dtype) for dtype in self._dtypes}

    def check(self, case: Case) -> Finding:
        """Train one case in both dtypes. Call it on all ranks."""
        job = self._job
        for dtype in self._dtypes:
            with _without_tf32():
                record, fault = self._train(case, dtype)
            mine = _compare(record, self._expected[dtype], _TOLERANCES[dtype]) or fault
            mismatches = job.exchange(mine)
            if first := min(filter(None, mismatches), default=None):
                ranks = [rank for rank, m in enumerate(mismatches) if m and m.what == first.what]
                detail = f"in {DTYPE_NAMES[dtype]}, {first.what} {first.how}\non {job.name(ranks)}"
                return failure(str(case), detail, _REMEDY)
        dtypes = " and ".join(DTYPE_NAMES[dtype] for dtype in self._dtypes)
        return ok(str(case), f"losses, gradients and weights match plain PyTorch in {dtypes}")

    def _train_plainly(self, dtype: torch.dtype) -> Record:
        job, batches, record = self._job, self._data.shape[2], Record()
        scale = _LOSS_SCALE if dtype == torch.float16 else 1
        plain = Plain(self._model, lambda p: torch.optim.AdamW(p, **_ADAM), dtype, _CLIPPING, scale)
        readers = Counter(rank % batches for rank in range(job.size))
        for step, micro_batches in enumerate(self._data, 1):
            losses = []
            for micro_batch in micro_batches:
                for number, batch in enumerate(micro_batch):
                    loss = _loss(plain.model, batch, dtype)
                    plain.backward(loss, readers[number] / job.size / _MICRO_BATCHES)
                    if number == job.rank % batches:
                        losses.append(loss.detach())
            gradients = {name: gradient.clone() for name, gradient in plain.grads.items()}
            norm = plain.step()
            record |= self._values(step, losses, gradients, norm, plain.masters, plain.params)
        return record

    def _train(self, case: Case, dtype: torch.dtype) -> tuple[Record, Mismatch | None]:
        job, model, record = self._job, copy.deepcopy(self._model), Record()
        engine = ZeroEngine(model, self._config(case, dtype))
        params = dict(model.named_parameters())
        own_data = self._data[:, :, job.rank % self._data.shape[2]].to(engine.device)
        for step, micro_batches in enumerate(own_data, 1):
            losses = []
            for number, batch in enumerate(micro_batches, 1):
                engine.backward(loss := _loss(engine, batch, dtype))
                losses.append(loss.detach())
                if number < _MICRO_BATCHES:
                    engine.step()
            gradients = {name: safe_get_full_grad(param) for name, param in params.items()}
            engine.step()
            fault = _not_as_configured(engine, case)
            masters = {name: safe_get_full_fp32_param(param) for name, param in params.items()}
            weights, norm = engine.full_state_dict(), engine.get_global_grad_norm()
            record |= self._values(step, losses, gradients, norm or 0.0, masters, weights)
        engine.destroy()
        return record, Mismatch(len(record), "the engine", fault) if fault else None

    def _values(
        self,
        step: int,
        losses: list[Tensor],
        gradients: dict[str, Any],
        norm: float,
        masters: dict[str, Any],
        weights: dict[str, Any],
    ) -> Record:
        """Name one step's values. The update is separate, since the weight would hide its error."""
        start = self._model.state_dict()
        values = {
            "the loss": torch.stack(losses),
            **{f"the gradient of {name}": gradients[name] for name in start},
            "the gradient norm": torch.tensor(norm),
            **{f"the update of {name}": masters[name].cpu() - start[name] for name in start},
            **{f"the parameter {name}": weights[name] for name in start},
        }
        return {
            f"{what} in step {step}": value.detach().to("cpu", torch.float32, copy=True)
            for what, value in values.items()
        }

    def _config(self, case: Case, dtype: torch.dtype) -> dict[str, Any]:
        zero: dict[str, Any] = {"stage": case.stage}
        offload = {"device": case.store}
        if case.store != "none":
            offload |= {"nvme_path": self._nvme_path} if case.store == "nvme" else {}
            zero["offload_optimizer"] = offload
        if case.stage == 3:
            zero["param_persistence_threshold"] = 0
            zero["offload_param"] = offload | ({"max_in_cpu": 0} if case.store == "nvme" else {})
        config = {
            "zero_optimization": zero,
            "optimizer": {"type": "AdamW", "params": _ADAM},
            "gradient_accumulation_steps": _MICRO_BATCHES,
            "gradient_clipping": _CLIPPING,
            "zeroimpl": {"timeout": self._job.timeout},
        }
        if dtype == torch.bfloat16:
            config["bf16"] = {"enabled": True}
        if dtype == torch.float16:
            config["fp16"] = {"enabled": True, "loss_scale": _LOSS_SCALE}
        if self._job.size > _MAX_RANKS_IN_16_BITS:
            config["communication_data_type"] = "fp32"
        return config


def _loss(model: nn.Module, batch: Tensor, dtype: torch.dtype) -> Tensor:
    inputs, targets = batch.split([_INPUTS, _OUTPUTS], dim=1)
    return (model(inputs.to(dtype)).float() - targets).square().mean()


def _compare(actual: Record, expected: Record, tolerance: float) -> Mismatch | None:
    for position, (what, value) in enumerate(expected.items()):
        error, largest = float((actual[what] - value).abs().max()), float(value.abs().max())
        if not error <= tolerance * largest + _ROUNDING:  # NaN fails too
            how = f"is off by {error / largest:.2%}, where {tolerance:.2%} is allowed"
            return Mismatch(position, what, how)
    return None


def _not_as_configured(engine: ZeroEngine, case: Case) -> str | None:
    """Check that the engine did shard and offload: one that did not would match PyTorch too."""
    stats, memory = engine.stats(), engine.memory()
    if case.stage == 3 and (stats.live_parameters or any(u.persistent for u in engine.plan.units)):
        return "has not released its parameters"
    if case.store == "cpu" and not memory.on_host:
        return "keeps no state in host memory"
    if case.store == "nvme" and not (stats.disk_read_bytes and stats.disk_written_bytes):
        return "has not both written and read the disk"
    return None


@contextmanager
def _without_tf32() -> Iterator[None]:
    """NVIDIA's containers turn TF32 on, whose rounding would exceed the tolerance for fp32."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
