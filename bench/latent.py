"""Latent conditioning beside GPBoost's, which factorises exactly and takes minutes."""

import jax
import numpy as np

from bench import harness
from bench.core import value_and_gradient
from bench.family import KERNEL, SOLVERS
from bench.harness import LENGTHSCALE, NOISE, VARIANCE, row, timed


def main(points: int = 100_000) -> None:
    """Print the ratio, and the error of the incomplete factor."""
    jax.config.update("jax_enable_x64", True)
    X, _, y = harness.simulate(points)
    plan = SOLVERS["latent"].plan(X)
    ours = value_and_gradient(KERNEL, plan, X, y)
    # In the same order, both libraries have the same model.
    peer = harness.gpboost_model(
        X[plan.order],
        gp_approx="vecchia_latent",
        vecchia_ordering="none",
        matrix_inversion_method="cholesky",
    )
    parameters, ordered = np.array([VARIANCE, LENGTHSCALE]), y[plan.order]
    theirs = timed(
        lambda: peer.neg_log_likelihood(parameters, ordered, aux_pars=np.array([NOISE])), 1
    )
    usual = harness.gpboost_model(X, gp_approx="vecchia_latent")
    default = timed(lambda: usual.neg_log_likelihood(parameters, y, aux_pars=np.array([NOISE])), 0)
    harness.header("GPBoost")
    row("Value and gradient, against its default value", ours, default.first, 20)
    row("  its Cholesky in maxmin order, first call", ours, theirs.first, 20)
    row("  and second call", ours, theirs.later, 20)
    print(f"Log-likelihood: {float(ours.result[0]):.3f}; GPBoost's, {-theirs.result:.3f}")
