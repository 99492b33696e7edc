import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats
from scipy.spatial.distance import pdist

import jaxgp as jg
from jaxgp import diagnostics, likelihoods, means, plot
from tests.solvers.test_conformance import assert_moments
from tests.support import assert_close, field, gp, matern32

N = 40
X, Y = field(N, 1)
COVARIANCE = matern32(X, X) + 0.1 * np.eye(N)
HELD = {"model": gp(), "fixed": ["kernel", "likelihood"]}
EXACT_LIMITS = [
    jg.Exact(),
    jg.Kalman(),
    jg.Vecchia(N - 1, block_size=6),
    jg.Vecchia(N - 1, conditioning="latent"),
]


@pytest.mark.parametrize("solver", EXACT_LIMITS, ids=str)
def test_leaving_one_out_and_whitening_equal_dense_algebra(solver):
    fit = jg.fit(X, Y, solver=solver, **HELD)
    left_out = diagnostics.leave_one_out(fit).prediction.observed
    for row in (0, 17):
        rest = np.arange(N) != row
        weights = np.linalg.solve(COVARIANCE[rest][:, rest], COVARIANCE[row, rest])
        assert_close(left_out.mean[row], weights @ Y[rest], 1e-7)
        assert_close(left_out.variance[row], 1.1 - weights @ COVARIANCE[row, rest], 1e-7)
    order = np.asarray(getattr(fit.plan, "order", np.arange(N)))
    root = np.linalg.cholesky(COVARIANCE[order][:, order])
    assert_close(diagnostics.residuals(fit)[order], np.linalg.solve(root, Y[order]))


@pytest.mark.slow_except("Exact")
@pytest.mark.parametrize("solver", EXACT_LIMITS, ids=str)
def test_predictions_allow_for_the_coefficients_as_universal_kriging_does(solver):
    rng = np.random.default_rng(1)
    extra, new = rng.normal(size=N + 5), np.vstack([X, 3 * rng.random((5, 1))])
    fit = jg.fit(
        X, Y, solver=solver, covariates=extra[:N], **HELD | {"model": gp(mean=means.Linear())}
    )
    design = np.c_[np.ones(N + 5), new, extra]
    weights = np.linalg.solve(COVARIANCE, matern32(X, new)).T
    unexplained = design - weights @ design[:N]
    spread = np.linalg.inv(design[:N].T @ np.linalg.solve(COVARIANCE, design[:N]))
    joint = matern32(new, new) - weights @ matern32(X, new) + unexplained @ spread @ unexplained.T

    prediction = fit.predict(new[N:], covariates=extra[N:])
    assert_close(prediction.variance, np.diag(joint)[N:], 1e-7)
    assert_close(fit.at_sites().variance, np.diag(joint)[:N], 1e-7)
    assert_close(
        fit.combination(new[N:], np.eye(5), covariates=extra[N:]).covariance, joint[N:, N:], 1e-7
    )
    draws = fit.sample(jax.random.key(0), new[N:], 20_000, covariates=extra[N:])
    assert_moments(draws, prediction.mean, joint[N:, N:])


@given(st.floats(-3, 3), st.floats(0.1, 3), st.floats(-5, 5))
def test_scores_equal_their_definitions(mean, std, y):
    normal = stats.norm(mean, std)
    result = diagnostics.scores(
        jg.Prediction(np.full(2, mean), np.full(2, std**2)), [y, np.nan], 0.8
    )
    below, above = np.linspace(-30, y, 20_001), np.linspace(y, 30, 20_001)
    crps = integrate.simpson(normal.cdf(below) ** 2, x=below) + integrate.simpson(
        normal.sf(above) ** 2, x=above
    )
    low, high = normal.interval(0.8)
    interval = high - low + 10 * max(low - y, y - high, 0)
    expected = [abs(y - mean), abs(y - mean), crps, -normal.logpdf(y), interval, low <= y <= high]
    np.testing.assert_allclose(result, expected, atol=1e-6)


@pytest.mark.slow
def test_cross_validation_equals_fits_without_each_fold():
    sites, y = field(200)
    y[7], model = np.nan, gp(mean=means.Constant())
    fit = jg.fit(sites, y, model=model)
    blocks = diagnostics.cross_validate(fit, 4, blocks=8, refit=True)
    out = blocks.folds == 2
    other = jg.fit(fit.data.X[~out], fit.data.y[~out], model=model)
    assert_close(blocks.prediction.mean[out], other.predict(fit.data.X[out]).mean, 2e-3)

    labelled = diagnostics.cross_validate(fit, np.where(sites[:, 0] < 0.5, "west", "east"))
    out = fit.data.X[:, 0] < 0.5
    other = jg.fit(
        fit.data.X[~out], fit.data.y[~out], model=fit.model, fixed=["kernel", "likelihood"]
    )
    assert_close(labelled.prediction.variance[out], other.predict(fit.data.X[out]).variance)
    assert diagnostics.cross_validate(fit, 4, blocks=None).scores().rmse < blocks.scores().rmse
    assert fit.aic == pytest.approx(8 - 2 * fit.log_likelihood)
    assert fit.bic == pytest.approx(4 * np.log(199) - 2 * fit.log_likelihood)


@pytest.mark.slow
def test_leaving_out_one_count_is_close_to_doing_so():
    y = np.random.default_rng(0).poisson(np.exp(1 + Y))
    model = gp().replace(likelihood=likelihoods.Poisson())
    validation = diagnostics.leave_one_out(jg.fit(X, y, model=model, fixed="kernel"))
    expected = jg.condition(model, jg.Exact().plan(X[1:]), X[1:], y[1:]).predict(X[:1])
    assert validation.prediction.mean[0] == pytest.approx(float(expected.mean[0]), abs=0.02)
    assert validation.prediction.std[0] == pytest.approx(float(expected.std[0]), rel=0.05)
    assert validation.scores().coverage > 0.85


@pytest.mark.slow
def test_the_variogram_equals_all_pairs_and_a_sample_of_them_follows_the_model():
    result = diagnostics.variogram(jg.fit(X, Y, **HELD), [0.1, 0.3])
    inside = (pdist(X) >= 0.1) & (pdist(X) <= 0.3)
    assert_close(result.empirical, np.mean(pdist(Y[:, None])[inside] ** 2) / 2)
    assert_close(result.fitted, 1.1 - matern32(X, X)[np.triu_indices(N, 1)][inside].mean())
    large = diagnostics.variogram(jg.fit(*field(2500, lengthscale=0.04)))
    np.testing.assert_allclose(large.empirical, large.fitted, rtol=0.15)


@pytest.mark.slow
def test_too_few_neighbours_are_noticed_and_every_diagnostic_has_a_plot():
    sites, y = field(900, noise=0.3, lengthscale=0.2)
    few, enough = (jg.fit(sites, y, model=gp(), solver=jg.Vecchia(m)) for m in (1, 40))
    check = diagnostics.check_neighbors(few, 40)
    assert check.fit.log_likelihood == pytest.approx(enough.log_likelihood, abs=1e-3)
    assert diagnostics.check_neighbors(enough).largest < 0.5 < 1 < check.largest
    assert len(plot.neighbor_check(check).patches) == 3
    curve = diagnostics.variogram(enough)
    assert_close(plot.variogram(curve).lines[0].get_ydata(), curve.empirical)
    assert_close(
        plot.residuals(enough)[0].lines[0].get_ydata(), np.sort(diagnostics.residuals(enough))
    )
    nominal, actual = plot.validation(diagnostics.leave_one_out(enough))[1].lines[0].get_data()
    np.testing.assert_allclose(actual, nominal, atol=0.05)
    plt.close("all")


def test_the_summary_has_a_coefficient_table_and_names_stay_text_in_html():
    name = "<script>alert(1)</script>"
    fit = jg.fit(pd.DataFrame({"t": X[:, 0]}), Y, covariates=pd.DataFrame({name: np.arange(N) % 3}))
    z = fit.coefficients[0] / np.sqrt(fit.coefficient_covariance[0, 0])
    assert fit.summary().split()[-2:] == [f"{z:.2f}", f"{2 * stats.norm.sf(abs(z)):.2g}"]
    assert "&lt;script&gt;" in fit._repr_html_()
    assert "<script" not in fit._repr_html_()


@pytest.mark.slow
def test_plain_regression_is_least_squares_or_a_glm_on_the_other_folds():
    from sklearn.linear_model import LinearRegression, PoissonRegressor

    extra, folds = np.random.default_rng(0).normal(size=(N, 2)), np.arange(N) % 3
    counts = np.random.default_rng(1).poisson(np.exp(1 + Y + extra[:, 0] / 2))
    for y, likelihood, peer in (
        (Y + extra[:, 0], likelihoods.Gaussian(0.1), LinearRegression()),
        (counts, likelihoods.Poisson(), PoissonRegressor(alpha=0, tol=1e-10)),
    ):
        fit = jg.fit(
            X, y, covariates=extra, **HELD | {"model": gp().replace(likelihood=likelihood)}
        )
        result = diagnostics.cross_validate(fit, folds)
        expected = peer.fit(extra[folds != 1], y[folds != 1]).predict(extra[folds == 1])
        assert_close(result.regression.prediction.response.mean[folds == 1], expected, 1e-6)
        assert str(result).splitlines()[2].split()[2] == f"{result.regression.scores().rmse:.4g}"
        assert result.scores().crps < result.regression.scores().crps


@pytest.mark.slow
def test_fits_are_compared_on_the_same_folds_and_their_names_stay_text():
    positive = np.exp(2 * Y)
    model = gp(mean=means.Constant())
    kinds = {"<b>plain": likelihoods.Gaussian(), "log": likelihoods.LogNormal()}
    fits = {k: jg.fit(X, positive, model=model.replace(likelihood=v)) for k, v in kinds.items()}
    table = diagnostics.compare(fits, 3, blocks=None)
    assert table.best == "log"
    assert table.scores["log"] == diagnostics.cross_validate(fits["log"], 3, blocks=None).scores()
    assert str(table).splitlines()[1].startswith("log")
    assert "&lt;b&gt;plain" in table._repr_html_()
    with pytest.raises(ValueError, match="another y"):
        diagnostics.compare([fits["log"], jg.fit(X, Y, **HELD)])


@pytest.mark.slow
def test_plots_draw_the_whole_prediction_and_a_varying_coefficient():
    cells = np.stack(np.meshgrid(*[np.linspace(0, 1, 6)] * 2), axis=-1).reshape(-1, 2)
    z, offset = np.random.default_rng(0).normal(size=(2, 36))
    kernel = jg.kernels.VaryingCoefficient(jg.kernels.Matern(), 2)
    options = HELD | {"model": gp(kernel), "covariates": z, "offset": offset}
    fit = jg.fit(np.c_[cells, z], 5 * z + offset, **options)
    drawn = plot.maps(fit, inputs=[0, 1], resolution=6)[0].collections[0].get_array()
    assert_close(drawn.ravel(), 5 * z + offset, 1e-6)
    drawn = plot.maps(fit, coefficient=2, resolution=6)[1].collections[0].get_array()
    assert_close(drawn.ravel(), fit.varying_coefficient(2, cells).std)
    line = jg.fit(np.arange(36), 5 * z + offset, **options | {"model": gp()})
    assert_close(plot.curve(line, np.arange(36)).lines[0].get_ydata(), 5 * z + offset, 1e-6)
    plt.close("all")
