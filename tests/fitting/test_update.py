"""Adding rows equals having had them."""

import contextlib
import dataclasses
import pickle

import jax
import numpy as np
import pandas as pd
import pytest

import jaxgp as jg
from jaxgp import diagnostics, kernels, likelihoods, means
from tests.support import assert_close, dense_log_density, dense_posterior, field, gp, matern32

X, Y = field(50, d=1)
NEW, HELD = np.linspace(0, 1.2, 7)[:, None], {"fixed": ["kernel", "likelihood"]}


@contextlib.contextmanager
def compilations():
    seen = []

    def listen(event, *_, **__):
        seen.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.slow_except("Exact")
@pytest.mark.parametrize("solver", [jg.Exact(), jg.Kalman(), jg.Vecchia(49)], ids=str)
def test_an_update_equals_dense_conditioning_on_all_the_rows(solver, tmp_path):
    first = jg.fit(X[:40], Y[:40], model=gp(), solver=solver, **HELD)
    fit = first.update(X[40:44], Y[40:44]).update(np.r_[X[44:], [[9.0]]], [*Y[44:], np.nan])
    covariance = matern32(X, X) + 0.1 * np.eye(50)
    mean, spread = dense_posterior(covariance, matern32(NEW, X), matern32(NEW, NEW), Y)
    copy = pickle.loads(pickle.dumps(fit))
    fit.save(tmp_path / "fit.npz")
    for own in fit, copy, jg.load(tmp_path / "fit.npz"):
        assert_close(
            [own.predict(NEW).mean, own.predict(NEW).variance], [mean, np.diag(spread)], 1e-7
        )
        assert own.log_likelihood == pytest.approx(dense_log_density(covariance, Y))
    assert "held from before the last 10 rows" in fit.summary()
    assert len(first.data.y) == 40


def test_whatever_goes_by_row_follows_and_new_groups_keep_their_names():
    table = pd.DataFrame({"t": X[:, 0], "shed": ["b", "c"] * 22 + ["a", "d", "b"] * 2})
    table["soil"], weights = ["clay", "sand"] * 25, np.r_[np.ones(40), np.arange(1, 11)]
    model = gp(
        kernels.Select(kernels.Matern(), "t") + kernels.Grouped("shed"), mean=means.Constant()
    )
    inputs, options = table[["t", "shed"]], {"model": model, **HELD}
    fit = jg.fit(inputs[:40], Y[:40], covariates=table[["soil"]][:40], **options)
    fit = fit.update(table[40:], Y[40:], weights=weights[40:], offset=2.0, refit=True)
    offset = 2.0 * (np.arange(50) >= 40)
    whole = jg.fit(inputs, Y, covariates=table[["soil"]], weights=weights, offset=offset, **options)
    assert_close(fit.predict(table, offset=0).mean, whole.predict(table, offset=0).mean, 1e-7)
    assert fit.effects("shed").levels.tolist() == ["b", "c", "a", "d"]
    with pytest.raises(ValueError, match="level 'peat'"):
        fit.update(table[:1].assign(soil="peat"), [0.0], offset=0)
    with pytest.raises(ValueError, match="different indexes"):
        fit.update(table[:3], pd.Series(Y[:3])[::-1], offset=0)
    with pytest.raises(TypeError, match="update got noise"):
        fit.update(table[:1], [0.0], offset=0, noise=1.0)


@pytest.mark.slow
def test_counts_bring_their_exposure_and_are_checked():
    exposure = np.linspace(1, 3, 50)
    y = np.random.default_rng(0).poisson(exposure * np.exp(Y))

    def fitted(rows):
        model = gp().replace(likelihood=likelihoods.Poisson(exposure[:rows]))
        return jg.fit(X[:rows], y[:rows], model=model, **HELD)

    fit = fitted(40).update(X[40:], y[40:], exposure=exposure[40:])
    assert_close(fit.predict(NEW).mean, fitted(50).predict(NEW).mean)
    assert fit.log_likelihood == pytest.approx(fitted(50).log_likelihood)
    with pytest.raises(ValueError, match="give exposure="):
        fit.update([0.5], [1])
    with pytest.raises(ValueError, match="whole counts"):
        fit.update([0.5], [1.5], exposure=1)
    with pytest.raises(ValueError, match="exposure must be finite and positive"):
        fit.update([0.5], [1], exposure=-1)


@pytest.mark.slow
def test_a_refit_from_very_few_rows_reaches_the_optimum_of_them_all():
    model = gp(mean=means.Constant())
    fit = jg.fit(X[:4], Y[:4], model=model, reml=True)
    held = fit.update(X[4:], Y[4:])
    expected = jg.fit(X, Y, model=held.model, reml=True, **HELD).log_likelihood
    assert held.log_likelihood == pytest.approx(expected)
    best = jg.fit(X, Y, model=model, reml=True).log_likelihood
    assert fit.update(X[4:], Y[4:], refit=True).log_likelihood == pytest.approx(best, abs=0.01)


@pytest.mark.slow
def test_rows_appended_to_a_large_plan_predict_as_a_fresh_plan_does():
    rng = np.random.default_rng(0)
    sites = np.vstack([rng.random((20_000, 2)), 1 + 0.1 * rng.random((200, 2))])
    y, new = np.sin(9 * sites).sum(axis=1) + rng.normal(0, 0.3, 20_200), sites[-400:] + 1e-3
    options = {"model": gp(), "solver": jg.Vecchia(), **HELD}
    fit = jg.fit(sites[:20_000], y[:20_000], **options).update(sites[-200:-100], y[-200:-100])
    fit.predict(new)
    with compilations() as seen:
        prediction = (fit := fit.update(sites[-100:], y[-100:])).predict(new)
    assert not seen
    assert "plan" not in vars(fit)
    expected = (whole := jg.fit(sites, y, **options)).predict(new)
    assert np.max(abs(prediction.mean - expected.mean) / expected.std) < 0.3
    assert_close(prediction.std, expected.std, 0.03)
    assert_close(diagnostics.residuals(fit), diagnostics.residuals(whole))


def test_a_loop_of_updates_compiles_only_at_first():
    @jax.jit
    def slope_of_bound(posterior, x):
        return jax.grad(lambda x: posterior.predict(x).interval()[1].sum())(x)

    def step(fit, row):
        fit = fit.update(X[row], Y[row])
        return fit, slope_of_bound(fit.posterior(), NEW), fit.sample(row, NEW), fit.predict(NEW)

    fit = step(jg.fit(X[:5], Y[:5], model=gp(mean=means.Constant()), **HELD), 5)[0]
    with compilations() as seen:
        for row in range(6, 12):
            fit, slopes, *_ = step(fit, row)
    assert not seen
    ahead, behind = (fit.predict(NEW + h).interval()[1] for h in (1e-6, -1e-6))
    assert_close(slopes[:, 0], (ahead - behind) / 2e-6, 1e-6)


def test_rows_that_outgrow_an_exact_predictor_get_one_that_scales():
    X, y = np.random.default_rng(0).random((25_000, 2)), np.zeros(25_000)
    fit = jg.fit(X[:20], y[:20], model=gp(), fixed=["kernel", "likelihood"])
    fit = dataclasses.replace(fit, solver=jg.Vecchia(), predictor=jg.Exact())
    assert fit.update(X[20:30], y[20:30]).predictor == jg.Exact()
    assert fit.update(X[20:], y[20:]).predictor.scales
