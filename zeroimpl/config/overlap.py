"""The blocks of the schema for the update that runs behind the passes."""

from zeroimpl.config.values import ConfigBlock, Flag, Size


class Overlap(ConfigBlock):
    update: Flag | None = None
    """Update offloaded state behind the passes. Unset is true, except for a CPU rank's memory."""
    spare_bytes: Size | None = None
    """A rank's room for results computed during backward; unset is free disk space, and no RAM."""


class Reflow(ConfigBlock):
    pass
