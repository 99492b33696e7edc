"""One library's whole job, as a user's script would do it. Suites run this in fresh processes."""

import sys
import time
from typing import Any

import numpy as np

from bench.harness import NEIGHBORS, gpboost_model, peak_gibibytes, report, since_launch

library, job, path = sys.argv[1:]
data = dict(np.load(path))
X, y, X_new = data["X"], data["y"], data["X_new"]
NOISY_TRUTH = job in ("satellite", "sphere", "forest")


def with_jaxgp() -> Any:
    """Fit, and return a description and the function that predicts."""
    import jaxgp as jg
    from jaxgp import kernels, likelihoods

    model, solver = None, jg.Vecchia(NEIGHBORS) if library == "pointwise" else None
    if job in ("bernoulli", "poisson"):
        counts = likelihoods.Poisson(data.get("exposure", 1.0))
        likelihood = counts if job == "poisson" else likelihoods.Bernoulli()
        model = jg.GP(kernels.Matern(), jg.means.Constant(), likelihood)
    elif job == "sphere":
        model = jg.GP(kernels.Sphere(kernels.SpaceTime(kernels.Matern())), jg.means.Constant())
    elif job == "forest" and library != "bare":
        model = jg.GP(kernels.Matern(), jg.means.Constant())
    elif library == "chosen":
        from bench.analyses import SATELLITE_MODELS

        model = SATELLITE_MODELS[str(data["choice"])]
    fit = jg.fit(X, y, model=model, solver=solver, covariates=data.get("Z"))

    def predict() -> Any:
        prediction = fit.predict(X_new, covariates=data.get("Z_new"))
        prediction = prediction.observed if NOISY_TRUTH else prediction
        return prediction.mean, prediction.variance

    return fit.summary, predict


def with_gpboost() -> Any:
    """The same, with GPBoost's nearest model."""

    def coordinates(X: Any) -> Any:
        if job != "sphere":
            return X
        lon, lat = np.radians(X[:, :2].T)
        days = X[:, 2] / 86400
        return np.c_[days, np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)]

    def design(rows: Any, name: str) -> Any:
        return np.c_[np.ones(len(rows)), data.get(name, rows[:, :0])]

    options = {
        "bernoulli": {"likelihood": "bernoulli_logit", "num_neighbors": 20},
        "poisson": {"likelihood": "poisson", "num_neighbors": 20},
        "sphere": {"cov_function": "matern_space_time"},
        "emulator": {"cov_function": "matern_ard"},
    }
    model = gpboost_model(coordinates(X), **options.get(job, {}))
    offset = np.log(data["exposure"]) if "exposure" in data else None
    model.fit(y, X=design(X, "Z"), offset=offset)

    def predict() -> Any:
        offsets = {} if offset is None else {"offset_pred": np.zeros(len(X_new))}
        result = model.predict(
            gp_coords_pred=coordinates(X_new),
            X_pred=design(X_new, "Z_new"),
            predict_var=job not in ("bernoulli", "poisson"),
            predict_response=NOISY_TRUTH,
            **offsets,
        )
        return result["mu"], np.nan * result["mu"] if result["var"] is None else result["var"]

    def describe() -> str:
        value = -model.get_current_neg_log_likelihood()
        return f"{model.get_cov_pars()}\n{model.get_coef()}\nLog-likelihood {value:.3f}"

    return describe, predict


describe, predict = with_gpboost() if library == "gpboost" else with_jaxgp()
fitted, memory, began = since_launch(), peak_gibibytes(), time.perf_counter()
mean, variance = predict()
seconds, final_memory = time.perf_counter() - began, peak_gibibytes()

from jaxgp import Prediction, diagnostics  # noqa: E402  (the peer's time must not include it)

scores = diagnostics.scores(Prediction(mean, variance), data["truth"])._asdict()
times = {"fit": fitted, "predict": seconds, "total": fitted + seconds}
report(**times, **scores, memory=memory, final_memory=final_memory, summary=describe())
