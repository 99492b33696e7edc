"""Benchmarks beside the peers. Run `python -m bench` from a checkout."""
