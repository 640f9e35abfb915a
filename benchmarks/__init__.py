"""Measurements and baselines. Each runs as `python -m benchmarks.NAME`."""

import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # as the CLI does, before NumPy is loaded
