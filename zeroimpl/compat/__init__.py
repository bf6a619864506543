"""DeepSpeed's spellings of the API. This room only translates."""

from zeroimpl.compat.alias import activate

__all__ = ["activate"]
