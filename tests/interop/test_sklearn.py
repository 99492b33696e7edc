"""Against the real scikit-learn."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import jaxgp as jg
from jaxgp.interop.sklearn import GPClassifier, GPRegressor
from tests.support import assert_close, field

X, Y = field(90, noise=0.01)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("estimator", [GPRegressor(), GPClassifier()], ids=str)
def test_check_estimator(estimator):
    reason = "Weights are precisions: copies of a measurement would say that it has no noise."
    unlike = {"check_sample_weight_equivalence_on_dense_data": reason}
    results = check_estimator(estimator, expected_failed_checks=unlike)
    statuses = [result["status"] for result in results]
    assert statuses.count("passed") > 40


@pytest.mark.slow
def test_a_grid_search_over_kernels_in_a_pipeline_survives_pickling():
    candidates = [jg.kernels.White(), jg.kernels.Matern()]
    pipeline = make_pipeline(StandardScaler(), GPRegressor())
    search = GridSearchCV(pipeline, {"gpregressor__kernel": candidates}, cv=3).fit(X, Y)
    assert search.best_index_ == 1
    mean, std = pickle.loads(pickle.dumps(search.best_estimator_)).predict(X[:5], return_std=True)
    scaled = StandardScaler().fit_transform(X)
    expected = jg.fit(scaled, Y, model=jg.GP(candidates[1], jg.means.Constant())).predict(
        scaled[:5]
    )
    assert_close([mean, std], [expected.mean, expected.observed.std])
    assert search.best_estimator_[-1].sample_y(scaled[:5], 3).shape == (5, 3)


@pytest.mark.slow
def test_a_rows_prediction_does_not_depend_on_its_company():
    sites, y = field(1200)
    regressor = GPRegressor().fit(sites[:1100], y[:1100])
    assert_close(regressor.predict(sites[1100:])[:3], regressor.predict(sites[1100:1103]))
    assert np.corrcoef(regressor.predict(sites[1100:]), y[1100:])[0, 1] > 0.85


@pytest.mark.slow
def test_inputs_that_are_many_for_the_labels_share_a_lengthscale_whatever_their_units():
    rng, labels = np.random.default_rng(0), np.arange(150) % 3
    inputs = np.c_[rng.standard_normal((150, 12)) + 2 * np.tile(np.eye(3), 4)[labels], np.ones(150)]
    chances = []
    for points in inputs, inputs * np.logspace(-6, 6, 13):
        classifier = GPClassifier().fit(points[:90], labels[:90])
        assert np.ndim(classifier.fits_[0].model.kernel.lengthscale) == 0
        chances.append(classifier.predict_proba(points[90:]))
    assert np.mean(chances[0].argmax(axis=1) == labels[90:]) > 0.95
    assert_close(*chances, 0.01)


@pytest.mark.slow
def test_dates_and_labels_are_read_as_a_fit_reads_them():
    days, y = np.arange(60).astype("datetime64[D]")[:, None], np.sin(np.arange(60) / 5)
    regressor = GPRegressor().fit(days.astype("datetime64[ns]"), y)
    assert_close(regressor.predict(days.astype("datetime64[us]")), y, 0.01)
    table = pd.DataFrame({"day": days[:, 0].astype("datetime64[s]"), "shed": ["a", "b"] * 30})
    kernel = jg.kernels.Select(jg.kernels.Matern(), "day") + jg.kernels.Grouped("shed")
    regressor = GPRegressor(kernel).fit(table, y + (table.shed == "b"))
    assert_close(regressor.predict(table[1::2]), y[1::2] + 1, 0.01)
    assert regressor.sample_y(table[:3], 2).shape == (3, 2)
    with pytest.raises(ValueError, match="different indexes"):
        regressor.fit(table, pd.Series(y)[::-1])


@pytest.mark.slow
def test_weights_and_covariances_equal_scikit_learns_own():
    weights, new = np.linspace(0.5, 3, 90), X[:5] + 0.02
    options = {"mean": jg.means.Zero(), "fixed": ["kernel", "likelihood"]}
    ours = GPRegressor(jg.kernels.Matern(1.0, 0.3), **options).fit(X, Y, sample_weight=weights)
    peer = GaussianProcessRegressor(Matern(0.3), alpha=0.1 / weights, optimizer=None).fit(X, Y)
    (mean, covariance), expected = (own.predict(new, return_cov=True) for own in (ours, peer))
    assert_close(mean, expected[0])
    assert_close(covariance, expected[1] + 0.1 * np.eye(5))
    ours.set_params(likelihood=jg.likelihoods.LogNormal()).fit(X, np.exp(Y))
    covariance = ours.predict(new, return_cov=True)[1]
    assert_close(np.diag(covariance), ours.predict(new, return_std=True)[1] ** 2)


def test_nested_parameters_replace_parts_of_a_kernel_and_are_checked():
    kernel = jg.kernels.Matern() + jg.kernels.White()
    pipeline = clone(make_pipeline(GPRegressor(kernel, solver=jg.Vecchia())))
    pipeline.set_params(gpregressor__kernel__terms__0__nu=2.5, gpregressor__solver__neighbors=9)
    assert (pipeline[0].kernel.terms[0].nu, pipeline[0].solver.neighbors) == (2.5, 9)
    assert pipeline.get_params()["gpregressor__kernel__terms__0__nu"] == 2.5
    assert kernel.terms[0].nu == 1.5
    with pytest.raises(ValueError, match="must be finite and positive"):
        pipeline.set_params(gpregressor__kernel__terms__1__variance=-1)
    with pytest.raises(ValueError, match="Give it a kernel"):
        GPRegressor().set_params(kernel__nu=2.5)
