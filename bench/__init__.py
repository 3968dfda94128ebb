"""Benchmarks: run `python -m bench` in the checkout. docs/benchmarks.md has the results."""
