"""Pipelines: where a model is cut, how one stage of it runs, and in which order work is done."""
