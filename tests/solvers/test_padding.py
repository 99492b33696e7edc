"""Absent rows change nothing, so that nearby sizes can share their compiled code."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxgp as jg
from jaxgp import kernels, likelihoods
from jaxgp.geometry.graphs import depth_first
from jaxgp.solvers.padding import Padded
from tests.support import assert_close, field, flat, gp

SOLVERS = {
    "Kalman": jg.Kalman(),
    "parallel": jg.Kalman(parallel=True),
    "latent": jg.Vecchia(8, conditioning="latent"),
    "sgv": jg.Vecchia(8, conditioning="sgv"),
    "MRA": jg.MRA(),
}
CASES = [(name, None) for name in SOLVERS] + [
    ("Kalman", "ep"),
    ("latent", "ep"),
    ("latent", "laplace"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "inference"), CASES)
def test_a_padded_fit_equals_the_pure_functions(name, inference):
    solver, is_series = SOLVERS[name], name in ("Kalman", "parallel")
    X, y = field(600, d=1 if is_series else 2)
    X[7], model = X[3], gp(kernels.Matern(1.0, 0.2, 2.5))
    if inference:
        y, model = 1.0 * (y > 0), model.replace(likelihood=likelihoods.Bernoulli())
    fit = jg.fit(X, y, model=model, solver=solver, inference=inference)
    assert Padded.of(fit.plan).plan.sites.shape[0] == 1024
    arguments, new = (fit.model, fit.plan, X, y), X[:9] + 0.01
    value, slopes = jax.value_and_grad(jg.log_likelihood)(*arguments, inference=inference)
    assert_close(fit.log_likelihood, value, 1e-8)
    assert np.abs(flat(slopes) * flat(fit.model)).max() < 0.2
    posterior = jg.condition(*arguments, inference=inference)
    ours, expected = fit.predict(new), posterior.predict(new)
    assert_close([ours.mean, ours.variance], [expected.mean, expected.variance], 1e-5)
    assert_close(*(own.combination(new, np.ones(9)).std for own in (fit, posterior)), 1e-5)
    draws = np.asarray(fit.sample(jax.random.key(0), new, 1000))
    assert np.abs((draws.mean(axis=0) - expected.mean) / expected.std).max() < 0.15
    assert_close(draws.std(axis=0) / expected.std, np.ones(9), 0.1)


@pytest.mark.parametrize("name", ["Kalman", "latent"])
def test_nearby_sizes_have_plans_of_one_shape(name):
    sites = np.random.default_rng(0).random((1000, 1 if name == "Kalman" else 2))
    first, second = (Padded.of(SOLVERS[name].plan(sites[:rows])).plan for rows in (600, 1000))
    assert jax.tree.map(np.shape, first) == jax.tree.map(np.shape, second)


@given(st.integers(0, 2**32), st.integers(0, 6))
def test_the_depth_first_order_has_every_node_once_and_after_its_parents(seed, width):
    rng = np.random.default_rng(seed)
    nodes = rng.permutation(30).astype(np.int32)
    earlier = (rng.random((30, width)) * (1 + np.arange(30))[:, None]).astype(int) - 1
    parents = np.where(earlier < 0, -1, nodes[earlier])[np.argsort(nodes)].astype(np.int32)
    order = depth_first(parents)
    assert sorted(order) == list(range(30))
    places = np.append(np.argsort(order), -1)
    assert np.all(places[parents] < places[:30, None])
