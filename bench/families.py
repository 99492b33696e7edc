"""Fits with zeros, shares and varying noise beside GPBoost's, and fits of classes."""

import sys
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench import harness

HELD_OUT, SEEDS = 5000, 20
# GPBoost's name for each.
PEERS = {
    "beta": "beta",
    "tweedie": "tweedie",
    "hurdle": "hurdle_gamma",
    "inflated": "zero_inflated_poisson_fisher_laplace",  # its plain form refuses these data
    "heteroscedastic": "gaussian_heteroscedastic_fixed_and_random",
}


def likelihood_of(family: str, values: Sequence[float] = ()) -> Any:
    """Jaxgp's likelihood, at its defaults or at parameters in GPBoost's order."""
    from jaxgp import likelihoods as own

    if family == "hurdle":
        return own.Hurdle(own.Gamma(*values[:1]), *values[1:])
    if family == "inflated":
        return own.ZeroInflated(own.Poisson(), *values)
    kinds = {"beta": own.Beta, "tweedie": own.Tweedie, "heteroscedastic": own.Heteroscedastic}
    return kinds[family](*values)


def simulate(family: str, points: int) -> tuple[NDArray, NDArray]:
    """Sites, and observations of the usual field."""
    from jaxgp.likelihoods.distributions import Distribution

    X, f, noisy = harness.simulate(points)
    if family == "heteroscedastic":
        return X, f + (noisy - f) * np.exp(np.sin(9 * X[:, 0]) * np.cos(7 * X[:, 1]))
    truth = {"beta": [8.0], "tweedie": [1.2, 1.4], "hurdle": [3.0, 0.3], "inflated": [0.3]}
    return X, Distribution.of(likelihood_of(family, truth[family]).distribution(f)).rvs(1)


def whole_job(library: str, family: str, path: str) -> None:
    """Fit in this fresh process, and report the time and the held-out log score."""
    X, y, X_new, y_new = np.load(path).values()
    if library == "gpboost":
        model = harness.gpboost_model(X, likelihood=PEERS[family], num_neighbors=20)
        model.fit(y, X=np.ones((len(y), 1)), params=harness.TUNED)
        seconds, normal = harness.since_launch(), family == "heteroscedastic"
        new = {"gp_coords_pred": X_new, "X_pred": np.ones((len(y_new), 1))}
        result = model.predict(**new, predict_var=True, predict_response=normal)
        from jaxgp import Prediction

        own = None if normal else likelihood_of(family, np.ravel(model.get_aux_pars()))
        prediction = Prediction(result["mu"], result["var"], 0.0, own)
    else:
        import jaxgp as jg

        model = jg.GP(jg.kernels.Matern(), jg.means.Constant(), likelihood_of(family))
        fit = jg.fit(X, y, model=model, inference=None if library == "jaxgp" else library)
        seconds, prediction = harness.since_launch(), fit.predict(X_new)
    harness.report(fit=seconds, log_score=-prediction.observed.log_density(y_new).mean())


def beside_gpboost(family: str, points: int, alone: bool) -> None:
    """Print the times of whole fits, and the scores."""
    X, y = simulate(family, points + HELD_OUT)
    arrays = {"X": X[:points], "y": y[:points], "X_new": X[points:], "y_new": y[points:]}
    libraries = ["jaxgp", "jaxgp", "gpboost"][: 3 - alone]
    first, *results = harness.whole_jobs(family, libraries, "bench.families", **arrays)
    ours = harness.Timing(first["fit"], results[0]["fit"], None)
    harness.row(f"Whole fit, {points:,} {family} points", ours, results[-1]["fit"], 3)
    harness.compare("  held-out log score", "log_score", results)


def digits() -> None:
    """A bare classifier on three quarters of scikit-learn's digits."""
    from sklearn import datasets, metrics, model_selection, pipeline, preprocessing

    from jaxgp.interop.sklearn import GPClassifier

    X, y = datasets.load_digits(return_X_y=True)
    X, X_new, y, y_new = model_selection.train_test_split(X, y, random_state=0, stratify=y)
    began = time.perf_counter()
    model = pipeline.make_pipeline(preprocessing.StandardScaler(), GPClassifier()).fit(X, y)
    chances, seconds = model.predict_proba(X_new), time.perf_counter() - began
    accuracy, loss = np.mean(chances.argmax(axis=1) == y_new), metrics.log_loss(y_new, chances)
    print(f"Digits: accuracy {accuracy:.3f}, log loss {loss:.3f}, in {seconds:.0f} s")


def strong_signal(rows: int = 400) -> None:
    """The estimates of a binary field's variance of 9, by each method."""
    import jax

    import jaxgp as jg

    truth = jg.GP(jg.kernels.Matern(9.0, 0.15), likelihood=jg.likelihoods.Bernoulli())
    model = truth.replace(kernel=jg.kernels.Matern())
    for inference in "ep", "laplace":
        variances = []
        for seed in range(SEEDS):
            X = (rng := np.random.default_rng(seed)).random((rows, 2))
            with jax.enable_x64():
                y = rng.logistic(size=rows) < np.array(truth.at(X).sample(jax.random.key(seed))[0])
            variances.append(jg.fit(X, y, model=model, inference=inference).model.kernel.variance)
        quartiles = np.quantile(variances, [0.25, 0.5, 0.75]).round(1)
        print(f"Variance 9, by {inference}: quartiles {quartiles}", flush=True)


def main(parts: Sequence[str] = (), points: int = 20_000, alone: bool = False) -> None:
    """The parts are the keys of `PEERS`, `digits` and `signal`."""
    others = {"digits": digits, "signal": strong_signal}
    harness.header("GPBoost")
    for part in parts or (*PEERS, *others):
        others[part]() if part in others else beside_gpboost(part, points, alone)


if __name__ == "__main__":
    whole_job(*sys.argv[1:])
