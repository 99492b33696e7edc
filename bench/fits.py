"""Whole fits in fresh processes, beside each peer at its fastest sensible settings.

It prints the README's table. GpGp is left out unless R has it.
"""

import shutil
import statistics
import subprocess
from collections.abc import Sequence

import numpy as np

from bench import harness

HELD_OUT = 5000
PEERS = {"sklearn": "scikit-learn", "tuned": "GPBoost", "gpgp": "GpGp"}
#: The job, its rows, its peers, and how many times each is run.
JOBS = {
    "tiny": ("gaussian", 200, ["sklearn"], 5),
    "small": ("gaussian", 2000, ["tuned"], 5),
    "large": ("gaussian", 100_000, ["tuned", "gpgp"], 1),
    "binary": ("bernoulli", 20_000, ["tuned"], 1),
    "large-binary": ("bernoulli", 100_000, ["tuned"], 1),
    "huge-binary": ("bernoulli", 1_000_000, [], 1),
}


def has_gpgp() -> bool:
    """Whether R is installed, with that package."""
    command = ["Rscript", "-e", "library(GpGp)"]
    return (
        bool(shutil.which("Rscript"))
        and not subprocess.run(command, capture_output=True).returncode
    )


def measure(job: str, rows: int, peers: list[str], repeats: int) -> None:
    """Print a row for each peer. The first of our runs compiles, and stores its programs."""
    X, f, y = harness.simulate(rows + HELD_OUT)
    if job == "bernoulli":
        y = 1.0 * (np.random.default_rng(1).logistic(size=len(f)) < f)
    arrays = {"X": X[:rows], "y": y[:rows], "X_new": X[rows:], "truth": f[rows:]}
    names = ["jaxgp", *peers] * repeats if peers else []
    first, *results = harness.whole_jobs(job, ["jaxgp", *names], **arrays)

    def typical(name: str, key: str) -> float:
        own = [result[key] for result, who in zip(results, names, strict=True) if who == name]
        return statistics.median(own or [first[key]])

    work = f"{rows:,} {'binary ' * (job == 'bernoulli')}points"
    ours = f"| {work} | {typical('jaxgp', 'fit'):.1f} s | {first['fit']:.1f} s"
    for peer in peers:
        seconds, errors = typical(peer, "fit"), (typical(own, "rmse") for own in ("jaxgp", peer))
        theirs = f"{PEERS[peer]} | {seconds:.1f} s | {seconds / typical('jaxgp', 'fit'):.1f}x"
        print(f"{ours} | {theirs} | {' against '.join(f'{e:.3f}' for e in errors)} |", flush=True)
    if not peers:
        print(f"{ours} | | | | {first['rmse']:.3f} |", flush=True)


def main(parts: Sequence[str] = (), alone: bool = False) -> None:
    """The parts are the keys of `JOBS`."""
    print("| Whole fit | jaxgp | Compiling too | Peer | Its time | Faster by | Held-out RMSE |")
    print("|---" * 7 + "|")
    for part in parts or JOBS:
        job, rows, peers, repeats = JOBS[part]
        usable = [peer for peer in peers if not alone and (peer != "gpgp" or has_gpgp())]
        measure(job, rows, usable, repeats)
