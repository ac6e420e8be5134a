"""Trains a few steps on a layout beside plain PyTorch, and says where they differ."""

from shoal.verification.report import Difference, Verification
from shoal.verification.trial import verify

__all__ = ["Difference", "Verification", "verify"]
