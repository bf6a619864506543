"""`ModelCollective`: one place in a split layer at which its ranks exchange tensors.

Note [No weight]
    `engine.backward(loss, weight=0)` usually skips autograd, since such a loss may be NaN and must
    count for nothing. With split layers, the peers need this rank's backward through its part of
    them, and the gradients that their tokens leave there must count. So autograd runs all the same.
    The rank sends zeros for its own tokens, and drops all gradients but those of local tensors,
    and of the dense parameters that are used only beside them, such as LoRA's factors. Where
    its activations have gone to peers, see Note [NaN without weight].
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from zeroimpl.distributed.mesh import SEQUENCE
from zeroimpl.schedule.order import Collective, Op
from zeroimpl.schedule.schedule import Launch, PassKind
from zeroimpl.sharding.runtime import Runtime
from zeroimpl.torch_private import uncompiled


class ModelCollective:
    """An entry of the schedule, which a group enters together: see Note [Model collectives].

    The layer owns it, calls `enter`, and then launches one collective of `group`. To the
    `PassManager` it is the owner of its number, as a `Runtime` is of its units'.

    Args:
        name: what the ranks do here, for errors and hang reports: "sending tokens to <layer>".
        width: how many integers `enter` takes to each rank.
        run_empty: runs the whole layer on an empty input, for the sake of the peers.
    """

    def __init__(
        self,
        runtime: Runtime,
        dimension: str,
        ways: int,
        name: str,
        width: int = 0,
        run_empty: Callable[[], object] | None = None,
    ) -> None:
        comm = runtime.resources.comm
        self.name, self._run_empty, self.runtime = name, run_empty, runtime
        self.group = comm.model_group(dimension, ways)
        self.group.names.add(name)
        _, self.groups = comm.topology.model_groups(dimension, ways)
        """The groups of all ranks."""
        self.shares_batch = dimension == SEQUENCE
        self._has_one_loss = dimension == SEQUENCE and comm.topology.mesh.loss_copies > 1
        self._number = next(runtime.passes.unit_numbers)
        self._absent = torch.zeros(ways, 1 + width, dtype=torch.int64, device="cpu")
        self._present = self._absent.clone()
        self._answers: Tensor | None = None
        """The table of the last roll call, if the whole group had entered."""
        runtime.passes.owners[self._number] = self

    @uncompiled
    def enter(self, message: Tensor | None = None, call: int = 0) -> Tensor:
        """Wait until the whole group is here. Row r of `message` goes to rank r.

        Return the rows that the ranks have sent, in host memory. Launch the collective next, with
        no use of a weight in between.

        Args:
            call: in a backward, the number of its forward. All ranks raise unless it is the same.
        """
        passes = self.runtime.passes
        with passes.during(PassKind.ON_DEMAND):  # or as a part of the running pass
            may_help = passes.kind is PassKind.INFERENCE and self._run_empty is not None
            entry = Collective(Op.MODEL_INFERENCE if may_help else Op.MODEL, self._number)
            schedule = passes.open(entry)  # first, since this rank may run the layer for peers here
            # A plain backward's gradients get their factor on arrival, and the engine's before.
            by_engine = passes.loss.by_engine and not passes.is_helping
            factor = passes.loss.factor if self._has_one_loss else 1.0
            self._present[:, 0] = hash((call, by_engine, factor)) | 1
            if message is not None:
                self._present[:, 1:] = message
            self._answers = None
            schedule.enter(entry, lambda: self._answers is not None)
            answers, self._answers = self._answers, None
            assert answers is not None
            if len(set(answers.numpy()[:, 0])) > 1:
                self.refuse(Op.MODEL_CONFLICT)
        return answers[:, 1:]

    def refuse(self, why: Op) -> None:
        """Raise on all ranks. The whole group calls it, for what it has seen in the roll call."""
        with self.runtime.passes.during(PassKind.ON_DEMAND):
            entry = Collective(why, self._number)
            self.runtime.passes.open(entry).need(entry)

    def own_gradient(self, grad: Tensor) -> Tensor:
        """Return what to send for the gradient of this rank's own loss: see Note [No weight]."""
        return grad if self.runtime.passes.loss.factor else torch.zeros_like(grad)

    # For the `PassManager`

    @torch.no_grad()
    def help(self) -> None:
        assert self._run_empty is not None
        self._run_empty()

    def launcher(self, entry: Collective) -> Launch:
        return self._launch

    def describe(self, entry: Collective) -> str:
        return self.name

    def _launch(self, entry: Collective, wanted: bool) -> bool:
        """Take the roll call, as all ranks do when the entry's turn comes."""
        roll_call = partial(self.group.roll_call, self._present if wanted else self._absent)
        with self.group.unbroken(self.name):
            answers = self.runtime.resources.comm.wait_in_roll_call(self.name, roll_call)
        if wanted and answers.numpy()[:, 0].all():
            self._answers = answers
        return False
