"""Checkpoints and exports as files of named tensors. Nothing here knows of ranks' memory."""
