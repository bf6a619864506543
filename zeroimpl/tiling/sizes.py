"""How many tokens a tile has, where the config does not say.

Each tile adds a whole gradient to its weights' sums, which takes as long for one token as for many.
So a tile is as large as a fixed number of elements in its widest activation allows. A GPU needs
larger tiles than a CPU, because it multiplies so much faster than it adds.
"""

import torch

_FEWEST_TOKENS = 256


def logits_tile(vocabulary: int, device: torch.device) -> int:
    return max(_FEWEST_TOKENS, (2**25 if device.type == "cpu" else 2**28) // vocabulary)


def mlp_tile(widest: int, device: torch.device) -> int:
    return max(_FEWEST_TOKENS, (2**20 if device.type == "cpu" else 2**26) // widest)


def experts_tile(experts: int, chosen: int, device: torch.device) -> int:
    """Each expert gets only its share of a tile, and that share must be worth its gradient."""
    return (_FEWEST_TOKENS if device.type == "cpu" else 8 * _FEWEST_TOKENS) * experts // chosen
