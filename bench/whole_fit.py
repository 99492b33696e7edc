"""One library's whole job, as a user's script would do it. Suites run this in fresh processes."""

import functools
import sys
import time
from typing import Any

import numpy as np

from bench.harness import NEIGHBORS, TUNED, gpboost_model, peak_gibibytes, report, since_launch

library, job, path = sys.argv[1:]
data = dict(np.load(path))
X, y, X_new = data["X"], data["y"], data["X_new"]
NOISY_TRUTH = job in ("satellite", "sphere", "forest", "table")
TIME_LIMIT = 60  # seconds of training, for a peer on a table


def with_jaxgp() -> Any:
    """Fit, and return a description and the function that predicts."""
    import jaxgp as jg
    from jaxgp import kernels, likelihoods

    model, solver = None, jg.Vecchia(NEIGHBORS) if library == "pointwise" else None
    if job in ("bernoulli", "poisson"):
        counts = likelihoods.Poisson(data.get("exposure", 1.0))
        likelihood = counts if job == "poisson" else likelihoods.Bernoulli()
        model = jg.GP(kernels.Matern(), jg.means.Constant(), likelihood)
    elif job == "observers":
        kernel = kernels.Select(kernels.Matern(), [0, 1]) + kernels.Grouped(2)
        model = jg.GP(kernel, jg.means.Constant(), likelihoods.Poisson())
    elif job == "sphere":
        model = jg.GP(kernels.Sphere(kernels.SpaceTime(kernels.Matern())), jg.means.Constant())
    elif job == "forest" and library != "bare":
        model = jg.GP(kernels.Matern(), jg.means.Constant())
    elif library == "chosen":
        from bench.analyses import SATELLITE_MODELS

        model = SATELLITE_MODELS[str(data["choice"])]
    inference = library if library == "laplace" else None
    fit = jg.fit(X, y, model=model, solver=solver, covariates=data.get("Z"), inference=inference)

    def predict() -> Any:
        prediction = fit.predict(X_new, covariates=data.get("Z_new"))
        prediction = prediction.observed if NOISY_TRUTH else prediction
        return prediction.mean, prediction.variance

    return fit.summary, predict


def with_gpboost() -> Any:
    """The same, with GPBoost's nearest model."""

    def coordinates(X: Any) -> Any:
        if job != "sphere":
            return X[:, :2] if job == "observers" else X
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
        "observers": {"likelihood": "poisson", "num_neighbors": 20, "group_data": X[:, -1]},
        "table": {"cov_function": "matern_ard", "gp_approx": "vif", "num_ind_points": 200},
    }
    tuned = library == "tuned"  # for simulated fields, whose mean is known to be zero
    model = gpboost_model(
        coordinates(X), **options.get(job, {}) | ({"num_neighbors": 20} if tuned else {})
    )
    offset = np.log(data["exposure"]) if "exposure" in data else None
    if job == "table":  # it cannot be stopped, so one step shows how many the limit allows
        began = time.perf_counter()
        model.fit(y, params={"maxit": 1})
        if (steps := int(TIME_LIMIT / (time.perf_counter() - began) * 2) - 2) > 0:
            start = np.ravel(model.get_cov_pars(format_pandas=False))
            model.fit(y, params={"maxit": steps, "init_cov_pars": start})
    elif tuned:
        model.fit(y, params=TUNED)
    else:
        model.fit(y, X=design(X, "Z"), offset=offset)

    def predict() -> Any:
        offsets = {} if offset is None else {"offset_pred": np.zeros(len(X_new))}
        result = model.predict(
            gp_coords_pred=coordinates(X_new),
            group_data_pred=X_new[:, -1] if job == "observers" else None,
            X_pred=None if job == "table" or tuned else design(X_new, "Z_new"),
            predict_var=job not in ("bernoulli", "poisson", "observers"),
            predict_response=NOISY_TRUTH,
            **offsets,
        )
        return result["mu"], np.nan * result["mu"] if result["var"] is None else result["var"]

    def describe() -> str:
        value = -model.get_current_neg_log_likelihood()
        coefficients = "" if job == "table" or tuned else model.get_coef()
        return f"{model.get_cov_pars()}\n{coefficients}\nLog-likelihood {value:.3f}"

    return describe, predict


def with_gpytorch() -> Any:
    """The same by a sparse variational GP, trained in float32 until the time limit."""
    from bench.sparse import POINTS, svgp

    began = functools.cache(time.perf_counter)  # from the first step, and not the imports
    predict = svgp(X, y, lambda _: 1 + (began() - time.perf_counter()) / TIME_LIMIT)
    return lambda: f"{POINTS} inducing points", lambda: predict(X_new)


def with_sklearn() -> Any:
    """The same by an exact GP, from one start."""
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    kernel = 1.0 * kernels.Matern(np.full(X.shape[1], 0.1)) + kernels.WhiteKernel(0.1)
    model = GaussianProcessRegressor(kernel).fit(X, y)

    def predict() -> Any:
        mean, std = model.predict(X_new, return_std=True)
        return mean, std**2 - model.kernel_.k2.noise_level

    return lambda: str(model.kernel_), predict


def with_gpgp() -> Any:
    """The same in R, with 20 neighbours. It predicts as it ends, and gives no variances."""
    import subprocess

    script = """
    rows <- matrix(scan(file("stdin"), quiet = TRUE), ncol = 3, byrow = TRUE)
    old <- !is.na(rows[, 3])
    fit <- GpGp::fit_model(rows[old, 3], rows[old, 1:2], covfun_name = "matern15_isotropic",
                           m_seq = c(10, 20), convtol = 1e-3, silent = TRUE)
    cat("fitted\\n")
    cat(GpGp::predictions(fit, rows[!old, 1:2], matrix(1, sum(!old)), m = 40))
    """
    rows = np.vstack([np.c_[X, y], np.c_[X_new, np.full(len(X_new), np.nan)]])
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen(["Rscript", "-e", script], text=True, **pipes)
    process.stdin.write(" ".join(map(repr, rows.ravel().tolist())).replace("nan", "NA"))
    process.stdin.close()
    while (line := process.stdout.readline()) and not line.startswith("fitted"):
        pass
    return str, lambda: (mean := np.array(process.stdout.read().split(), float), np.nan * mean)


PEERS = {"gpboost": with_gpboost, "tuned": with_gpboost, "gpytorch": with_gpytorch}
PEERS |= {"sklearn": with_sklearn, "gpgp": with_gpgp}
describe, predict = PEERS.get(library, with_jaxgp)()
fitted, memory, began = since_launch(), peak_gibibytes(), time.perf_counter()
mean, variance = predict()
seconds, final_memory = time.perf_counter() - began, peak_gibibytes()

from jaxgp import Prediction, diagnostics  # noqa: E402  (the peer's time must not include it)

scores = diagnostics.scores(Prediction(mean, variance), data["truth"])._asdict()
times = {"fit": fitted, "predict": seconds, "total": fitted + seconds}
report(**times, **scores, memory=memory, final_memory=final_memory, summary=describe())
