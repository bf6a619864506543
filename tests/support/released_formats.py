"""Where the checkpoints of the released formats lie."""

from pathlib import Path

from zeroimpl.checkpoint.format import manifest

FORMATS = Path(__file__).parent / "formats"

VERSIONS = range(1, manifest.VERSION + 1)
