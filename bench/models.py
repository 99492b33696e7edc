"""Latent inputs beside GPy's, and what averaging over the estimates does for small samples."""

import time
from collections.abc import Sequence

import jax
import numpy as np
from numpy.typing import NDArray
from scipy import spatial, stats

import jaxgp as jg

ROWS, OUTPUTS, DIMENSIONS, INDUCING = 200, 15, 4, 30
PROBLEMS = 40


def manifold() -> tuple[NDArray, NDArray]:
    """Two hidden inputs, and standardised waves of them under noise."""
    rng = np.random.default_rng(0)
    hidden = rng.uniform(-1.5, 1.5, (ROWS, 2))
    waves = np.sin(hidden @ rng.normal(0, 1, (2, OUTPUTS)) + rng.uniform(0, 6, (1, OUTPUTS)))
    return hidden, stats.zscore(stats.zscore(waves) + rng.normal(0, 0.1, waves.shape))


def latent(alone: bool) -> None:
    """Bayesian fits of the same model, each run until it stops by itself."""

    def with_jaxgp(Y: NDArray) -> tuple[float, NDArray]:
        model = jg.fit_gplvm(Y, DIMENSIONS, inducing=INDUCING)
        return model.log_likelihood, model.means / model.kernel.lengthscale[None]

    def with_gpy(Y: NDArray) -> tuple[float, NDArray]:
        import GPy

        model = GPy.models.BayesianGPLVM(Y, DIMENSIONS, num_inducing=INDUCING)
        model.optimize(max_iters=5000)
        scaled = np.array(model.X.mean) / np.array(model.kern.lengthscale)[None]
        return model.log_likelihood().item(), scaled

    hidden, Y = manifold()
    for name, method in [("jaxgp", with_jaxgp), ("GPy", with_gpy)][: 2 - alone]:
        began = time.perf_counter()
        bound, inputs = method(Y)
        seconds, spread = time.perf_counter() - began, inputs.var(axis=0)
        agreement = np.corrcoef(*map(spatial.distance.pdist, (hidden, inputs)))[0, 1]
        print(
            f"{name:<6}{seconds:6.1f} s, bound {bound:8.1f}, "
            f"{np.sum(spread > 0.01 * spread.max())} dimensions, "
            f"correlation of distances {agreement:.3f}",
            flush=True,
        )


def averaging(alone: bool) -> None:
    """Coverage of 95% intervals, over fields of 20 to 50 rows whose scales vary."""
    figures = []
    for seed in range(PROBLEMS):
        rng = np.random.default_rng(seed)
        rows, X = int(rng.integers(20, 51)), rng.random((250, 2))
        truth = jg.GP(jg.kernels.Matern(1.0, rng.uniform(0.15, 0.6)))
        f = np.asarray(truth.at(X).sample(jax.random.key(seed))[0])
        y = f + rng.normal(0, rng.uniform(0.1, 0.5), len(f))
        fit = jg.fit(X[:rows], y[:rows])
        for own in (fit.predict(X[50:]), jg.averaged(fit).predict(X[50:])):
            levels = np.stack([own.cdf(f[50:]), own.observed.cdf(y[50:])])
            score = -own.observed.log_density(y[50:]).mean()
            figures.append([*np.mean(abs(levels - 0.5) < 0.475, axis=1), score])
    for name, own in ("Plug-in", figures[::2]), ("Averaged", figures[1::2]):
        print("{}: of f {:.3f}, of y {:.3f}, log score {:.3f}".format(name, *np.mean(own, axis=0)))


def main(parts: Sequence[str] = (), alone: bool = False) -> None:
    """The parts are `latent` and `averaging`."""
    jax.config.update("jax_enable_x64", True)
    for part in parts or ("latent", "averaging"):
        {"latent": latent, "averaging": averaging}[part](alone)
