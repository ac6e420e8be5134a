"""Reads the checkpoints of DeepSpeed's ZeRO stages 0 to 3 as if they were Shoal's."""

from shoal.checkpoint.deepspeed.imported import Imported, convert_checkpoint, find

__all__ = ["Imported", "convert_checkpoint", "find"]
