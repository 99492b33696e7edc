"""Run jaxgp beside its peers on the same data, and print the ratios."""

import argparse
import importlib
import inspect
import os
import platform
from importlib.metadata import distributions

SUITES = [
    "fits",
    "core",
    "toolbox",
    "family",
    "latent",
    "basis",
    "sparse",
    "models",
    "accuracy",
    "trust",
    "likelihoods",
    "families",
    "laplace",
    "analyses",
    "workflow",
    "width",
    "scale",
    "accelerator",
    "counts",
    "figure",
]

parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
parser.add_argument("suite", nargs="?", default="fits", choices=SUITES)
parser.add_argument("parts", nargs="*", help="run only these parts of a suite that has several")
parser.add_argument("--points", type=int, help="instead of the suite's usual number")
parser.add_argument("--data", help="the folder of real data sets, for the suites that read them")
parser.add_argument("--alone", action="store_true", help="leave out the peer")
options = vars(parser.parse_args())
main = importlib.import_module(f"bench.{options.pop('suite')}").main
given = {name: value for name, value in options.items() if value}
if unknown := given.keys() - inspect.signature(main).parameters.keys():
    parser.error(f"this suite does not take {', '.join(unknown)}")

installed = {package.name: package.version for package in distributions()}
versions = (
    f"{name} {installed[name]}" for name in ("jax", "numba", "gpboost") if name in installed
)
print(
    f"Python {platform.python_version()}, {', '.join(versions)}; {os.cpu_count()} cores", flush=True
)
main(**given)
