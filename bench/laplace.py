"""Binary and count data beside tuned GPBoost, and the cost of going through NumPyro."""

import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

import jaxgp as jg
from bench import harness
from bench.core import value_and_gradient
from bench.harness import LENGTHSCALE, NOISE, row, timed


def whole_fit(job: str, points: int, alone: bool) -> None:
    """Fit in fresh processes, and compare the error of the latent field at held-out sites."""
    (X, f, _), rng = harness.simulate(points + 10_000), np.random.default_rng(1)
    y = rng.poisson(np.exp(f)) if job == "poisson" else rng.random(len(f)) < 1 / (1 + np.exp(-f))
    arrays = {"X": X[:points], "y": 1.0 * y[:points], "X_new": X[points:], "truth": f[points:]}
    harness.fill_cache(job, **arrays)
    results = harness.whole_jobs(job, ["jaxgp", "laplace", "tuned"][: 3 - alone], **arrays)
    row(f"Whole fit, {points:,} {job} points", results[0]["fit"], results[-1]["fit"], 3)
    row("  by Laplace, as the peer's is", results[1]["fit"], results[-1]["fit"], 3)
    harness.compare("  held-out RMSE of the latent field", "rmse", results)


def through_numpyro(points: int) -> None:
    """The gradient that NUTS takes, with the plan and data closed over, against the bare one."""
    import numpyro
    from numpyro.infer.util import potential_energy

    from jaxgp.interop.numpyro import Marginal

    rng, prior = np.random.default_rng(0), numpyro.distributions.LogNormal()
    X, y = jax.device_put((rng.random((points, 2)), rng.standard_normal(points)))
    plan, start = jg.Vecchia().plan(X), {"variance": 1.0, "length": LENGTHSCALE, "noise": NOISE}

    def model() -> None:
        variance, length, noise = (numpyro.sample(name, prior) for name in start)
        gp = jg.GP(jg.kernels.Matern(variance, length), likelihood=jg.likelihoods.Gaussian(noise))
        numpyro.sample("y", Marginal(gp, plan, X), obs=y)

    def energy(logs: Any) -> Any:
        return potential_energy(model, (), {}, logs)

    logs, began = jax.tree.map(np.log, start), time.perf_counter()
    compiled = jax.jit(jax.value_and_grad(energy)).lower(logs).compile()
    compiling, repeats = time.perf_counter() - began, max(3, 1_000_000 // points)
    ours = timed(lambda: jax.block_until_ready(compiled(logs)), repeats).later
    bare = value_and_gradient(jg.kernels.Matern(1.0, LENGTHSCALE), plan, X, y, repeats).later
    row(
        f"NumPyro gradient, {points:,} points",
        harness.Timing(ours + compiling, ours, None),
        bare,
        0.83,
    )


def main(parts: Sequence[str] = (), points: int | None = None, alone: bool = False) -> None:
    """The parts are `bernoulli`, `poisson` and `numpyro`."""
    jax.config.update("jax_enable_x64", True)
    for part in parts or ("bernoulli", "poisson", "numpyro"):
        harness.header("bare" if part == "numpyro" else "GPBoost")
        usual = (10_000, 100_000, 1_000_000) if part == "numpyro" else (20_000, 100_000)
        for size in [points] if points else usual:
            through_numpyro(size) if part == "numpyro" else whole_fit(part, size, alone)
