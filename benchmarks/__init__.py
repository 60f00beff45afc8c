"""Run each with `python -m benchmarks.NAME` from the root."""
