"""Starts the ranks of a job on this host, alone or with others."""

from shoal.launcher.hosts import Hosts
from shoal.launcher.jobs import Script, launch, run_script

__all__ = ["Hosts", "Script", "launch", "run_script"]
