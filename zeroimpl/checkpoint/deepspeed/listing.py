"""What the names in a tag's directory say about the checkpoint."""

import os
import re
from pathlib import Path

from zeroimpl.checkpoint.contents import CheckpointError

WHOLE_MODEL = "mp_rank_00_model_states.pt"
SHARDED_MODEL = "zero_pp_rank_{}_mp_rank_00_model_states.pt"
OPTIMIZER = "zero_pp_rank_{}_mp_rank_00_optim_states.pt"
UNIVERSAL_OPTIMIZER = "zero/optimizer_state.pt"

_OF_DEEPSPEED = re.compile(r"(.*mp_rank_\d+_|layer_\d+-.*)(model|optim)_states\.pt")
_UNSUPPORTED = {
    "expert parallelism": re.compile(r"(layer_\d+_expert_|expp_rank_).*_states\.pt"),
    "pipeline parallelism": re.compile(r"layer_\d+-.*model_states\.pt"),
    "tensor or pipeline parallelism": re.compile(r".*mp_rank_0*[1-9]\d*_\w+_states\.pt"),
}


def is_deepspeed(directory: Path) -> bool:
    """Whether a tag's directory has files of DeepSpeed's, even if some are missing."""
    try:
        return any(map(_OF_DEEPSPEED.fullmatch, os.listdir(directory)))
    except OSError:
        return False


def unsupported(path: Path, what: str) -> CheckpointError:
    return CheckpointError(
        f"{path} was saved with {what}, which zeroimpl cannot import. Gather the weights into one "
        "state dict with DeepSpeed, and load that into the model."
    )


class Listing:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        try:
            self._names = set(os.listdir(directory))
        except OSError as error:
            raise CheckpointError(f"{directory} cannot be listed: {error.strerror}.") from error
        for what, pattern in _UNSUPPORTED.items():
            for name in sorted(filter(pattern.fullmatch, self._names)):
                raise unsupported(directory / name, what)

    @property
    def is_universal(self) -> bool:
        return "zero" in self._names and not any(n.endswith("optim_states.pt") for n in self._names)

    def model_file(self) -> str:
        """Rank 0's."""
        return self._kind_of(WHOLE_MODEL, SHARDED_MODEL).format(0)

    def model_files(self, ranks: int) -> list[str]:
        return self._of_each_rank(SHARDED_MODEL, ranks)

    def optimizer_files(self, ranks: int) -> list[str]:
        """Those of higher ranks are left from an earlier save under the same tag."""
        return self._of_each_rank(self._kind_of(OPTIMIZER, f"bf16_{OPTIMIZER}"), ranks)

    def _kind_of(self, *templates: str) -> str:
        patterns = {
            template: re.escape(template).replace(r"\{\}", r"\d+") for template in templates
        }
        found = [t for t in templates if any(re.fullmatch(patterns[t], n) for n in self._names)]
        if len(found) > 1:
            one, other = (template.format("*") for template in found)
            raise CheckpointError(
                f"{self.directory} has both {one} and {other}, so two runs saved under this tag. "
                "Move the older run's files away."
            )
        return (found or templates)[0]

    def _of_each_rank(self, template: str, ranks: int) -> list[str]:
        for name in map(template.format, range(ranks)):
            if name not in self._names:
                raise CheckpointError(
                    f"{self.directory / name} is missing. Restore it, or load an older tag. If "
                    "each host saved to its own disk, copy all their files into one directory."
                )
        return [template.format(rank) for rank in range(ranks)]
