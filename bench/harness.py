"""Data, timers and the results table. Nothing here imports JAX or a peer."""

import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

VARIANCE, LENGTHSCALE, NOISE, NEIGHBORS = 1.0, 0.05, 0.09, 30
#: GPBoost's fastest sensible settings for a fit: the tolerance that its docs advise, and few steps
#: of conjugate gradients. With these it takes 20 neighbours, its own default.
TUNED = {"delta_rel_conv": 1e-3, "cg_max_num_it": 100, "cg_max_num_it_tridiag": 100}


def simulate(points: int, nu: float = 1.5, seed: int = 0) -> tuple[NDArray, NDArray, NDArray]:
    """Uniform 2-D sites, a Matérn field built from random Fourier features, and noisy values."""
    rng, waves = np.random.default_rng(seed), 2000
    frequencies = rng.standard_normal((2, waves)) / np.sqrt(rng.chisquare(2 * nu, waves) / (2 * nu))
    phases, X = rng.uniform(0, 2 * np.pi, waves), rng.random((points, 2))
    blocks = np.array_split(X, 1 + points // 1000)
    sums = [
        np.cos((b @ frequencies / LENGTHSCALE + phases).astype("f4")).sum(axis=1) for b in blocks
    ]
    f = np.sqrt(2 * VARIANCE / waves) * np.concatenate(sums, dtype=float)
    return X, f, f + np.sqrt(NOISE) * rng.standard_normal(points)


def gpboost_model(X: NDArray, **options: Any) -> Any:
    """GPBoost's Vecchia model for the same kernel and number of neighbours."""
    import gpboost

    defaults = {"cov_function": "matern", "cov_fct_shape": 1.5}
    defaults |= {"gp_approx": "vecchia", "num_neighbors": NEIGHBORS}
    threads = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    return gpboost.GPModel(gp_coords=X, num_parallel_threads=threads, **defaults | options)


class Timing(NamedTuple):
    """Seconds for the first call, which compiles, and the median of later ones."""

    first: float
    later: float
    result: Any


def timed(work: Callable[[], Any], repeats: int = 5) -> Timing:
    """Time `work`, which must wait for its own result."""
    seconds = []
    for _ in range(1 + repeats):
        began = time.perf_counter()
        result = work()
        seconds.append(time.perf_counter() - began)
    return Timing(seconds[0], statistics.median(seconds[1:] or seconds), result)


def in_fresh_process(module: str, *arguments: Any, **environment: str) -> dict[str, Any]:
    """Run a module that ends by calling `report`, and return what it reported."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    environment = os.environ | environment | {"BENCH_BEGAN": str(time.time())}
    output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True)
    return json.loads(output.stdout.splitlines()[-1])


def whole_jobs(
    job: str, libraries: Iterable[str], module: str = "bench.whole_fit", /, **arrays: NDArray
) -> list[dict[str, Any]]:
    """Run a module's job once for each library, each in a fresh process.

    No program is stored at first, so a library that is named twice is timed without them and with.
    """
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := os.path.join(folder, "data.npz"), **arrays)
        own = {"XDG_CACHE_HOME": folder}
        cold = own | {"NUMBA_CACHE_DIR": folder}
        return [
            in_fresh_process(module, name, job, path, **cold if name == "cold" else own)
            for name in libraries
        ]


def fill_cache(job: str, **arrays: NDArray) -> None:
    """Run a job on a few rows, so that Numba has compiled its loops, as after any first use."""
    whole_jobs(job, ["jaxgp"], **{name: rows[:3000] for name, rows in arrays.items()})


def compare(name: str, key: str, results: Iterable[dict[str, Any]]) -> None:
    """Print a figure of jaxgp's, and any of the peer's, in the columns of `row`."""
    ours, *theirs = (result[key] for result in results)
    print(f"{name:<46}{ours:>9.4g}" + "".join(f"{value:>23.4g}" for value in theirs), flush=True)


def since_launch() -> float:
    """Seconds since `in_fresh_process` launched this process."""
    return time.time() - float(os.environ["BENCH_BEGAN"])


def peak_gibibytes() -> float:
    """This process's largest resident memory so far."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**30
    # On Linux, getrusage starts from the parent's peak.
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 2**20


def report(**figures: Any) -> None:
    """Hand figures to the parent process."""
    print(json.dumps(figures))


def header(peer: str) -> None:
    """Start a table."""
    print(f"\n{'':<46}{'jaxgp s':>9}{'compile s':>11}{peer + ' s':>12}{'ratio':>8}{'target':>8}")


def row(work: str, ours: Timing | float, theirs: float, target: float | None = None) -> None:
    """Print how many times faster jaxgp is."""
    seconds = ours.later if isinstance(ours, Timing) else ours
    compiling = f"{max(ours.first - ours.later, 0):.2f}" if isinstance(ours, Timing) else "included"
    goal = f"{target:g}x" if target else ""
    line = (
        f"{work:<46}{seconds:>9.3f}{compiling:>11}{theirs:>12.3f}{theirs / seconds:>7.1f}x{goal:>8}"
    )
    print(line, flush=True)
