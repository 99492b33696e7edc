"""Latent inputs: the bound against dense algebra and Monte Carlo, and a simulated manifold."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxgp as jg
from jaxgp.models import gplvm
from jaxgp.models.latent_inputs import Inputs, Mapping, learned
from tests.support import assert_close, dense_log_density

RNG = np.random.default_rng(0)
KERNEL = jg.kernels.SquaredExponential(1.3, [0.7, 1.4])


def test_the_moments_are_those_of_draws():
    points, mean, variance = (
        RNG.normal(size=(4, 2)),
        np.array([[0.3, -0.5]]),
        np.array([[0.4, 0.9]]),
    )
    first, second = Mapping(KERNEL, 0.0, points).moments(Inputs(mean, np.log(variance)))
    draws = mean + variance**0.5 * stats.norm.ppf(stats.qmc.Sobol(2, rng=0).random(2**14))
    cross = np.asarray(KERNEL.matrix(draws, points))
    assert_close(first[0], cross.mean(axis=0), 1e-3)
    assert_close(second[0], (cross.T @ cross).ravel() / len(draws), 1e-3)


def test_known_inputs_give_each_outputs_exact_likelihood_on_its_own_rows():
    X, Y = RNG.normal(size=(2, 9, 2))
    Y[[1, 4], 1] = np.nan
    bound = learned(Mapping(KERNEL, np.log(0.2), X), Inputs(X, None), gplvm._outputs(Y)).bound
    expected = sum(
        dense_log_density(KERNEL.matrix(X[seen]) + 0.2 * np.eye(seen.sum()), stats.zscore(y[seen]))
        for y, seen in zip(Y.T, ~np.isnan(Y.T), strict=True)
    )
    assert_close(bound, expected, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("bayesian", [True, False])
def test_a_curve_is_found_filled_in_and_extended_to_new_rows(bayesian, tmp_path):
    rng = np.random.default_rng(1)
    t = rng.uniform(-1.5, 1.5, (100, 1))
    clean = np.sin(t * rng.uniform(0.5, 2, (1, 12)) + rng.uniform(0, 6, (1, 12)))
    units, missing = np.logspace(-3, 3, 12)[None], rng.random((100, 12)) < 0.15
    Y = pd.DataFrame(units * np.where(missing, np.nan, clean + rng.normal(0, 0.05, (100, 12))))
    jg.fit_gplvm(Y[:80], 3 if bayesian else 1, bayesian=bayesian, inducing=12).save(
        tmp_path / "m.npz"
    )
    model = jg.GPLVM.load(tmp_path / "m.npz")
    assert model.converged
    assert np.all(model.relevance[1:] < 0.02 * model.relevance[0])
    assert np.std((model.imputed() / units - clean[:80])[missing[:80]]) < 0.05
    means, variances = model.place(Y[80:].iloc[:, ::-1])
    assert abs(stats.spearmanr(np.r_[model.means, means][:, 0], t[:, 0]).statistic) > 0.99
    prediction = model.predict(means, variances)
    assert np.std(prediction.mean / units - clean[80:]) < 0.05
    assert np.mean(abs(prediction.mean - units * clean[80:]) < 2 * prediction.observed.std) > 0.95
    with pytest.raises(ValueError, match=r"needs jg\.GPLVM\.load"):
        jg.load(tmp_path / "m.npz")


@pytest.mark.parametrize(
    ("Y", "message"),
    [
        (np.ones((5, 3)), "too little variation"),
        ([[1, np.nan], [2, np.nan], [0, np.nan]], "Column 1 of Y has no"),
    ],
)
def test_bad_data_are_named(Y, message):
    with pytest.raises(ValueError, match=message):
        jg.fit_gplvm(Y, 1)
