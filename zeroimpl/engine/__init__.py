"""`ZeroEngine`, which wires the rooms below it together."""
