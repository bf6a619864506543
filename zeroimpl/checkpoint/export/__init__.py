"""Exporting whole weights, from a checkpoint (`offline.py`) or a running engine (`live.py`)."""
