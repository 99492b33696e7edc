"""The sparse variational GP, against dense algebra and the exact solver."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxgp as jg
from jaxgp import diagnostics, kernels, likelihoods, means
from jaxgp.fitting.monitor import Monitor
from jaxgp.solvers import inducing
from tests.support import (
    assert_close,
    central_difference,
    dense_log_density,
    field,
    flat,
    gp,
    matern32,
    random_direction,
)

X, Y = field(40)
NEW, Z = np.random.default_rng(1).random((2, 7, 2))
COUNTS = np.random.default_rng(0).poisson(np.exp(2 + Y)) * 1.0


def test_the_bound_and_the_posterior_equal_dense_algebra(monkeypatch):
    monkeypatch.setattr(inducing, "_ENTRIES_PER_CHUNK", 100)  # three chunks, the last one short
    noise, plan = np.linspace(0.05, 0.3, 40), jg.Inducing(points=Z).plan(X)

    def Q(A, B):
        return matern32(A, Z) @ np.linalg.solve(matern32(Z, Z), matern32(Z, B))

    covariance = Q(X, X) + np.diag(noise)
    bound = dense_log_density(covariance, Y) - np.sum((1 - np.diag(Q(X, X))) / noise) / 2
    assert_close(jg.log_likelihood(gp(noise=noise), plan, X, Y), bound)
    weights = np.linalg.solve(covariance, Q(X, NEW)).T
    joint = jg.condition(gp(noise=noise), plan, X, Y).joint(NEW)
    assert_close(joint.mean, weights @ Y, 1e-8)
    assert_close(joint.covariance, matern32(NEW, NEW) - weights @ Q(X, NEW), 1e-8)


@given(st.floats(0.05, 3), st.floats(1e-3, 1))
def test_it_is_never_above_the_exact_value_and_equals_it_in_the_limit(length, noise):
    exact = dense_log_density(matern32(X, X, 1.0, length) + noise * np.eye(40), Y)
    model = gp(kernels.Matern(1.0, length), noise)
    few, every = (jg.log_likelihood(model, jg.Inducing(m).plan(X), X, Y) for m in (10, 40))
    assert few < exact
    assert_close(every, exact, 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("likelihood", "y"),
    [
        (likelihoods.Poisson(np.linspace(1, 2, 40)), COUNTS),
        (likelihoods.Categorical([0, 1, 2]), np.digitize(Y, [-0.5, 0.5])),
        (likelihoods.Heteroscedastic(kernels.Matern(0.3)), Y),
    ],
    ids=["counts", "classes", "noise"],
)
def test_other_likelihoods_reach_dense_variational_inference_and_have_gradients(likelihood, y):
    model = gp().replace(likelihood=likelihood)
    plans = jg.Inducing(40).plan(X), jg.Exact().plan(X)
    assert_close(
        *(jg.log_likelihood(model, plan, X, y, inference="variational") for plan in plans), 1e-6
    )
    ours, dense = (
        jg.condition(model, own, X, y, inference="variational").predict(NEW) for own in plans
    )
    assert_close([ours.mean, ours.variance], [dense.mean, dense.variance], 1e-4)

    @jax.jit
    def value(kernel):
        arguments = model.replace(kernel=kernel), jg.Inducing(points=Z).plan(X), X, y
        return (
            jg.log_likelihood(*arguments)
            + 10 * jg.condition(*arguments).predict(NEW).mean.ravel()[0]
        )

    direction = random_direction(model.kernel)
    slope = flat(jax.grad(value)(model.kernel)) @ flat(direction)
    assert_close(slope, central_difference(value, model.kernel, direction, 1e-4), 1e-3)


@pytest.mark.slow
def test_a_fit_in_the_limit_is_the_exact_one_and_survives_saving(tmp_path):
    options = {"model": gp(mean=means.Constant()), "covariates": X[:, 0] ** 2}
    exact, sparse = (jg.fit(X, Y, solver=own, **options) for own in (jg.Exact(), jg.Inducing(40)))
    sparse.save(tmp_path / "fit.npz")
    ours, expected = (
        own.predict(NEW, covariates=NEW[:, 0]) for own in (jg.load(tmp_path / "fit.npz"), exact)
    )
    assert_close(flat(ours), flat(expected), 1e-3)
    assert_close(*(diagnostics.leave_one_out(own).scores() for own in (sparse, exact)), 1e-3)
    with pytest.raises(ValueError, match="With this solver, inference"):
        jg.fit(
            X,
            COUNTS,
            model=gp().replace(likelihood=likelihoods.Poisson()),
            solver=jg.Inducing(),
            inference="ep",
        )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gaussian", "counts"])
def test_minibatches_reach_the_whole_batchs_optimum_and_learned_points_pass_it(kind, tmp_path):
    rng = np.random.default_rng(0)
    sites, extra, exposure = (
        1e4 * rng.random((3000, 2)),
        rng.normal(size=3000),
        rng.uniform(1, 3, 3000),
    )
    f = 3 + np.sin(sites[:, 0] / 1500) * np.cos(sites[:, 1] / 2000) + 0.5 * extra
    y = (
        f + rng.normal(0, 0.3, 3000)
        if kind == "gaussian"
        else rng.poisson(exposure * np.exp(f - 3))
    )
    likelihood = likelihoods.Gaussian() if kind == "gaussian" else likelihoods.Poisson(exposure)
    options = {
        "model": jg.GP(kernels.Matern(nu=2.5), means.Constant(), likelihood),
        "covariates": extra,
    }
    whole = jg.fit(sites, y, solver=jg.Inducing(20), **options)
    streamed = jg.fit(sites, y, solver=jg.Inducing(20), batch_size=300, **options)
    learned = jg.fit(sites, y, solver=jg.Inducing(20, learned=True), batch_size=300, **options)
    assert (whole.converged, streamed.status) == (True, jg.Status.TRAINED)
    assert whole.log_likelihood - 15 < streamed.log_likelihood < whole.log_likelihood + 0.01
    assert learned.log_likelihood > whole.log_likelihood + 5
    assert learned.coefficients[0] == pytest.approx(0.5, abs=0.03)
    learned.save(tmp_path / "fit.npz")
    ours, expected = (
        own.predict(sites, covariates=extra).mean
        for own in (jg.load(tmp_path / "fit.npz"), learned)
    )
    assert_close(ours, expected)
    assert np.std(ours - f) < 0.1


@pytest.mark.slow
def test_interrupted_training_keeps_its_latest_point(monkeypatch):
    steps = iter(range(5))

    def step(_):
        if next(steps) == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(Monitor, "step", step)
    with pytest.raises(jg.Interrupted) as caught:
        jg.fit(X, Y, model=gp(), solver=jg.Inducing(7, learned=True))
    fit = caught.value.fit
    assert (fit.status, len(fit.trace)) == (jg.Status.INTERRUPTED, 6)
    assert_close(fit.log_likelihood, jg.log_likelihood(fit.model, fit.plan, X, Y))
