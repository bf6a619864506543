"""Reading the checkpoints that DeepSpeed wrote, without DeepSpeed and without running their code.

Nothing is converted: every tensor becomes runs of bytes in the files as they are.
"""

from zeroimpl.checkpoint.deepspeed.listing import is_deepspeed
from zeroimpl.checkpoint.deepspeed.reader import open_deepspeed

__all__ = ["is_deepspeed", "open_deepspeed"]
