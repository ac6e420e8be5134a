"""Forecasts the memory and the speed of each layout, without allocating the model."""

from shoal.planner.search import Plan, choose_config, plan

__all__ = ["Plan", "choose_config", "plan"]
