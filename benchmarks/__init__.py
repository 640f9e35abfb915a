"""Measurements and baselines. Each runs as `python -m benchmarks.NAME`."""
