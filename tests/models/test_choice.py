"""Leaving one out as an objective, blind kriging, and averaging over the estimates."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import optimize, stats

import jaxgp as jg
from jaxgp import diagnostics, kernels, likelihoods, means
from jaxgp.interop.numpyro import Marginal
from jaxgp.models import blind
from tests.support import assert_close, dense_log_density, field, gp, matern32

X, Y = field(30)
NEW = np.array([[0.5, 0.5], [1.2, 0.1], [0.02, 0.9]])


@pytest.mark.slow
@pytest.mark.parametrize("solver", [jg.Exact(), jg.Vecchia(29)], ids=str)
def test_the_leave_one_out_objective_finds_the_dense_optimum(solver, tmp_path):
    def parts(logs):
        covariance = matern32(X, X, *np.exp(logs[:2])) + np.exp(logs[2]) * np.eye(30)
        inverse = np.linalg.inv(covariance)
        return covariance, inverse, Y - np.average(Y, weights=inverse.sum(axis=0))

    def loss(logs):
        _, inverse, residual = parts(logs)
        pivots = np.diag(inverse)
        return -stats.norm.logpdf(inverse @ residual / pivots, 0, pivots**-0.5).sum()

    fit = jg.fit(X, Y, model=gp(mean=means.Constant()), solver=solver, objective="leave-one-out")
    fit.save(tmp_path / "fit.npz")
    fit, logs = jg.load(tmp_path / "fit.npz"), np.log(np.delete(jax.tree.leaves(fit.model), 2))
    assert fit.converged
    assert fit.trace[-1] == pytest.approx(-loss(logs))
    assert loss(logs) < optimize.minimize(loss, np.log([1, 0.3, 0.1])).fun + 2e-3
    assert fit.log_likelihood == pytest.approx(dense_log_density(*parts(logs)[::2]))


def test_a_terms_error_is_that_of_leaving_each_row_out_of_the_trend_too():
    fit = jg.fit(X, Y, model=gp(mean=means.Constant()), fixed=["kernel", "likelihood"])
    columns = np.c_[np.ones(30), X]

    design, covariance = columns[:, [0, 2]], matern32(X, X) + 0.1 * np.eye(30)
    inverse = np.linalg.inv(np.block([[covariance, design], [design.T, np.zeros((2, 2))]]))[
        :30, :30
    ]
    whitened = np.linalg.solve(np.linalg.cholesky(covariance), np.c_[columns, Y])
    estimate = np.linalg.lstsq(whitened[:, :3], whitened[:, 3])[0][1]
    variance = np.linalg.inv(whitened[:, :3].T @ whitened[:, :3])[1, 1]
    squares, scores = blind._assessed(fit, columns, [0, 2])
    assert_close(squares, (inverse @ Y / np.diag(inverse)) ** 2)
    assert_close(scores, [0, estimate**2 / variance, 0])


@pytest.mark.slow
def test_blind_kriging_finds_a_trend_that_extrapolates(tmp_path):
    rng = np.random.default_rng(0)
    sites = 100 + rng.random((260, 3)) * np.where(np.arange(260) < 60, 1, 1.5)[:, None]
    a, b, c = (sites - sites[:60].mean(axis=0)[None]).T
    f = 8 * a + 20 * b * c + 0.3 * np.sin(9 * b)
    y = f[:60] + rng.normal(0, 0.05, 60)
    jg.fit_blind(sites[:60], y, checkpoint=tmp_path / "fit.npz")
    fit = jg.load(tmp_path / "fit.npz")
    assert set(fit.model.mean.terms) == {(), (0,), (1, 2)}
    ours, plain = (
        np.std(own.predict(sites[60:]).mean - f[60:]) for own in (fit, jg.fit(sites[:60], y))
    )
    assert ours < plain / 2


@pytest.mark.slow
def test_averaging_agrees_with_nuts():
    priors = {
        "kernel.variance": dist.LogNormal(0.0, 1.5),
        "kernel.lengthscale": dist.LogNormal(-1.0, 1.0),
        "likelihood.variance": dist.Exponential(3.0),
    }

    def model_at(variance, length, noise):
        return gp(kernels.Matern(variance, length), noise)

    def model():
        own = model_at(*(numpyro.sample(path, prior) for path, prior in priors.items()))
        numpyro.sample("y", Marginal(own, plan, X), obs=Y)

    plan = jg.Exact().plan(X)
    mcmc = numpyro.infer.MCMC(
        numpyro.infer.NUTS(model), num_warmup=300, num_samples=3000, progress_bar=False
    )
    mcmc.run(jax.random.key(0))
    each = jax.vmap(lambda *own: jg.condition(model_at(*own), plan, X, Y).predict(NEW))(
        *(mcmc.get_samples()[path] for path in priors)
    )
    mean, std = each.mean.mean(axis=0), np.sqrt(each.mean.var(axis=0) + each.variance.mean(axis=0))
    averaged = jg.averaged(jg.fit(X, Y, model=gp()), priors=priors)
    ours = averaged.predict(NEW)
    assert np.abs((ours.mean - mean) / std).max() < 0.05
    np.testing.assert_allclose(ours.std, std, rtol=0.05)
    high = ours.observed.quantile(0.975)[None]
    levels = stats.norm.cdf(high, each.mean, np.sqrt(each.variance + each.noise[:, None]))
    np.testing.assert_allclose(levels.mean(axis=0), 0.975, atol=0.005)
    np.testing.assert_allclose(averaged.sample(0, NEW, 4000).std(axis=0), ours.std, rtol=0.05)


@pytest.mark.slow
def test_averaged_counts_are_scored_in_their_own_units():
    y = np.random.default_rng(0).poisson(np.exp(1 + Y))
    fit = jg.fit(X, y, model=jg.GP(kernels.Matern(), means.Constant(), likelihoods.Poisson()))
    prediction = jg.averaged(fit, 8).predict(X[:4])
    assert_close(
        np.exp([prediction.observed.log_density(np.full(4, k)) for k in range(4)]).sum(0),
        prediction.observed.cdf(3),
        1e-4,
    )
    assert not np.any(prediction.observed.quantile(0.9) % 1)
    with pytest.raises(ValueError, match="latent scale"):
        diagnostics.scores(prediction, y[:4])
