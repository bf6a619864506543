"""The block of the schema that says how checkpoints are saved and loaded."""

from zeroimpl.config.block import Block
from zeroimpl.config.values import Flag, PositiveCount


class Checkpoints(Block):
    strict = False

    use_node_local_storage: Flag = False
    """Each host saves to a disk of its own. Without it, all ranks must see the same directory."""
    load_universal: Flag = False
    """With no tag given, load DeepSpeed's `latest_universal`, until zeroimpl has saved there."""
    async_save: Flag = False
    """`save_checkpoint` returns after a snapshot in host memory, and a thread writes it."""
    resume_loaders: Flag | None = None
    """A load skips the used batches of the engine's loaders; unset does, except under the alias."""
    keep_last: PositiveCount | None = None
    """After a save, delete all but so many of the tags that differ from it only in their digits."""
