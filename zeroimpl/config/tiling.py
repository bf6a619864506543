"""The block of the schema for tiled layers."""

from collections.abc import Iterator

from zeroimpl.config.values import ConfigBlock, Flag, PositiveCount


class Tiling(ConfigBlock):
    misnomers = {"tiled_mlp": "mlps", "tiled_mlp_compute": "mlps", "tiled_logits": "logits"}

    enabled: Flag = False
    """Compute a Hugging Face model's MLPs and its loss one tile of tokens at a time."""
    mlps: Flag = True
    """Tile the MLPs, and the experts that are not split across ranks."""
    logits: Flag = True
    """Tile the head and the loss, so that the logits are computed whole only if they are read."""
    mlp_tokens: PositiveCount | None = None
    """The most tokens in a tile of an MLP or of experts; unset follows their sizes."""
    logits_tokens: PositiveCount | None = None
    """The most tokens in a tile of logits; unset follows the vocabulary and the device."""

    def conflicts(self) -> Iterator[tuple[str, str]]:
        if self.enabled and not (self.mlps or self.logits):
            yield "zeroimpl.tiling", "has nothing to tile, since mlps and logits are both false"

    def warnings(self) -> Iterator[tuple[str, str]]:
        for size, switch in (("mlp_tokens", "mlps"), ("logits_tokens", "logits")):
            if self.enabled and getattr(self, size) and not getattr(self, switch):
                yield f"zeroimpl.tiling.{size}", f"has no effect: {switch} is false"
