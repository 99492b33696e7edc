"""Totals and varying coefficients, against dense algebra."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

import jaxgp as jg
from jaxgp import kernels, likelihoods, means
from tests.support import assert_close, dense_posterior, field, gp, matern32

X, Y = field(40)
NEW = np.random.default_rng(1).random((30, 2))
REGIONS, AREAS = np.array(["b", "a", None] * 10), np.linspace(1, 3, 30)
MATRIX = np.array([(name == REGIONS) * AREAS for name in "ab"])
MEAN, COVARIANCE = dense_posterior(
    matern32(X, X) + 0.1 * np.eye(40), matern32(NEW, X), matern32(NEW, NEW), Y
)


def held(y, likelihood, **options):
    model = gp().replace(likelihood=likelihood)
    return jg.fit(X, y, model=model, fixed=["kernel", "likelihood"], **options)


def test_gaussian_totals_by_label_or_by_matrix():
    fit = held(Y, likelihoods.Gaussian(0.1))
    totals, std = (
        fit.total(NEW, AREAS, regions=REGIONS),
        np.diag(MATRIX @ COVARIANCE @ MATRIX.T) ** 0.5,
    )
    assert totals.regions.tolist() == ["a", "b"]
    assert_close(totals.mean, MATRIX @ MEAN)
    assert_close((totals.interval(0.9) - totals.mean[None]) / std, [[-1.645] * 2, [1.645] * 2], 0.1)
    assert str(totals).splitlines()[1].split()[:2] == ["a", f"{totals.mean[0]:.5g}"]
    for matrix in MATRIX, sparse.coo_array(MATRIX):
        assert_close(fit.total(NEW, matrix).draws, totals.draws)
    assert fit.total(NEW, AREAS, average=True).mean == pytest.approx(
        np.average(MEAN, weights=AREAS)
    )
    observed = fit.total(NEW, observed=True)
    assert observed.std == pytest.approx(np.sqrt(COVARIANCE.sum() + 3), rel=0.07)
    with pytest.raises(ValueError, match="regions has shape"):
        fit.total(NEW, regions=REGIONS[1:])


def test_a_log_normal_total_is_of_means_and_not_of_medians():
    totals = held(np.exp(Y), likelihoods.LogNormal(0.1)).total(NEW, MATRIX)
    expected = np.exp(MEAN + (np.diag(COVARIANCE) + 0.1) / 2)
    weighted = MATRIX * expected
    assert_close(totals.mean, weighted.sum(axis=1))
    assert_close(totals.draws.mean(axis=0), totals.mean, 0.02)
    assert_close(totals.std, np.diag(weighted @ np.expm1(COVARIANCE) @ weighted.T) ** 0.5, 0.08)


@pytest.mark.slow
def test_totals_of_counts_need_their_exposure_and_add_poisson_noise():
    exposure = np.linspace(1, 4, 40)
    fit = held(
        np.random.default_rng(0).poisson(exposure * np.exp(Y)), likelihoods.Poisson(exposure)
    )
    with pytest.raises(ValueError, match="exposure"):
        fit.total(NEW)
    rate, counted = (fit.total(NEW, exposure=AREAS, observed=own) for own in (False, True))
    assert rate.mean == pytest.approx(fit.predict(NEW).response.mean @ AREAS)
    assert counted.std**2 == pytest.approx(rate.std**2 + rate.mean, rel=0.15)
    assert not np.any(counted.draws % 1)


@pytest.mark.slow
@pytest.mark.parametrize("observed", [False, True])
def test_classes_have_a_total_each_and_varying_noise_has_one(observed):
    fit = held(np.digitize(Y, [-0.5, 0.5]), likelihoods.Categorical())
    totals = fit.total(NEW, regions=REGIONS, observed=observed)
    assert_close(totals.draws.sum(axis=-1), np.full((1000, 2), 10))
    assert_close(totals.draws.mean(axis=0), totals.mean, 0.04)
    total = held(Y, likelihoods.Heteroscedastic(kernels.Matern(1e-8))).total(NEW, observed=observed)
    assert total.mean == pytest.approx(MEAN.sum(), rel=1e-3)
    assert total.std == pytest.approx(np.sqrt(COVARIANCE.sum() + 3 * observed), rel=0.07)


@pytest.mark.slow
def test_a_small_exact_fit_sums_more_cells_than_it_could_draw_densely():
    fit, axis = held(Y, likelihoods.Gaussian(0.1)), (np.arange(150) + 0.5) / 150
    total = fit.total(jg.Grid(axis, axis), average=True)
    coarse = np.stack(np.meshgrid(axis[2::5], axis[2::5]), axis=-1).reshape(-1, 2)
    expected = fit.combination(coarse, np.full(900, 1 / 900))
    assert total.mean == pytest.approx(expected.mean[0], abs=0.02 * expected.std[0])
    assert total.std == pytest.approx(expected.std[0], rel=0.15)


@pytest.mark.slow_except("Exact")
@pytest.mark.parametrize("solver", [jg.Exact(), jg.Vecchia(39)], ids=str)
def test_a_varying_coefficient_includes_the_overall_slope_and_its_error(solver):
    z = np.random.default_rng(0).standard_normal(40)
    table, y = pd.DataFrame({"z": z, "east": X[:, 0], "north": X[:, 1]}), Y + (2 + X[:, 0]) * z
    level = kernels.Select(kernels.Matern(1.0, 0.3), ["east", "north"])
    model = gp(
        level + kernels.VaryingCoefficient(kernels.Matern(0.5, 0.6), "z"), mean=means.Constant()
    )
    options = {"model": model, "solver": solver, "fixed": ["kernel", "likelihood"]}
    fit = jg.fit(table, y, covariates=pd.DataFrame({"feet": 3 * z + 7}), **options)

    def slopes(A, B):
        return matern32(A, B, 0.5, 0.6) + 1e6  # a wide prior stands for the coefficients' flat one

    covariance = matern32(X, X) + 1e6 + slopes(X, X) * np.outer(z, z) + 0.1 * np.eye(40)
    mean, spread = dense_posterior(covariance, slopes(NEW, X) * z, slopes(NEW, NEW), y)
    for new in pd.DataFrame({"north": NEW[:, 1], "east": NEW[:, 0]}), NEW, np.c_[AREAS, NEW]:
        slope = fit.varying_coefficient("z", new)
        assert_close([slope.mean, slope.variance], [mean, np.diag(spread)], 1e-5)
    with pytest.raises(ValueError, match="VaryingCoefficient of 'east'"):
        fit.varying_coefficient("east", NEW)


@pytest.mark.slow
def test_a_varying_coefficient_is_recovered_from_default_starts_in_any_units():
    rng = np.random.default_rng(0)
    sites, z = rng.random((3000, 2)), 500 * rng.standard_normal(3000)
    slope = (1 + np.sin(5 * sites[:, 0])) / 500
    y = np.cos(6 * sites[:, 1]) + slope * z + rng.normal(0, 0.3, 3000)
    kernel = kernels.Select(kernels.Matern(), [0, 1]) + kernels.VaryingCoefficient(
        kernels.Matern(), 2
    )
    fit = jg.fit(np.c_[sites, z], y, model=jg.GP(kernel, means.Constant()), covariates=z)
    errors = ((found := fit.varying_coefficient(2, sites)).mean - slope) / found.std
    assert fit.converged
    assert np.std(found.mean - slope) < 0.1 * np.std(slope)
    assert np.mean(abs(errors) < stats.norm.ppf(0.975)) > 0.9
