"""Data as people really have it gives the clean result, or an error that names the cause."""

import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest

import jaxgp as jg
from jaxgp import kernels, means
from tests.support import assert_close, field, flat, gp

X, Y = field(60)
OFFSET = np.array([4e5, 6e6])
SOLVERS = pytest.mark.parametrize("solver", [jg.Exact(), jg.Vecchia(10)], ids=str)


@pytest.mark.slow_except("Exact")
@SOLVERS
@pytest.mark.parametrize("offset", [OFFSET, np.array([1.7e9, 0])], ids=["metres", "timestamps"])
def test_offsets_change_nothing_even_without_x64(solver, offset):
    with jax.enable_x64(False):
        near, far = (jg.fit(50 * X + shift, Y, solver=solver) for shift in (0, offset))
        expected, actual = near.predict(49 * X), far.predict(49 * X + offset)
        assert actual.interval()[0].dtype == np.float64
    assert_close(flat(far.model), flat(near.model), 1e-5)
    assert_close(flat(actual), flat(expected), 1e-5)


@SOLVERS
def test_pure_functions_keep_offsets_in_float64_and_refuse_them_in_float32(solver):
    model, sites = gp(kernels.Matern(1.0, [15.0, 20.0])), 50 * X + OFFSET
    both, plan = jax.jit(jax.value_and_grad(jg.log_likelihood)), solver.plan(sites)
    assert_close(flat(both(model, plan, sites, Y)), flat(both(model, plan, 50 * X, Y)))
    with jax.enable_x64(False):
        for attempt in (
            lambda: both(model, plan, sites, Y),
            lambda: jg.condition(model, solver.plan(jax.numpy.asarray(sites)), sites, Y),
            lambda: model.kernel.matrix(sites),
        ):
            with pytest.raises(ValueError, match="float32 cannot separate"):
                attempt()


@pytest.mark.slow
def test_import_and_fit_leave_the_configuration_alone():
    script = """
import jax, numpy as np
before = dict(jax.config.values)
import jaxgp as jg
X = np.linspace(0, 1, 30)
fit = jg.fit(X, np.sin(9 * X), solver=jg.Vecchia(5))
assert fit.predict(X).mean.dtype == np.float64 and fit.summary()
assert {name: jax.config.values[name] for name in before} == before
assert jax.numpy.ones(1).dtype == np.float32
"""
    subprocess.run([sys.executable, "-W", "error", "-c", script], check=True)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


DAYS = np.random.default_rng(0).permutation(200)[:60]
SECONDS = 86400.0 * DAYS
DATES = pd.to_datetime(DAYS, unit="D")
FORMS = {
    "integers": (86400 * DAYS[:, None], Y),
    "flat and column": (SECONDS, Y[:, None]),
    "lists": (SECONDS.tolist(), Y.tolist()),
    "read-only": (read_only(SECONDS), read_only(Y)),
    "jax": (jax.numpy.asarray(SECONDS), jax.numpy.asarray(Y)),
    "datetime64": (DAYS.astype("datetime64[D]"), Y),
    "python dates": (list(DATES.date), Y),
    "pandas": (pd.DataFrame({"t": DATES}), pd.Series(Y)),
    "time zone": (pd.DataFrame({"t": DATES.tz_localize("UTC").tz_convert("+05:00")}), Y),
    "polars": (pl.DataFrame({"t": DAYS.astype("datetime64[D]")}), pl.DataFrame({"y": Y})),
}


@pytest.mark.slow_except("pandas", "integers")
@pytest.mark.parametrize("form", FORMS)
def test_shapes_and_types(form):
    sites, y = FORMS[form]
    clean, fit = jg.fit(SECONDS[:, None], Y), jg.fit(sites, y)
    np.testing.assert_array_equal(flat(fit.predict(sites)), flat(clean.predict(SECONDS[:, None])))
    value = jg.log_likelihood(fit.model, jg.Vecchia(100).plan(sites), sites, y)
    assert_close(value, clean.log_likelihood)


def test_a_fit_neither_changes_nor_follows_the_callers_arrays():
    sites, y = X.copy(), Y.copy()
    fit = jg.fit(sites, y)
    np.testing.assert_array_equal(np.c_[sites, y], np.c_[X, Y])
    sites[:], y[:] = 0, 0
    assert_close(fit.predict(X).mean, jg.fit(X, Y).predict(X).mean)
    assert fit.predict(np.zeros((0, 2))).observed.interval()[0].shape == (0,)


@pytest.mark.parametrize("rows", [1, 2])
def test_one_or_two_rows_can_be_fitted(rows):
    prediction = jg.fit(X[:rows], Y[:rows]).predict(X[:3])
    assert np.all(
        (Y[:rows].min() - 1e-9 <= prediction.mean) & (prediction.mean <= Y[:rows].max() + 1e-9)
    )


def test_missing_responses_are_left_out_and_counted():
    gone, noise = np.arange(60) % 7 == 0, np.linspace(0.05, 0.2, 60)
    expected = jg.fit(X[~gone], Y[~gone], model=gp(noise=noise[~gone]))
    for y in (
        np.where(gone, np.nan, Y),
        np.ma.array(Y, mask=gone),
        pd.Series(Y, dtype="Float64").mask(gone),
    ):
        fit = jg.fit(X, y, model=gp(noise=noise))
        assert fit.log_likelihood == expected.log_likelihood
        assert "9 rows with missing y" in fit.summary()


def test_columns_are_matched_by_name():
    frame = pd.DataFrame(X, columns=["lon", "lat"])
    fit = jg.fit(frame, Y)
    np.testing.assert_array_equal(fit.predict(frame[["lat", "lon"]]).mean, fit.predict(X).mean)
    assert "lengthscale['lat']" in fit.summary()
    with pytest.raises(ValueError, match=r"\['lon'\].*\['lon', 'lat'\]"):
        fit.predict(frame[["lon"]])


def spoiled(array, index, value):
    array = array.copy()
    array[index] = value
    return array


PLAN, TWICE = jg.Vecchia(5).plan(X), spoiled(X, 9, X[4])
MISTAKES = {
    "row 3, column 1": lambda: jg.fit(spoiled(X, (3, 1), np.nan), Y),
    "y is inf in row 5": lambda: jg.fit(X, spoiled(Y, 5, np.inf)),
    "y is nan in row 5": lambda: jg.log_likelihood(gp(), PLAN, X, spoiled(Y, 5, np.nan)),
    "covariates is inf in row 2": lambda: jg.fit(X, Y, covariates=spoiled(Y, 2, np.inf)),
    r"60 rows.*\(59,\)": lambda: jg.fit(X, Y[1:]),
    r"60 rows.*\(60, 2\)": lambda: jg.fit(X, X),
    r"\(60, 2\).*\(59, 2\)": lambda: jg.log_likelihood(gp(), PLAN, X[1:], Y[1:]),
    "made for other sites": lambda: jg.log_likelihood(gp(), PLAN, X[::-1], Y),
    "longitude first.*'lat'": lambda: jg.fit(
        pd.DataFrame(X, columns=["lat", "lon"]), Y, model=gp(kernels.Sphere(kernels.Matern()))
    ),
    "no folder": lambda: jg.fit(X, Y, checkpoint="absent/best.npz"),
    "3 lengthscales.*2 inputs": lambda: jg.fit(X, Y, model=gp(kernels.Matern(1, [1, 1, 1]))),
    "1 lengthscales.*2 inputs": lambda: jg.log_likelihood(gp(kernels.Matern(1, [1])), PLAN, X, Y),
    "3 weights.*2 inputs": lambda: jg.fit(X, Y, model=gp(mean=means.Linear([1, 1, 1]))),
    r"\(3,\).*60 rows": lambda: jg.fit(X, Y, model=gp(noise=[1, 1, 1])),
    "Column 'site'": lambda: jg.fit(pd.DataFrame({"x": Y, "site": "north"}), Y),
    "'kernel.length'.*kernel.lengthscale": lambda: jg.fit(X, Y, fixed="kernel.length"),
    "'noise'.*likelihood.variance": lambda: jg.fit(X, Y, bounds={"noise": (0, 1)}),
    "kernel.variance leave no room": lambda: jg.fit(X, Y, bounds={"kernel.variance": (2, 1)}),
    r"kernel.variance must be \(low, high\)": lambda: jg.fit(X, Y, bounds={"kernel.variance": 2}),
    r"covariates\[1\].*collinear": lambda: jg.fit(X, Y, covariates=np.c_[Y, 1 - 2 * Y]),
    "Rows 4 and 9": lambda: jg.fit(
        TWICE, spoiled(Y, 0, np.nan), model=gp(noise=0), fixed="likelihood"
    ),
    "Rows 4 and 9 are": lambda: jg.log_likelihood(gp(noise=0), PLAN, TWICE, Y),
    "3 columns.*have 2": lambda: jg.fit(X, Y).predict(np.ones((4, 3))),
    "1 covariates, but none": lambda: jg.fit(X, Y, covariates=X[:, 0]).predict(X),
    "nothing to fit": lambda: jg.fit([], []),
    "lengthscale must be finite and positive": lambda: kernels.Matern(lengthscale=-1),
    "must be a jg.GP": lambda: jg.fit(X, Y, model=kernels.Matern()),
    "solver.plan": lambda: jg.log_likelihood(gp(), jg.Exact(), X, Y),
    "outside jit": lambda: jax.jit(lambda X: jg.Vecchia().plan(X))(X),
    "lacks row 1": lambda: jg.Vecchia(ordering=[0, 0, 2]).plan(X[:3]),
    "Row 1 of neighbors": lambda: jg.Vecchia([[-1], [1], [0]]).plan(X[:3]),
    "ordering.*'maxmin'.*'max'": lambda: jg.Vecchia(ordering="max"),
    "Blocks need": lambda: jg.Vecchia(conditioning="sgv", block_size=4),
    "Minibatches need": lambda: jg.fit(X, Y, batch_size=10),
    "whole plan": lambda: jg.condition(gp(), PLAN.minibatch(jax.random.key(0), 3), X, Y),
    "more than 1,024": lambda: jg.MRA.independent_blocks(1).plan(np.arange(1100)),
    "Kalman takes one input, but X has 2": lambda: jg.Kalman().plan(X),
    "not this RoughPeriodic": lambda: jg.fit(
        Y, Y, model=gp(kernels.RoughPeriodic()), solver=jg.Kalman()
    ),
    "needs jg.Exact": lambda: jg.condition(gp(), PLAN, X, Y).joint(X),
    "one of the 1 terms": lambda: jg.condition(gp(), PLAN, X, Y).predict(X, component=1),
    "no derivative": lambda: jg.condition(gp(kernels.Matern(nu=0.5)), PLAN, X, Y).predict(
        X, derivative=0
    ),
    "positive data, but y is -1.0 in row 2": lambda: jg.fit(
        [0, 1, 2],
        [np.nan, 1, -1],
        model=jg.GP(kernels.Matern(), likelihood=jg.likelihoods.LogNormal()),
    ),
    r"Row 2 of X, \[-1.0\].*Wiener needs t ≥ 0": lambda: jg.fit(
        [1, 2, -1], [np.nan, 1, 2], model=gp(kernels.Wiener())
    ),
    "whole numbers": lambda: jg.Vecchia(neighbors=2.5),
    "between 0 and 1": lambda: jg.fit(X, Y).predict(X).interval(95),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    with pytest.raises((ValueError, TypeError), match=message):
        MISTAKES[message]()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("solver", "likelihood"),
    [
        (jg.Kalman(), jg.likelihoods.Gaussian()),
        (jg.MRA(4), jg.likelihoods.Gaussian()),
        (jg.Vecchia(8, conditioning="sgv"), jg.likelihoods.Gaussian()),
        (jg.Vecchia(8, conditioning="latent"), jg.likelihoods.Gamma()),
    ],
    ids=str,
)
def test_timestamps_units_repeats_and_gaps_in_the_other_solvers(solver, likelihood):
    t = np.round(X[:, 0] * 2**10) / 2**10
    t[:12], model = t[12], jg.GP(kernels.Matern(), means.Constant(), likelihood)
    y = np.exp(np.sin(9 * t) + 0.2 * np.random.default_rng(0).standard_normal(60))
    y[20], stamps = np.nan, 1.7e9 + 2**17 * t
    with jax.enable_x64(False):
        plain = jg.fit(t, y, model=model, solver=solver)
        scaled = jg.fit(stamps, 1e8 * y, model=model, solver=solver)
        expected, actual = plain.predict(t).response, scaled.predict(stamps).response
    assert scaled.converged
    assert_close([actual.mean / 1e8, actual.std / 1e8], [expected.mean, expected.std], 1e-3)
