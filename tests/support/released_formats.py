"""Where the checkpoints of the released formats lie."""

from paths import SUPPORT

from zeroimpl.checkpoint.format import manifest

FORMATS = SUPPORT / "formats"

VERSIONS = range(1, manifest.VERSION + 1)
