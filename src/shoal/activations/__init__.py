"""What blocks keep for backward: recomputed, divided among a tensor group, or moved to the host."""
