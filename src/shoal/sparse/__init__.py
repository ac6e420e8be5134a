"""Sparse training: masks by magnitude or at random, and tickets found by training scores."""

from shoal.sparse.masks import Masks, prunable, signed_constant_
from shoal.sparse.search import EdgePopup, GemMiner

__all__ = ["EdgePopup", "GemMiner", "Masks", "prunable", "signed_constant_"]
