"""Sequence parallelism for scripts that slice each batch themselves, with DeepSpeed's classes.

These are the public names of `zeroimpl/parallel/ulysses`. See docs/guides/long-context.md.
"""

from zeroimpl.parallel.ulysses.attention import DistributedAttention
from zeroimpl.parallel.ulysses.hugging_face import UlyssesSPAttentionHF
from zeroimpl.parallel.ulysses.loader import UlyssesSPDataLoaderAdapter

__all__ = ["DistributedAttention", "UlyssesSPAttentionHF", "UlyssesSPDataLoaderAdapter"]
