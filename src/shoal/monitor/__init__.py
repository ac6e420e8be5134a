"""Shows where a run's time goes. An engine with no monitor runs none of this."""

from shoal.monitor.monitor import Monitor

__all__ = ["Monitor"]
