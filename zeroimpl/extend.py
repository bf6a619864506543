"""The extension points. See docs/extending.md."""

from zeroimpl.comm.own_codec import Codec
from zeroimpl.optim.pieces import Piece, PieceOptimizer
from zeroimpl.runtime.extensions import Extensions
from zeroimpl.storage.own_store import Store

__all__ = ["Codec", "Extensions", "Piece", "PieceOptimizer", "Store"]
