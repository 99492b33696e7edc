"""Offsets and weights, against dense algebra and against rows that are really repeated."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import jaxgp as jg
from jaxgp import diagnostics, kernels, likelihoods, means
from tests.support import assert_close, dense_log_density, dense_posterior, field, gp, matern32

X, Y = field(40)
RNG = np.random.default_rng(0)
WEIGHTS, OFFSET, COPIES = RNG.uniform(0.2, 5, 40), RNG.normal(0, 3, 40), RNG.integers(1, 4, 40)
COUNTS = RNG.poisson(np.exp(Y)) * 1.0
HELD = {"model": gp(), "fixed": ["kernel", "likelihood"]}


def test_gaussian_weights_divide_the_noise_and_the_offset_shifts_y(tmp_path):
    fit = jg.fit(X, Y + OFFSET, weights=WEIGHTS, offset=OFFSET, **HELD)
    covariance, new = matern32(X, X) + np.diag(0.1 / WEIGHTS), X[:3] + 0.01
    mean, spread = dense_posterior(covariance, matern32(new, X), matern32(new, new), Y)
    fit.save(tmp_path / "fit.npz")
    for own in fit, jg.load(tmp_path / "fit.npz"):
        assert own.log_likelihood == pytest.approx(dense_log_density(covariance, Y))
        assert_close(own.predict(new, offset=[1, 2, 3]).mean, mean + np.array([1, 2, 3]))
        assert_close(own.predict(new, offset=0).observed.variance, np.diag(spread) + 0.1)
    assert_close(fit.predict(new, offset=0, weights=4).observed.variance, np.diag(spread) + 0.025)
    assert_close(fit.at_sites().noise, 0.1 / WEIGHTS)
    with pytest.raises(ValueError, match="has an offset"):
        fit.predict(new)


def test_rows_with_no_weight_or_no_y_are_left_out_whatever_else_they_hold():
    weights, y, extra = np.r_[0, np.nan, WEIGHTS[2:]], np.r_[1e9, np.nan, Y[2:]], OFFSET.copy()
    extra[:2] = np.nan
    fit = jg.fit(X, y, weights=weights, offset=extra, covariates=extra**2, **HELD)
    rest = {"weights": WEIGHTS[2:], "offset": extra[2:], "covariates": extra[2:] ** 2}
    assert fit.log_likelihood == pytest.approx(jg.fit(X[2:], Y[2:], **rest, **HELD).log_likelihood)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": np.r_[WEIGHTS[:-1], -1]}, "weights is -1.0 in row 39"),
        ({"weights": np.r_[np.nan, WEIGHTS[1:]]}, "weights is nan in row 0"),
        ({"weights": 0 * WEIGHTS}, "nothing to fit"),
        ({"offset": OFFSET[1:]}, r"offset has shape \(39,\)"),
        ({"offset": pd.Series(OFFSET)[::-1]}, "y and offset have different indexes"),
        ({"weights": pd.Series(WEIGHTS)[::-1]}, "y and weights have different indexes"),
    ],
)
def test_bad_values_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        jg.fit(X, pd.Series(Y), **options)


@pytest.mark.parametrize(
    ("likelihood", "expected"),
    [
        (likelihoods.Gamma(3.0), lambda w: stats.gamma(3 * w, scale=1 / (3 * w))),
        (likelihoods.StudentT(0.5, 4.0), lambda w: stats.t(4, 0, 0.5 / w**0.5)),
        (likelihoods.Beta(6.0), lambda w: stats.beta(3 * w, 3 * w)),
        (likelihoods.LogNormal(0.2), lambda w: stats.lognorm((0.2 / w) ** 0.5)),
        (
            likelihoods.Censored(likelihoods.Weibull(2.0), left=np.zeros(40)),
            lambda w: stats.weibull_min(k := 2 * w**0.5, scale=1 / special.gamma(1 + 1 / k)),
        ),
    ],
    ids=["gamma", "t", "beta", "log-normal", "censored"],
)
def test_a_weight_divides_a_dispersion(likelihood, expected):
    y, weighted = special.expit(Y), likelihood.replace(row_weights=WEIGHTS)
    assert_close(weighted.each_row("log_density", y, 0 * y), expected(WEIGHTS).logpdf(y))
    assert_close(weighted.weighted().distribution(0 * y).cdf(y), expected(WEIGHTS).cdf(y))


@pytest.mark.slow_except("laplace")
@pytest.mark.parametrize(
    ("likelihood", "inference", "tolerance"),
    [
        (likelihoods.Poisson(), "laplace", 1e-8),
        (likelihoods.NegativeBinomial(), "ep", 2e-3),  # copies would have a site each
        (likelihoods.ZeroInflated(likelihoods.Poisson()), "variational", 1e-5),
        (likelihoods.Categorical([0, 1, 2]), "variational", 1e-5),
    ],
    ids=["laplace", "ep", "inflated", "classes"],
)
def test_a_weighted_count_or_label_equals_its_copies(likelihood, inference, tolerance):
    def value(X, y, likelihood):
        model = gp().replace(likelihood=likelihood)
        return jg.log_likelihood(model, jg.Exact().plan(X), X, y, inference=inference)

    y, rows = COUNTS.clip(max=2), np.repeat(np.arange(40), COPIES)
    weighted = value(X, y, likelihood.replace(row_weights=1.0 * COPIES))
    assert_close(weighted, value(X[rows], y[rows], likelihood), tolerance)


@pytest.mark.slow
def test_a_log_offset_is_an_exposure_in_fits_and_in_validation():
    model = jg.GP(kernels.Matern(), means.Constant(), likelihoods.Poisson())
    y = np.random.default_rng(1).poisson(WEIGHTS * np.exp(1 + Y))
    shifted = jg.fit(X, y, model=model, offset=np.log(WEIGHTS))
    exposed = jg.fit(X, y, model=model.replace(likelihood=likelihoods.Poisson(WEIGHTS)))
    assert shifted.log_likelihood == pytest.approx(exposed.log_likelihood, abs=2e-3)
    first, second = (diagnostics.cross_validate(fit, 2, blocks=4) for fit in (shifted, exposed))
    assert_close(first.scores(), second.scores(), 0.01)
    assert_close(first.regression.scores(), second.regression.scores(), 0.01)


@pytest.mark.slow
def test_a_default_fit_finds_the_noise_whatever_the_scale_of_the_weights():
    sites, f = field(1500, noise=1e-8)
    weights = 10 ** np.random.default_rng(0).uniform(-1, 1, 1500)
    y = f + np.random.default_rng(1).normal(0, 0.3 / weights**0.5)
    for scale in 1e-6, 1e6:
        fit = jg.fit(sites, y + 50 * sites[:, 0], weights=scale * weights, offset=50 * sites[:, 0])
        assert fit.converged
        assert fit.model.likelihood.variance == pytest.approx(0.09 * scale, rel=0.12)
    assert np.std(diagnostics.residuals(fit)) == pytest.approx(1, abs=0.05)


@pytest.mark.slow
def test_weights_serve_varying_noise_and_mixed_outputs():
    model = gp().replace(likelihood=likelihoods.Heteroscedastic(kernels.Matern(1e-8)))
    fit = jg.fit(X, Y, weights=WEIGHTS, **HELD | {"model": model})
    expected = dense_log_density(matern32(X, X) + np.diag(0.1 / WEIGHTS), Y)
    assert fit.log_likelihood == pytest.approx(expected, abs=0.01)
    assert_close(fit.at_sites().noise, 0.1 / WEIGHTS, 1e-4)
    assert_close(fit.predict(X[:2]).noise, 0.1, 1e-4)
    mixed = likelihoods.ByOutput([likelihoods.Gaussian(0.1), likelihoods.Poisson()], np.arange(2))
    logs = mixed.replace(row_weights=np.array([4.0, 3.0])).each_row(
        "log_density", np.ones(2), np.zeros(2)
    )
    assert_close(logs, [stats.norm(0, 0.025**0.5).logpdf(1), -3])
