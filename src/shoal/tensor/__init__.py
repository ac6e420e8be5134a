"""Tensor parallelism: layers that compute with this rank's part of their weights."""
