"""An analyst's later steps: adding rows, a loop of Bayesian optimisation, totals, forecasts."""

import time
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

import jaxgp as jg
from bench import harness
from bench.harness import LENGTHSCALE, NOISE, VARIANCE
from jaxgp import kernels

MODEL = jg.GP(kernels.Matern(VARIANCE, LENGTHSCALE), likelihood=jg.likelihoods.Gaussian(NOISE))
ADDED, STEPS = 100, 30


def update(points: int, data: str) -> None:
    """Adding rows and conditioning, beside planning and conditioning them all."""
    X, _, y = harness.simulate(points + 3 * ADDED)
    fit = jg.fit(X[:points], y[:points], model=MODEL, fixed=["kernel", "likelihood"])
    solver = fit.predictor or fit.solver
    for rows in range(points + ADDED, len(X) + 1, ADDED):
        began = time.perf_counter()
        fit = fit.update(X[rows - ADDED : rows], y[rows - ADDED : rows])
        jax.block_until_ready(fit.posterior())
        middle, plan = time.perf_counter(), solver.plan(X[:rows], MODEL.kernel)
        jax.block_until_ready(jg.condition(MODEL, plan, X[:rows], y[:rows]))
        added, afresh = middle - began, time.perf_counter() - middle
        print(f"{rows:,} rows: {added:.2f} s to update, {afresh:.2f} s afresh", flush=True)


def branin(unit: np.ndarray) -> np.ndarray:
    """Branin's function on the unit square. Its least value is 0.398."""
    a, b = 15 * unit[..., 0] - 5, 15 * unit[..., 1]
    valley = b - 5.1 / (4 * np.pi**2) * a**2 + 5 / np.pi * a - 6
    return valley**2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(a) + 10


def optimisation(points: int, data: str) -> None:
    """Descents of a lower confidence bound, with the first fit and all compilation included."""

    @jax.jit
    def proposal(posterior: jg.Posterior, starts: jax.Array) -> jax.Array:
        def bound(x: jax.Array) -> jax.Array:
            return posterior.predict(x).quantile(0.025)

        def step(_: int, x: jax.Array) -> jax.Array:
            return (x - 0.01 * jax.numpy.sign(jax.grad(lambda x: bound(x).sum())(x))).clip(0, 1)

        ends = jax.lax.fori_loop(0, 20, step, starts)
        return ends[bound(ends).argmin()]

    for refit in False, True:
        jax.clear_caches()
        rng, began = np.random.default_rng(0), time.perf_counter()
        fit = jg.fit(X := rng.random((10, 2)), branin(X))
        for _ in range(STEPS):
            x = np.asarray(proposal(fit.posterior(), rng.random((64, 2))))[None]
            fit = fit.update(x, branin(x), refit=refit)
        seconds, best = time.perf_counter() - began, fit.data.y.min()
        print(f"{STEPS} steps, refit={refit}: {seconds:.1f} s, reaching {best:.3f}", flush=True)


def totals(points: int, data: str) -> None:
    """A hundred regions of a raster with a tenth as many cells as `points`."""
    X, _, y = harness.simulate(points // 10)
    fit, axis = jg.fit(X, y), np.linspace(0, 1, int(len(X) ** 0.5))
    regions = np.add.outer(*[np.minimum(10 * axis, 9).astype(int) * k for k in (1, 10)])
    timing = harness.timed(lambda: fit.total(jg.Grid(axis, axis), regions=regions), 1)
    print(f"{regions.size:,} cells, 1,000 draws: {timing.first:.1f} s, then {timing.later:.1f} s")


def forecasts(points: int, data: str) -> None:
    """Five years of Mauna Loa's CO₂ from each of several dates, and the last two once updated."""
    import pandas

    if not (path := Path(data) / "co2.csv.gz").exists():
        return print(f"  skipped: there is no {path}")
    table = pandas.read_csv(path)
    co2 = table.co2.set_axis(pandas.to_datetime(table[["year", "month"]].assign(day=1)))
    season = kernels.Periodic(period=pandas.Timedelta(days=365.25)) * kernels.Matern()
    model = jg.GP(kernels.Matern() + season + kernels.Matern(), jg.means.Constant())
    for rows in range(len(co2) - 240, len(co2), 60):
        past, soon, late = co2[:rows], co2[rows : rows + 36], co2[rows + 36 : rows + 60]
        fit, ahead = jg.fit(past.index, past, model=model), co2[rows : rows + 60]
        for name, own, truth in ("", fit, ahead), ("  updated", fit.update(soon.index, soon), late):
            result = jg.diagnostics.scores(own.predict(truth.index).observed, truth)
            label = name or ahead.index[0].year
            print(f"{label:<10} RMSE {result.rmse:.2f}, coverage {result.coverage:.2f}")


PARTS = {part.__name__: part for part in (optimisation, update, totals, forecasts)}


def main(parts: Sequence[str] = (), points: int = 1_000_000, data: str = ".") -> None:
    """The parts are those of `PARTS`."""
    jax.config.update("jax_enable_x64", True)
    for part in parts or PARTS:
        PARTS[part](points, data)
