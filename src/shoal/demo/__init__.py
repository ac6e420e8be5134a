"""`shoal demo`: a byte-level GPT, trained at stage 3 on text that every CPython ships."""

from shoal.demo.training import run_demo

__all__ = ["run_demo"]
