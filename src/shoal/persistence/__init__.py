"""Saves and restores a running engine: between ranks' memory and `checkpoint`'s named tensors."""
