"""Computing token-wise layers a tile of tokens at a time, so that their activations stay small.

compute         the two loops over tiles, with their backwards. Start here
weights         holding the units that the tiles use, so that each is gathered once
switches        a module's settings during a forward, which later tiles get again
head            from rows of hidden states to per-token results, through a language model's head
logits          `LazyLogits`, which record what is done to them and are computed tile by tile
operations      which operations those are
sizes           how many tokens a tile has
layers          finding a model's MLPs and head, for the config's `zeroimpl.tiling`
mixing          signs in an MLP's code that it mixes tokens
deepspeed_api   the public names, for a script that tiles its own layers
"""

from zeroimpl.tiling.deepspeed_api import TiledFusedLogitsLoss, TiledMLP, sequence_tiled_compute

__all__ = ["TiledFusedLogitsLoss", "TiledMLP", "sequence_tiled_compute"]
