"""What Lightning's converter reads of a checkpoint besides its weights.

It asks for the paths of two of DeepSpeed's pickles and gives them to `torch.load`. zeroimpl writes
no such files, so it gets files in memory that hold the parts that it reads.
"""

import io
import os
from contextlib import closing
from pathlib import Path

from zeroimpl.checkpoint.contents import Checkpoint
from zeroimpl.checkpoint.objects import encode
from zeroimpl.checkpoint.opening import open_alone


def get_optim_files(checkpoint_dir: str | os.PathLike[str]) -> list[io.BytesIO]:
    """Return one file, with the stage and nothing else."""
    with _open_tag(checkpoint_dir) as checkpoint:
        return [io.BytesIO(encode({"optimizer_state_dict": {"zero_stage": checkpoint.stage}}))]


def get_model_state_file(checkpoint_dir: str | os.PathLike[str], zero_stage: int) -> io.BytesIO:
    """Return a file with the `client_state`, which lies in the same place at every stage."""
    with _open_tag(checkpoint_dir) as checkpoint:
        return io.BytesIO(encode(checkpoint.training().client_state))


def _open_tag(directory: str | os.PathLike[str]) -> closing[Checkpoint]:
    path = Path(directory).absolute()
    return closing(open_alone(path.parent, path.name))
