"""The main job: plan, differentiate, fit and predict, beside GPBoost."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgp as jg
from bench import harness
from bench.harness import LENGTHSCALE, NEIGHBORS, NOISE, VARIANCE, Timing, row, timed
from jaxgp.kernels import Matern


class UsersMatern(jg.kernels.Kernel):
    """Matérn 3/2 as a user would write it, so that no table can stand in for it."""

    variance: jg.Parameter = jg.positive()
    lengthscale: jg.Parameter = jg.positive()

    def __call__(self, x1: jax.Array, x2: jax.Array) -> jax.Array:
        x = jnp.sqrt(3 * jnp.sum(((x1 - x2) / self.lengthscale) ** 2) + 1e-30)
        return self.variance * (1 + x) * jnp.exp(-x)


def value_and_gradient(kernel: Any, plan: Any, X: Any, y: Any, repeats: int = 7) -> Timing:
    """Time the jitted log-likelihood and its gradient in the model."""
    gp = jg.GP(kernel, likelihood=jg.likelihoods.Gaussian(NOISE))
    both = jax.jit(jax.value_and_grad(jg.log_likelihood))
    return timed(lambda: jax.block_until_ready(both(gp, plan, X, y)), repeats)


def main(points: int = 100_000) -> None:
    """Print the table."""
    jax.config.update("jax_enable_x64", True)
    sites, f, noisy = harness.simulate(2 * points)
    X, y = sites[:points], noisy[:points]
    print(f"{points:,} points in 2-D, {NEIGHBORS} neighbours, Matérn 3/2, float64")
    harness.header("GPBoost")

    peer = timed(lambda: harness.gpboost_model(X), 3)
    plan = timed(lambda: jg.Vecchia(NEIGHBORS).plan(X))
    row("Ordering and neighbours", plan, peer.later, 3)

    parameters = np.array([NOISE, VARIANCE, LENGTHSCALE])
    value = timed(lambda: peer.result.neg_log_likelihood(parameters, y)).later
    lengths = np.full(2, LENGTHSCALE)
    for name, kernel, target in [
        ("Value and gradient, against its value", Matern(VARIANCE, LENGTHSCALE), 7),
        ("  a lengthscale per input", Matern(VARIANCE, lengths), 7),
        ("  a sum of two such kernels", Matern(0.8, lengths) + Matern(0.2, lengths / 4, 0.5), 2.5),
        ("  a user's kernel", UsersMatern(VARIANCE, LENGTHSCALE), 2.5),
        ("  a user's kernel, a lengthscale per input", UsersMatern(VARIANCE, lengths), 2.5),
    ]:
        row(name, value_and_gradient(kernel, plan.result, X, y), value, target)

    arrays = {"X": X, "y": y, "X_new": sites[points:], "truth": f[points:]}
    harness.fill_cache("gaussian", **arrays)
    libraries = "cold", "jaxgp", "pointwise", "tuned"
    cold, ours, pointwise, theirs = harness.whole_jobs("gaussian", libraries, **arrays)
    row("Whole fit in a fresh process, against it tuned", ours["fit"], theirs["fit"], 12)
    row("  with 30 neighbours and no blocks", pointwise["fit"], theirs["fit"], 12)
    row("  the first after installing (cold caches)", cold["fit"], theirs["fit"])
    row(f"Predicting {points:,} points with variances", ours["predict"], theirs["predict"], 5)
    harness.compare("Held-out RMSE of the latent field", "rmse", [ours, theirs])
    harness.compare("Coverage of its 95% intervals", "coverage", [ours, theirs])
    harness.compare("Peak memory of the fit, GiB", "memory", [ours, theirs])
