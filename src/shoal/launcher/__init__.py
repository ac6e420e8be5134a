"""Starts the ranks of a job on this host."""

from shoal.launcher.jobs import launch, run_script

__all__ = ["launch", "run_script"]
