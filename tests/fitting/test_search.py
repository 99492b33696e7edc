"""The search finds the optimum that a start at the truth would, and says so only then."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

import jaxgp as jg
from jaxgp import kernels, likelihoods, means
from tests.support import dense_log_density, field, gp, matern32

X, Y = field(120)


def dense_optimum(sites, y, start):
    """The Matérn 3/2 optimum below (variance, lengthscale, noise), by SciPy alone."""

    def loss(logs):
        variance, length, noise = np.exp(logs)
        inverse = np.linalg.inv(matern32(sites, sites, variance, length) + noise * np.eye(len(y)))
        residual = y - inverse.sum(axis=0) @ y / inverse.sum()
        return (residual @ inverse @ residual - np.linalg.slogdet(inverse / (2 * np.pi))[1]) / 2

    return -minimize(loss, np.log(start), method="Nelder-Mead", options={"fatol": 1e-3}).fun


@pytest.mark.slow
@pytest.mark.parametrize(("period", "growth"), [(12, 1.3), (7, 4.0)])
def test_seasons_are_not_taken_for_noise(period, growth):
    t = np.arange(340.0) / period
    y = growth * t + 3 * np.sin(2 * np.pi * t) + 0.3 * np.random.default_rng(0).standard_normal(340)
    fit = jg.fit(t, y, model=jg.GP(kernels.Matern(lengthscale=50.0), means.Constant()))
    assert fit.log_likelihood > dense_optimum(t[:, None], y, [200.0, 1.0, 0.1]) - 0.1


@pytest.mark.slow
def test_noise_is_not_taken_for_signal():
    rng = np.random.default_rng(1)
    sites = rng.random((4000, 2))
    y = np.sin(6 * sites[:, 0]) * np.cos(5 * sites[:, 1]) + 3 * rng.standard_normal(4000)
    model = jg.GP(kernels.Matern(1.0, [1.0, 1.0]), means.Constant())
    fit = jg.fit(sites, y, model=model, solver=jg.Vecchia(30))
    truth = gp(kernels.Matern(0.3, [0.25, 0.25]), 9.0, means.Constant())
    assert fit.log_likelihood > jg.log_likelihood(truth, fit.plan, sites, y) - 1
    assert fit.model.likelihood.variance == pytest.approx(9.0, rel=0.1)


@pytest.mark.parametrize("optimizer", [None, optax.adam(0.1)], ids=["lbfgs", "adam"])
def test_a_flat_start_is_never_called_converged(optimizer):
    best = jg.fit(1e4 * X, Y, model=gp())
    flat = gp(kernels.Matern(Y.var() / 2, 1.0), Y.var() / 2)
    resumed = dataclasses.replace(best, model=flat).resume(optimizer=optimizer)
    assert resumed.log_likelihood == pytest.approx(best.log_likelihood, abs=0.01)


@pytest.mark.parametrize("name", ["noise", "lengthscale"])
def test_a_parameter_comes_back_from_its_plateau(name):
    best = jg.fit(X, Y, model=gp(kernels.Matern(1.0, [0.3, 0.3])))
    lost = gp(kernels.Matern(1.0, [0.3, 0.3 if name == "noise" else 1e4]), 1e-11)
    assert dataclasses.replace(best, model=lost).resume().log_likelihood == pytest.approx(
        best.log_likelihood, abs=0.01
    )


@pytest.mark.slow
def test_irrelevant_inputs_are_stopped_early_and_named():
    sites = np.random.default_rng(0).random((120, 6))
    fit = jg.fit(sites, np.sin(4 * sites[:, 1]) * sites[:, 4])
    assert fit.converged
    assert len(fit.trace) < 100
    assert fit.irrelevant == tuple(f"kernel.lengthscale[{k}]" for k in (0, 2, 3, 5))
    assert fit.model.kernel.lengthscale.max() < 1e6
    assert fit.summary().count("irrelevant") == 4


@pytest.mark.parametrize("repeats", [1, 3])
@pytest.mark.parametrize("kind", [kernels.Matern, kernels.SquaredExponential])
def test_noise_free_fits_converge(kind, repeats):
    def simulator(sites):
        return sites[:, 0] + sites[:, 1] * np.sin(sites[:, 0])

    sites = np.repeat(X[: 120 // repeats], repeats, axis=0)
    fit = jg.fit(sites, simulator(sites), model=jg.GP(kind(1.0, [1.0, 1.0]), means.Constant()))
    assert fit.converged
    new = 0.2 + 0.6 * X[:20]
    np.testing.assert_allclose(fit.predict(new).mean, simulator(new), atol=2e-3)


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5])
def test_the_default_smoothness_is_the_likeliest(nu):
    rng = np.random.default_rng(0)
    t = rng.random((120, 1))
    x = np.sqrt(2 * nu) * cdist(t, t) / 0.2
    covariance = {0.5: 1, 1.5: 1 + x, 2.5: 1 + x + x**2 / 3}[nu] * np.exp(-x) + 1e-6 * np.eye(120)
    y = np.linalg.cholesky(covariance) @ rng.standard_normal(120)
    fit = jg.fit(t, y)
    assert type(fit.model.kernel) is kernels.Matern
    assert fit.model.kernel.nu == nu
    assert fit.log_likelihood > dense_log_density(covariance, y)
    value = jg.log_likelihood(fit.model, fit.plan, t, y)
    assert fit.log_likelihood == pytest.approx(float(value), abs=1e-6)
    assert jg.fit(t, y, bounds={"kernel.variance": (0, 1e9)}).model.kernel.nu == 1.5


@pytest.mark.slow
def test_an_exponential_field_keeps_one_term():
    rng = np.random.default_rng(0)
    sites = np.indices((45, 45)).reshape(2, -1).T / 45
    y = np.linalg.cholesky(np.exp(-cdist(sites, sites) / 0.3)) @ rng.standard_normal(45**2)
    kernel = jg.fit(sites, y).model.kernel
    assert (type(kernel), kernel.nu) == (kernels.Matern, 0.5)


@pytest.mark.parametrize(
    "prior",
    [
        dist.Uniform(0.01, 0.02),
        dist.TruncatedNormal(0.0, 100.0, high=0.02),
        lambda length: jax.scipy.stats.uniform.logpdf(length, 0.01, 0.01),
        lambda length: jnp.where(length < 0.02, 0.0, -jnp.inf),
    ],
    ids=["uniform", "truncated", "scipy", "where"],
)
def test_a_priors_support_bounds_its_parameter(prior):
    fit = jg.fit(X, Y, model=gp(), priors={"kernel.lengthscale": prior})
    pinned = jg.fit(X, Y, model=gp(kernels.Matern(1.0, 0.02)), fixed="kernel.lengthscale")
    assert fit.converged
    assert fit.model.kernel.lengthscale <= 0.02
    assert fit.log_likelihood == pytest.approx(pinned.log_likelihood, abs=0.01)


def test_a_prior_with_no_support_within_the_bounds_is_refused():
    with pytest.raises(ValueError, match=r"prior on kernel\.variance has no density"):
        jg.fit(
            X, Y, priors={"kernel.variance": dist.Uniform(3, 4)}, bounds={"kernel.variance": (1, 2)}
        )


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.MultiSteps(optax.adam(0.1), 4),
        optax.adam(optax.piecewise_constant_schedule(1e-10, {30: 1e9})),
    ],
    ids=["accumulating", "warming up"],
)
def test_an_optimiser_that_stands_still_for_a_while_has_not_stalled(optimizer):
    fit = jg.fit(X, Y, model=gp(), optimizer=optimizer, max_steps=4000)
    assert fit.converged
    assert fit.log_likelihood == pytest.approx(jg.fit(X, Y, model=gp()).log_likelihood, abs=0.01)


@pytest.mark.slow
def test_counts_on_a_coarse_grid_find_their_lengthscale():
    rng = np.random.default_rng(0)
    sites = 10.0 * np.indices((22, 22)).reshape(2, -1).T
    root = np.linalg.cholesky(matern32(sites, sites, 1.5, 25.0) + 1e-9 * np.eye(484))
    y = rng.poisson(np.exp(root @ rng.standard_normal(484) - 1))
    fit = jg.fit(sites, y, model=jg.GP(kernels.Matern(), means.Constant(), likelihoods.Poisson()))
    assert 15 < fit.model.kernel.lengthscale < 40


def test_an_unwritable_checkpoint_is_refused_and_a_later_failure_loses_nothing(
    tmp_path, monkeypatch
):
    with pytest.raises(ValueError, match="cannot be saved"):
        jg.fit(X, Y, model=gp(), checkpoint=tmp_path)

    def full_disk(*_, **__):
        raise OSError("No space left on device")

    monkeypatch.setattr(np, "savez", full_disk)
    with pytest.warns(RuntimeWarning, match="No space"):
        assert jg.fit(X, Y, model=gp(), checkpoint=tmp_path / "best.npz").converged
    # Here warnings are errors.
    assert jg.fit(X, Y, model=gp(), checkpoint=tmp_path / "best.npz").converged


@pytest.mark.slow
def test_slight_noise_that_a_rough_kernel_took_for_signal_is_found_by_a_smoother_one():
    rng, side = np.random.default_rng(0), np.linspace(0, 1, 30)
    X = np.stack(np.meshgrid(side, side), axis=-1).reshape(-1, 2)
    truth = jg.GP(jg.kernels.Matern(1.0, 0.25, 2.5), likelihood=jg.likelihoods.Gaussian(1e-4))
    y = truth.at(X).sample(jax.random.key(0))[0] + 0.01 * rng.standard_normal(len(X))
    fit = jg.fit(X, y)
    assert fit.log_likelihood > jg.log_likelihood(truth, jg.Exact().plan(X), X, y) - 2
    assert fit.model.likelihood.variance == pytest.approx(1e-4, rel=0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "bounds", [None, {"kernel.terms[0].period": (0.995, 1.01)}], ids=["", "tight"]
)
def test_a_period_over_many_cycles_spoils_no_standard_error(bounds):
    t = np.sort(np.random.default_rng(0).uniform(0, 60, 400))
    y = 3 * np.sin(2 * np.pi * t) + np.sin(t / 4) + np.random.default_rng(1).normal(0, 0.1, 400)
    fit = jg.fit(t, y, model=jg.GP(jg.kernels.Periodic() + jg.kernels.Matern()), bounds=bounds)
    theta, rebuild = jg.unconstrain(fit.model)
    hessian = jax.hessian(lambda theta: jg.log_likelihood(rebuild(theta), fit.plan, t, y))(theta)
    expected = np.exp(theta) * np.diag(np.linalg.inv(-hessian)) ** 0.5
    np.testing.assert_allclose(list(fit.standard_errors.values()), expected, rtol=0.05)
