"""The step that the three optimizers share. It works on the device, a unit at a time.

Each parameter counts its own steps, as in Adam, so one that is unfrozen late still has a warm-up.
Its step is either

    exact        the mean gradient, in full precision, updates both moments, or
    compressed   this rank's gradient makes an `offer`, and the mean of the offers is `accept`ed.
"""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from zeroimpl.optim.local import LocalUpdater, keeps_own_gradients
from zeroimpl.optim.onebit.exchange import WORKER_ERROR, Exchange, add_errors
from zeroimpl.optim.onebit.member import VARIANCE_STEPS, ParamStep, variance_steps
from zeroimpl.optim.updaters import Work
from zeroimpl.sharding.gradients.gradient import Gradient
from zeroimpl.sharding.parameters.info import ParamInfo
from zeroimpl.sharding.runtime import Runtime
from zeroimpl.sharding.unit import Unit
from zeroimpl.storage.shard import Shard

MOMENTS = ("exp_avg", "exp_avg_sq")


class CompressedUpdater(LocalUpdater):
    # What tells the optimizers apart

    @abstractmethod
    def is_exact(self, state: dict[str, Any], group: dict[str, Any]) -> bool:
        """Tell from a parameter's state whether its next step is exact."""

    def exact_step(self, member: ParamStep, grad: Tensor) -> None:
        member.update_moments(grad)
        member.adam_update()

    def offer(self, member: ParamStep, grad: Tensor) -> Tensor | None:
        """Return what to average over the ranks, if anything."""
        return member.next_momentum(grad)

    def before_accepting(self, runtime: Runtime) -> None:
        """All offers have been made."""

    @abstractmethod
    def accept(self, member: ParamStep, mean: Tensor) -> None: ...

    # As an updater

    def sample_state(self, group: Mapping[str, Any], ones: Tensor) -> dict[str, Any]:
        """Only this much is needed of a checkpoint, so that of the plain optimizer will do."""
        return {"step": 1, **dict.fromkeys(MOMENTS, ones)}

    def hidden_state(self, replicas: int) -> float:
        return 1 + 1 / replicas  # the errors of a worker and of a server

    def add(self, unit: Unit) -> None:
        for key in MOMENTS:
            self.state.shard(unit, key, unit.master.dtype)
        add_errors(unit.owner.reducer.gradients[unit])
        super().add(unit)

    def wants_own_gradients(self) -> bool:
        states, groups = self.optimizer.state, self.optimizer.param_groups
        return not all(self.is_exact(states.get(p, {}), g) for g in groups for p in g["params"])

    def prepare(self, unit: Unit, positions: Mapping[int, int]) -> None:
        for index in positions:
            if not (state := self.state.of(unit, index)):
                state.update(step=0, **{k: self.state.zeros(unit, index, k) for k in MOMENTS})
            state.update({"step": int(state["step"]), VARIANCE_STEPS: variance_steps(state)})

    def begin(self, work: Work) -> None:
        self._exchange(work.runtime, self._offers(work))

    # The rest

    def _offers(self, work: Work) -> Iterator[tuple[ParamStep, Tensor]]:
        """Take the exact steps on the way."""
        runtime, groups = work.runtime, self.optimizer.param_groups
        own = keeps_own_gradients(runtime)
        ranks = runtime.resources.comm.replicate.size if own else 1
        for gradient, numbers in work.groups.items():
            unit, states = gradient.unit, self.optimizer.state
            exact = [
                i for i, n in numbers.items() if self.is_exact(states[unit.params[i]], groups[n])
            ]
            with gradient.shard.viewing() as flat:
                grads = {index: flat[unit.pieces[index].in_shard] for index in numbers}
            if own and exact:
                _add_up(runtime, [grads[index] for index in exact])
            for member in self._open(gradient, {index: groups[n] for index, n in numbers.items()}):
                index = member.info.position
                scale = -work.grad_scale if member.group.get("maximize") else work.grad_scale
                grad = grads[index].to(member.master.dtype)
                member.state["step"] += 1
                if index in exact:
                    self.exact_step(member, grad * scale)
                elif (values := self.offer(member, grad * (scale * ranks))) is not None:
                    yield member, values

    def _exchange(self, runtime: Runtime, offers: Iterable[tuple[ParamStep, Tensor]]) -> None:
        exchange, groups = Exchange(runtime), {}
        for member, values in offers:
            exchange.post(member.info, values, member.live(), member.tensors[WORKER_ERROR])
            groups[member.info] = member.group
        if runtime.resources.stores.disks:
            runtime.resources.stores.settle()
            runtime.passes.exchange(None)  # that every rank could read all that it has to post
        if not exchange.posted:
            return
        exchange.run()
        self.before_accepting(runtime)
        for unit, positions in exchange.posted.items():
            members = {index: groups[ParamInfo(unit, index)] for index in positions}
            for member in self._open(runtime.reducer.gradients[unit], members):
                mean = exchange.mean(member.info, member.live())
                self.accept(member, mean.to(member.master.dtype))

    def _shards(self, gradient: Gradient) -> dict[str, Shard]:
        unit, error = gradient.unit, gradient.carried[WORKER_ERROR]
        return {"master": unit.master, WORKER_ERROR: error, **self.state.shards[unit]}

    def _open(
        self, gradient: Gradient, groups: Mapping[int, dict[str, Any]]
    ) -> Iterator[ParamStep]:
        """Yield some parameters of a unit, and then write back whatever was done to them."""
        unit = gradient.unit
        windows = {key: shard.open(on_host=False) for key, shard in self._shards(gradient).items()}
        whole = {key: window.wait() for key, window in windows.items()}
        if intact := unit.resources.stores.failure is None:
            for index, group in groups.items():
                span, state = unit.pieces[index].in_shard, self.optimizer.state[unit.params[index]]
                yield ParamStep(
                    ParamInfo(unit, index), group, state, {k: t[span] for k, t in whole.items()}
                )
            if unit.has_master:
                unit.shard.write(whole["master"])
        for window in windows.values():
            window.close(changed=intact)


def _add_up(runtime: Runtime, grads: list[Tensor]) -> None:
    """Sum some gradients over the ranks, in place."""
    comm, joined = runtime.resources.comm, torch.cat(grads)
    comm.for_optimizer(comm.replicate).all_reduce(joined)
    for grad, total in zip(grads, joined.split([len(grad) for grad in grads]), strict=True):
        grad.copy_(total)
