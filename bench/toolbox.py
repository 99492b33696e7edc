"""A learned smoothness, the exact solver and the Kalman solver, each beside its peers."""

from collections.abc import Callable
from typing import Any

import gpjax
import jax
import jax.numpy as jnp
import numpy as np
import tinygp
from numpy.typing import NDArray
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk
from tinygp.kernels import quasisep

import jaxgp as jg
from bench import harness
from bench.core import value_and_gradient
from bench.harness import LENGTHSCALE, NEIGHBORS, NOISE, VARIANCE, Timing, row, timed
from jaxgp.kernels import GeneralMatern, Matern

PARAMETERS = np.array([VARIANCE, LENGTHSCALE, NOISE])


def jitted(function: Callable[..., Any], X: NDArray, y: NDArray, repeats: int) -> Timing:
    """Time the value and gradient of `function(parameters, X, y)`."""
    both = jax.jit(jax.value_and_grad(function))
    return timed(lambda: jax.block_until_ready(both(PARAMETERS, X, y)), repeats)


def with_tinygp(p: Any, X: Any, y: Any) -> Any:
    """The dense log-likelihood."""
    kernel = p[0] * tinygp.kernels.Matern32(p[1], distance=tinygp.kernels.L2Distance())
    return tinygp.GaussianProcess(kernel, X, diag=p[2]).log_probability(y)


def with_gpjax(p: Any, X: Any, y: Any) -> Any:
    """The dense log-likelihood."""
    prior = gpjax.gps.Prior(
        kernel=gpjax.kernels.Matern32(variance=p[0], lengthscale=p[1]),
        mean_function=gpjax.mean_functions.Zero(),
    )
    model = prior * gpjax.likelihoods.Gaussian(obs_stddev=jnp.sqrt(p[2]))
    return gpjax.objectives.conjugate_mll(model, gpjax.Dataset(X=X, y=y[:, None]))


def exact(points: int, repeats: int) -> None:
    """One row, against the fastest of three."""
    X, _, y = harness.simulate(points)
    kernel = VARIANCE * sk.Matern(LENGTHSCALE) + sk.WhiteKernel(NOISE)
    regressor = GaussianProcessRegressor(kernel, optimizer=None).fit(X, y)
    peers = {
        "scikit-learn": timed(
            lambda: regressor.log_marginal_likelihood(kernel.theta, True), repeats
        ),
        "tinygp": jitted(with_tinygp, X, y, repeats),
        "GPJax": jitted(with_gpjax, X, y, repeats),
    }
    ours = value_and_gradient(Matern(VARIANCE, LENGTHSCALE), jg.Exact().plan(X), X, y, repeats)
    for peer in peers.values():
        np.testing.assert_allclose(peer.result[0], ours.result[0], rtol=1e-4)
    name = min(peers, key=lambda name: peers[name].later)
    row(f"Exact, {points:,} points ({name})", ours, peers[name].later, 2)


def kalman(points: int) -> None:
    """One row per smoothness."""
    rng = np.random.default_rng(0)
    t, y = np.sort(rng.uniform(0, 100, points)), rng.standard_normal(points)
    for nu, kind in {0.5: quasisep.Exp, 1.5: quasisep.Matern32, 2.5: quasisep.Matern52}.items():

        def peer(p: Any, t: Any, y: Any, kind: Any = kind) -> Any:
            gp = tinygp.GaussianProcess(
                kind(p[1], jnp.sqrt(p[0])), t, diag=p[2], assume_sorted=True
            )
            return gp.log_probability(y)

        theirs = jitted(peer, t, y, 3)
        ours = value_and_gradient(Matern(VARIANCE, LENGTHSCALE, nu), jg.Kalman().plan(t), t, y, 3)
        np.testing.assert_allclose(theirs.result[0], ours.result[0], rtol=1e-8)
        row(f"Kalman, {points:,} points, nu={nu} (tinygp)", ours, theirs.later, 1)


def main(points: int = 100_000) -> None:
    """Print the table. Every jaxgp time is of the value and the gradient."""
    jax.config.update("jax_enable_x64", True)
    harness.header("peer")
    X, _, y = harness.simulate(points, nu=0.8)
    peer = harness.gpboost_model(X, cov_fct_shape=0.8)
    value = timed(lambda: peer.neg_log_likelihood(PARAMETERS[[2, 0, 1]], y), 2).later
    kernel, plan = GeneralMatern(VARIANCE, LENGTHSCALE, 0.8), jg.Vecchia(NEIGHBORS).plan(X)
    row("Learned nu (GPBoost, value alone)", value_and_gradient(kernel, plan, X, y), value, 15)
    exact(500, repeats=51)
    exact(5000, repeats=2)
    kalman(10 * points)
