"""Transformers' Trainer on Shoal's engine."""

from shoal.integrations.transformers.trainer import Trainer

__all__ = ["Trainer"]
