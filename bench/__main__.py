"""Run jaxgp beside its peers on the same data, and print the ratios."""

import argparse
import importlib
import os
import platform
from importlib.metadata import version

SUITES = ["core", "toolbox", "family", "latent", "accuracy"]

parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
parser.add_argument("suite", nargs="?", default="core", choices=SUITES)
parser.add_argument("--points", type=int, default=100_000)
options = parser.parse_args()

versions = ", ".join(f"{name} {version(name)}" for name in ("jax", "numba", "gpboost"))
print(f"Python {platform.python_version()}, {versions}; {os.cpu_count()} cores", flush=True)
importlib.import_module(f"bench.{options.suite}").main(options.points)
