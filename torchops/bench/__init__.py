"""The benchmarks behind `python -m torchops bench`."""
