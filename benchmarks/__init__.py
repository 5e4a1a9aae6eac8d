"""Benchmarks on hosts in network namespaces. Run each from the repository: `python -m benchmarks.NAME`."""

import os

# Without root, only a process with one thread can enter a namespace, and NumPy starts more on import.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
