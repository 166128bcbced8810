"""The benchmark behind tools/benchmark.py."""
