"""Checkpoints: saving, loading into any layout, export, and import from DeepSpeed.

`contents` says what a checkpoint is. A save goes through `snapshot`, `rank_file` and `publishing`,
and a load through `opening`, `matching` and `filling`.
"""

from zeroimpl.checkpoint.contents import CheckpointError
from zeroimpl.checkpoint.export.offline import (
    convert_zero_checkpoint_to_fp32_state_dict,
    get_fp32_state_dict_from_zero_checkpoint,
    load_state_dict_from_zero_checkpoint,
)

__all__ = [
    "CheckpointError",
    "convert_zero_checkpoint_to_fp32_state_dict",
    "get_fp32_state_dict_from_zero_checkpoint",
    "load_state_dict_from_zero_checkpoint",
]
