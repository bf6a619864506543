"""The protocol by which all ranks launch the same collectives in the same order."""
