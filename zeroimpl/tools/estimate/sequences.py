"""Makes a model's fake copy run as the first rank of a sequence group does.

The engine's own slicing and all-to-alls run, on a runtime whose peers are pretended. Those answer
each roll call as this rank does, so the length must divide by the size of the group.
"""

from collections.abc import Sequence
from contextlib import ExitStack

from torch import nn

from zeroimpl.config import Config, ConfigError
from zeroimpl.parallel.sequence.splitting import split_sequences
from zeroimpl.tools.estimate.pretended import PretendedRanks
from zeroimpl.tools.estimate.repeats import RepeatedBlocks, without_skipped


class PretendedSequenceGroup(PretendedRanks):
    def __init__(self, copy: nn.Module, size: int, runs: Sequence[RepeatedBlocks]) -> None:
        super().__init__(size, Config(sequence_parallel_size=size))
        with ExitStack() as stack:
            for run in runs:
                stack.enter_context(without_skipped(copy, run))
            self._layers = split_sequences(copy, self.mesh)
        for layer in self._layers:
            layer.apply(self.runtime)


def larger_sequence_sizes(model: nn.Module, size: int, ranks: int) -> list[int]:
    """Return the multiples of `size` that suit the model and the ranks, if it can be sliced.

    Beyond the number of heads, some ranks would have no part in attention.
    """
    heads = getattr(model.config.get_text_config(), "num_attention_heads", 1)  # type: ignore[operator,union-attr]
    sizes = [one for one in range(2 * size, min(ranks, heads) + 1, size) if ranks % one == 0]
    try:
        split_sequences(model, PretendedRanks(2, Config(sequence_parallel_size=2)).mesh)
    except ConfigError:
        return []
    return sizes
