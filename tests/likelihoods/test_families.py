"""Each likelihood's density against SciPy's, and its predictions against simulation."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import jaxgp as jg
from jaxgp import kernels, likelihoods, means
from jaxgp.interop.numpyro import Marginal
from jaxgp.likelihoods import Censored, Hurdle, ZeroInflated
from jaxgp.likelihoods.distributions import Distribution
from tests.support import assert_close, central_difference, flat, random_direction

N = 240
RNG = np.random.default_rng(0)
X, EXPOSURE, OUTPUT = RNG.random((N, 1)), RNG.uniform(0.5, 3, N), np.arange(N) % 3
F = np.sin(6 * X[:, 0])


def tweedie(y, mean, dispersion, p, terms=3000):
    """The log density, by summing over every number of events."""
    y, mean, count = np.asarray(y)[..., None], np.asarray(mean)[..., None], np.arange(1, terms)
    events = mean ** (2 - p) / (dispersion * (2 - p))
    amounts = stats.gamma(count * (2 - p) / (p - 1), scale=dispersion * (p - 1) * mean ** (p - 1))
    logs = stats.poisson(events).logpmf(count) + amounts.logpdf(np.where(y > 0, y, 1))
    return np.where(y[..., 0] > 0, special.logsumexp(logs, axis=-1), -events[..., 0])


def hurdle(y, log_density, zero=0.0):
    return np.where(y > 0, np.log(0.7 / (1 - zero)) + log_density, np.log(0.3))


def counts(f):
    return stats.poisson(EXPOSURE * np.exp(f))


def weibull(f):
    return stats.weibull_min(2, scale=np.exp(f) / special.gamma(1.5))


# Each likelihood, and its log density from SciPy.
FAMILIES = {
    "beta": (
        likelihoods.Beta(8.0),
        lambda y, f: stats.beta.logpdf(y, 8 * special.expit(f), 8 * special.expit(-f)),
    ),
    "weibull": (likelihoods.Weibull(2.0), lambda y, f: weibull(f).logpdf(y)),
    "tweedie": (likelihoods.Tweedie(1.2, 1.4), lambda y, f: tweedie(y, np.exp(f), 1.2, 1.4, 100)),
    "inflated": (
        ZeroInflated(likelihoods.Poisson(EXPOSURE), 0.3),
        lambda y, f: np.log(0.3 * (y == 0) + 0.7 * counts(f).pmf(y)),
    ),
    "hurdle counts": (
        Hurdle(likelihoods.Poisson(EXPOSURE), 0.3),
        lambda y, f: hurdle(y, counts(f).logpmf(y), counts(f).pmf(0)),
    ),
    "hurdle amounts": (
        Hurdle(likelihoods.LogNormal(0.25), 0.3),
        lambda y, f: hurdle(y, stats.lognorm.logpdf(y, 0.5, scale=np.exp(f))),
    ),
    "outputs": (
        likelihoods.ByOutput(
            [likelihoods.Gaussian(0.25), likelihoods.Poisson(EXPOSURE), likelihoods.Weibull(2.0)]
        ).at_sites(OUTPUT[:, None]),
        lambda y, f: np.choose(
            OUTPUT, [stats.norm.logpdf(y, f, 0.5), counts(f).logpmf(y), weibull(f).logpdf(y)]
        ),
    ),
}


def draws(likelihood, f, seed=1):  # the sites' seed would make the noise a function of them
    return Distribution.of(likelihood.distribution(f)).rvs(seed)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_density_is_scipys_and_has_finite_slopes(family):
    likelihood, expected = FAMILIES[family]
    y = draws(likelihood, F)
    assert_close(likelihood.each_row("log_density", y, F), expected(y, F))
    assert_close(Distribution.of(likelihood.distribution(F)).log_density(y), expected(y, F))
    slopes = jax.grad(lambda own: own.each_row("log_density", y, F).sum())(likelihood)
    assert np.isfinite(flat(slopes)).all()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_new_observation_is_described_as_simulation_has_it(family):
    likelihood, _ = FAMILIES[family]
    y = draws(likelihood, F + 0.4 * np.random.default_rng(1).standard_normal((400, N)))
    latent = jg.Prediction(F, np.full(N, 0.16), 0.0, likelihood)
    observed = latent.observed
    assert_close(observed.mean.mean(), y.mean(), 0.02)
    assert_close(observed.variance.mean(), y.var(axis=0).mean(), 0.05)
    for level in 0.1, 0.8:
        quantile = observed.quantile(level)
        assert np.mean(y < quantile) - 0.01 < level < np.mean(y <= quantile) + 0.01
    low, high = np.hstack([observed.levels(row) for row in y[:8]])
    assert stats.kstest(np.random.default_rng(2).uniform(low, high), "uniform").pvalue > 0.001
    if family not in ("hurdle amounts", "outputs"):  # where a log-normal's is the median
        per_row = EXPOSURE if likelihood.by_row() else 1
        assert_close(per_row * latent.response.mean, observed.mean, 1e-6)


@jax.jit
def tweedie_density(y, f, dispersion, power):
    return likelihoods.Tweedie(dispersion, power).log_density(y, f)


@given(st.floats(-2, 2), st.floats(-1.5, 1), st.floats(1.05, 1.95), st.floats(-2, 2))
def test_the_tweedie_series_holds_for_few_events_and_for_many(f, log_dispersion, p, z):
    dispersion, mean = 10**log_dispersion, np.exp(f)
    y = mean * np.exp(z * min(1, np.sqrt(dispersion * mean ** (p - 2))))
    assert abs(tweedie_density(y, f, dispersion, p) - tweedie(y, mean, dispersion, p)) < 1e-5
    count, events = np.arange(1, 3000), mean ** (2 - p) / (dispersion * (2 - p))
    below = special.gammainc(
        count * (2 - p) / (p - 1), y / (dispersion * (p - 1) * mean ** (p - 1))
    )
    expected = np.exp(-events) + stats.poisson.pmf(count, events) @ below
    assert (
        abs(likelihoods.Tweedie(dispersion, p).distribution(np.array(f)).cdf(y) - expected) < 1e-5
    )


@pytest.mark.slow_except("weibull", "normal")
@pytest.mark.parametrize(
    ("base", "given"),
    [
        pytest.param(likelihoods.Weibull(2.0), weibull(F), id="weibull"),
        pytest.param(likelihoods.Gaussian(0.25), stats.norm(F, 0.5), id="normal"),
        pytest.param(likelihoods.Gamma(3.0), stats.gamma(3, scale=np.exp(F) / 3), id="gamma"),
        pytest.param(likelihoods.Poisson(EXPOSURE), counts(F), id="poisson"),
    ],
)
def test_censored_rows_count_with_their_tails(base, given):
    y, whole = 1.0 * given.rvs(random_state=0), base.support().whole
    own = given.logpmf(y) if whole else given.logpdf(y)
    expected = np.choose(OUTPUT, [own, given.logcdf(y), given.logsf(y - whole)])
    likelihood = Censored(base, left=OUTPUT == 1, right=OUTPUT == 2)
    assert_close(likelihood.each_row("log_density", y, F), expected)
    assert_close(likelihood.distribution(F).log_density(y), expected)


def test_bad_uses_are_refused_by_name():
    def fit(likelihood, y, X=X[:3]):
        jg.fit(X, y, model=jg.GP(kernels.Matern(), likelihood=likelihood))

    mixed = likelihoods.ByOutput([likelihoods.Gaussian(), likelihoods.Poisson()])
    for message, attempt in {
        "strictly between 0 and 1, but y is 1.0 in row 2": lambda: fit(
            likelihoods.Beta(), [0.1, 0.5, 1]
        ),
        "y is -1.0 in row 1": lambda: fit(Hurdle(likelihoods.Gamma()), [0, -1, 2]),
        "y is 0.5 in row 2": lambda: fit(mixed, [0.5, 1, 0.5], [[0, 0], [1, 1], [2, 1]]),
        "an output from 0 to 1": lambda: fit(mixed, [1, 1, 1], [[0, 0], [1, 1], [2, 2]]),
        "counts or of positive amounts": lambda: ZeroInflated(likelihoods.Gaussian()),
        "a Boolean for each row": lambda: Censored(likelihoods.Gaussian(), left=0.0),
        "Row 1 is censored from both": lambda: Censored(likelihoods.Gamma(), [1, 1], [0, 1]),
        "has shape": lambda: fit(Censored(likelihoods.Gamma(), [1, 0]), [1, 1, 1]),
        "the same exposure": lambda: likelihoods.ByOutput(
            [likelihoods.Poisson([1, 2]), likelihoods.Poisson([2, 1])]
        ),
    }.items():
        with pytest.raises(ValueError, match=message):
            attempt()


def problem(family):
    if family == "censored":
        y = np.exp(F + 0.5 * np.random.default_rng(1).standard_normal(N))
        likelihood, y = Censored(likelihoods.LogNormal(0.25), left=y < 0.6), y.clip(min=0.6)
    else:
        y = draws(likelihood := FAMILIES[family][0], F)
    if family != "outputs":
        return jg.GP(kernels.Matern(1.0, 0.3), means.Constant(), likelihood), X, y
    kernel = kernels.Select(kernels.Matern(1.0, 0.3), [0])
    return jg.GP(kernel, means.Constant(), likelihood), np.c_[X, OUTPUT], y


@pytest.mark.slow
@pytest.mark.parametrize("family", ["beta", "tweedie", "inflated", "censored", "outputs"])
def test_a_fit_recovers_the_truth_and_is_saved_whole(family, tmp_path):
    model, sites, y = problem(family)
    fit = jg.fit(sites, np.append(np.nan, y[1:]), model=model)
    assert fit.converged
    truth = {leaf.path: leaf.value for leaf in jg.parameters.leaves(model)}
    for leaf in jg.parameters.free_leaves(fit.model, ["kernel", "mean"]):
        assert abs(leaf.value - truth[leaf.path]) < 3 * fit.standard_errors[leaf.path]
    fit.save(tmp_path / "fit.npz")
    known = {name: 2.0 for name in model.likelihood.row_fields() if name == "exposure"}
    ours, loaded = (own.predict(sites, **known) for own in (fit, jg.load(tmp_path / "fit.npz")))
    assert np.mean(abs(ours.mean - F) < 2.5 * ours.std) > 0.9
    assert_close(loaded.observed.mean, ours.observed.mean)
    assert stats.kstest(jg.diagnostics.residuals(fit), "norm").pvalue > 0.01


@pytest.mark.slow
@pytest.mark.parametrize("family", ["hurdle counts", "hurdle amounts", "weibull"])
def test_numpyros_density_has_the_slopes_of_finite_differences(family):
    model, sites, y = problem(family)
    plan = jg.Kalman().plan(sites)
    both = jax.jit(jax.value_and_grad(lambda model: Marginal(model, plan, sites).log_prob(y)))
    direction = random_direction(model)
    slope = central_difference(both, model, direction, 1e-5)[0]
    assert_close(flat(both(model)[1]) @ flat(direction), slope, 1e-4)


@pytest.mark.slow
def test_an_output_with_less_noise_than_rounding_allows_has_no_false_evidence():
    sites, evidence = np.c_[X[:80], np.zeros(80)], jax.jit(jg.log_likelihood)
    data = jg.Exact().plan(sites), sites, F[:80]
    for variance, length in (1.0, 0.3), (500.0, 3.0), (2000.0, 30000.0):
        kernel, noise = (
            kernels.Select(kernels.Matern(variance, length), 0),
            likelihoods.Gaussian(1e-13),
        )
        mixed = likelihoods.ByOutput([noise, likelihoods.Poisson()])
        found, exact = (evidence(jg.GP(kernel, likelihood=own), *data) for own in (mixed, noise))
        assert abs(found / exact - 1) < 1e-4 or (length > 3 and np.isnan(found))


@pytest.mark.parametrize(
    ("likelihood", "y"),
    [(likelihoods.Beta(8.0), 0.001), (ZeroInflated(likelihoods.Poisson()), 0.0)],
)
def test_laplaces_precision_has_no_kink_where_the_concavity_changes_sign(likelihood, y):
    f = np.linspace(-3, 2, 5001)
    concavity, information = (
        np.asarray(likelihood.each_row(name, 0 * f + y, f)) for name in ("concavity", "information")
    )
    assert concavity.min() < 0 < information.min()
    assert_close(information, clipped := np.maximum(concavity, 0), 0.2)
    assert np.abs(np.diff(information, 2)).max() < 0.1 * np.abs(np.diff(clipped, 2)).max()
