"""Forecasts the memory and the speed of each layout, without allocating the model."""

from shoal.planner.auto import choose_config
from shoal.planner.search import Plan, plan

__all__ = ["Plan", "choose_config", "plan"]
