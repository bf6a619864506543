"""zeroimpl's own checkpoint format, which docs/reference/checkpoint-format.md specifies.

A tag's directory (`tags.py`) has a manifest (`manifest.py`) and a file for each rank
(`rank_file.py`). `publishing.py` makes a save atomic, and `reader.py` reads it.
"""
