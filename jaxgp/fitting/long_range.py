"""Whether the data call for a second, long-range term, judged on a few far-apart rows.

Close pairs decide a single lengthscale, since there are so many of them. Any slower variation is
then missed, and gaps are filled with the mean.
"""

import numpy as np
from numpy.typing import NDArray

from jaxgp.fitting.defaults import FEW_INPUTS
from jaxgp.fitting.objective import Point
from jaxgp.fitting.problem import Problem
from jaxgp.fitting.record import Record
from jaxgp.geometry import build_tree, maxmin_order
from jaxgp.kernels import Kernel, Matern
from jaxgp.kernels.algebra import terms_of
from jaxgp.kernels.matern import with_traced_smoothness
from jaxgp.model import GP

_COARSE_ROWS = 256  # few enough for dense algebra to cost nothing
_CANDIDATES = 4096  # random rows, of which those are the most spread out
_REACHES = 0.1, 0.4, 1.6  # of the term, in standard deviations of the inputs
_SHARES = 0.01, 0.1, 0.5, 2.0  # its variance, relative to the residuals'
_LEAST_GAIN = 5.0  # in the log-likelihood of those rows; chance seldom gives so much


def suggested(problem: Problem, point: Point) -> Kernel | None:
    """A rough, long-range term to add to the model at this point, if far-apart rows suggest one."""
    data, trend, model = problem.data, problem.trend, problem.model_at(point.theta)
    if data.X.shape[1] > FEW_INPUTS or len(data.y) < _COARSE_ROWS:
        return None
    rows = _spread_out(data.X)
    X, coefficients = data.X[rows], trend.ordinary + np.asarray(point.details.coefficients)
    residual = (data.y - data.known_term)[rows] - trend.basis[rows] @ coefficients
    fitted = _covariance(model, data.X, rows)

    shape = Matern(lengthscale=np.ones(X.shape[1]) if X.shape[1] > 1 else 1.0, nu=0.5)
    terms = [shape.at_scale(X, 1.0, reach) for reach in _REACHES]
    scores = {
        (k, variance): _log_density(fitted + variance * extra, residual)
        for k, extra in enumerate(_matrix(term, X) for term in terms)
        for variance in np.var(residual) * np.array(_SHARES)
    }
    k, variance = max(scores, key=scores.__getitem__)
    if scores[k, variance] < _log_density(fitted, residual) + _LEAST_GAIN:
        return None
    return terms[k].filled(variance=variance)


def helps(richer: Record, plain: Record) -> bool:
    """Whether the fitted term does explain far-apart rows better, by their exact likelihood.

    Close pairs can put it to another use. It then drags the mean, to which distant predictions
    revert, far from the data.
    """
    data = plain.data
    rows = _spread_out(data.X)

    def score(fit: Record) -> float:
        trend = np.asarray(fit.model.mean(data.X[0])) + data.whole_offset(fit.coefficients)[rows]
        return _log_density(_covariance(fit.model, data.X, rows), data.y[rows] - trend)

    return score(richer) > score(plain)


def _spread_out(X: NDArray) -> NDArray:
    rows = np.random.default_rng(0).choice(len(X), min(len(X), _CANDIDATES), replace=False)
    spread = X[rows].std(axis=0)
    return rows[maxmin_order(build_tree(X[rows] / np.where(spread > 0, spread, 1)))[:_COARSE_ROWS]]


def _covariance(model: GP, X: NDArray, rows: NDArray) -> NDArray:
    latent = np.sum([_matrix(term, X[rows]) for term in terms_of(model.kernel)], axis=0)
    noise = model.gaussian_likelihood("The default kernel").noise(X)[rows]
    return latent + np.diag(noise + 1e-10 * np.diag(latent))


def _matrix(term: Kernel, X: NDArray) -> NDArray:
    return np.asarray(with_traced_smoothness(term).matrix(X))  # so all terms compile once


def _log_density(covariance: NDArray, residual: NDArray) -> float:
    """Up to a constant."""
    # JAX calls SciPy's LAPACK. NumPy's has its own threads, which would contend with those.
    from scipy.linalg import cholesky, solve_triangular

    factor = cholesky(covariance, lower=True)
    whitened = solve_triangular(factor, residual, lower=True)
    return float(-np.log(np.diag(factor)).sum() - whitened @ whitened / 2)
