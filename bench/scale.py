"""From small fits to ten million points, and one core against two."""

import os
import sys
import time
from collections.abc import Sequence
from typing import Any

from bench import harness
from bench.harness import row


def field(points: int, seed: int = 0) -> dict[str, Any]:
    """A job's arrays, with a tenth as many new points as training ones."""
    X, f, y = harness.simulate(points + points // 10, seed=seed)
    return {"X": X[:points], "y": y[:points], "X_new": X[points:], "truth": f[points:]}


def small() -> None:
    """Later fits in one process, of sizes within the first one's padding and beyond it."""
    import jaxgp as jg

    harness.header("GPBoost")

    def with_jaxgp(X: Any, y: Any, X_new: Any, truth: Any) -> None:
        jg.fit(X, y).predict(X_new)

    def with_gpboost(X: Any, y: Any, X_new: Any, truth: Any) -> None:
        (model := harness.gpboost_model(X, num_neighbors=20)).fit(y, params=harness.TUNED)
        model.predict(gp_coords_pred=X_new, predict_var=True)

    for seed, points in enumerate((2000, 1300, 6100, 9000, 14_000, 21_000)):
        job, seconds = field(points, seed), []
        for work in (with_jaxgp, with_gpboost):
            began = time.perf_counter()
            work(**job)
            seconds.append(time.perf_counter() - began)
        if seed:
            row(f"Later fit and prediction, {points:,} points", *seconds, 5)


def large(*sizes: int) -> None:
    """Whole jobs, each in a fresh process."""
    print("\n      points    fit s    GiB  predict s    GiB     RMSE  coverage")
    for points in sizes:
        (r,) = harness.whole_jobs("gaussian", ["jaxgp"], **field(points))
        print(
            f"{points:>12,}{r['fit']:>9.1f}{r['memory']:>7.2f}{r['predict']:>11.1f}"
            f"{r['final_memory']:>7.2f}{r['rmse']:>9.4f}{r['coverage']:>10.3f}",
            flush=True,
        )


def cores() -> None:
    """The same work with the process confined to one core, and with all of them."""
    if sys.platform != "linux":
        return
    allowed, results = os.sched_getaffinity(0), []
    for some in ({min(allowed)}, allowed):
        os.sched_setaffinity(0, some)
        results.append(harness.in_fresh_process("bench.scaling", "response", 400_000))
    harness.header("one core")
    for key in ("plan", "gradient"):
        row(f"{key}, 400,000 points on {len(allowed)} cores", results[1][key], results[0][key])


PARTS = {
    "small": small,
    "cores": cores,
    "tenfold": lambda: large(200_000, 2_000_000),
    "largest": lambda: large(10_000_000),
}


def main(parts: Sequence[str] = ()) -> None:
    """The parts are `small`, `cores`, `tenfold` and `largest`."""
    for part in parts or PARTS:
        PARTS[part]()
