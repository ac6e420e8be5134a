"""Batches, and the loader that deals them out."""
