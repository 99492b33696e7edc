"""Blind kriging (Joseph, Hung and Sudjianto 2008): a trend whose terms are chosen from the data.

With a design F, a row's error when it is left out, and the trend is estimated without it too, is

    eᵢ = (P y)ᵢ / Pᵢᵢ        P = Σ⁻¹ - Σ⁻¹F (FᵀΣ⁻¹F)⁻¹ FᵀΣ⁻¹        (Dubrule 1983)

A further column f would have the squared z-score (fᵀP y)² / fᵀP f. Those put the terms in order,
since a kernel that has absorbed a trend leaves it hardly any error to remove.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike, NDArray

from jaxgp import fitting, means
from jaxgp.data.arrays import check_count
from jaxgp.data.columns import CATEGORIES
from jaxgp.fitting import Fit
from jaxgp.fitting.monitor import Monitor
from jaxgp.fitting.options import Effort
from jaxgp.fitting.problem import Problem
from jaxgp.fitting.result import run
from jaxgp.fitting.search import Found
from jaxgp.fitting.self_check import self_checked
from jaxgp.fitting.strategy import from_scratch
from jaxgp.linalg.stored import stored_jit
from jaxgp.parameters import cast
from jaxgp.runtime.host import host_float64
from jaxgp.solvers import Prior
from jaxgp.solvers.capabilities import Residuals

_PATIENCE = 3  # terms; the kernel gives way only once most of a trend is there
_MOST_CANDIDATES = 1000
_COLLINEAR = 1e-8  # of a candidate's own size, left by the terms before it


def fit_blind(X: ArrayLike, y: ArrayLike, *, degree: int = 2, **options: Any) -> Fit:
    """`jg.fit`, with a polynomial mean whose terms are added one at a time by cross-validation.

    The candidates are the monomials up to `degree`, about the mean of X. Each turn takes the most
    significant one and fits again. Of the fits whose leave-one-out error is within a standard error
    of the least, that with the lowest BIC is returned. Its `model.mean.terms` are those chosen.

    Args:
        X: As in `fit`.
        y: As in `fit`. The noise must be Gaussian.
        degree: Of the candidates.
        **options: Those of `fit`. A model's own mean is replaced.

    Example:
        >>> import numpy as np
        >>> import jaxgp as jg
        >>> X = np.random.default_rng(0).random((40, 2))
        >>> y = 9 * X[:, 1] + np.sin(20 * X[:, 0]) + np.random.default_rng(1).normal(0, 0.1, 40)
        >>> jg.fit_blind(X, y, degree=1).model.mean.terms
        ((), (1,))
    """
    check_count("degree", degree, 1)
    if model := options.get("model"):
        model.gaussian_likelihood("Blind kriging")
        options["model"] = model.replace(mean=means.Constant())
    fit = fitting.fit(X, y, **options)
    sites, origin = fit.data.X, fit.data.X.mean(axis=0)
    terms = means.Polynomial(degree).monomials(sites.shape[1])
    if schema := fit.data.input_schema:  # the numbers that stand for categories have no order
        terms = tuple(own for own in terms if all(schema.kinds[k] != CATEGORIES for k in own))
    if len(terms) > _MOST_CANDIDATES:
        raise ValueError(f"Degree {degree} gives {len(terms):,} terms, over {_MOST_CANDIDATES:,}.")
    columns = np.column_stack([(sites - origin[None])[:, list(own)].prod(axis=1) for own in terms])
    effort = Effort(**{name: options[name] for name in Effort._fields if name in options})

    chosen, tried, checks = [0], [], fit.excess_error is not None
    with host_float64():
        while True:
            squares, scores = _assessed(fit, columns, chosen)
            tried.append(_Tried(fit, squares))
            if len(tried) - (best := _best(tried)) > _PATIENCE or not scores.any():
                Monitor(effort._replace(progress=False)).save(tried[best].fit)
                return tried[best].fit
            chosen = [*chosen, int(np.argmax(scores))]
            mean = means.Polynomial(
                degree, np.zeros(len(chosen)), origin, tuple(terms[k] for k in chosen)
            )
            model = fit.model.replace(mean=mean)
            problem = Problem.of(fit.data, model, fit.solver, fit.goal, effort)
            fit = run(problem, from_scratch(given=True), self_checked if checks else Found.record)


class _Tried(NamedTuple):
    fit: Fit
    squares: NDArray  # of the errors of leaving each row out


def _best(tried: list[_Tried]) -> int:
    """Errors within a standard error of the least are a tie, which BIC breaks."""
    least = min((own.squares for own in tried), key=np.mean)
    limit = least.mean() + least.std() / np.sqrt(len(least))
    return int(np.argmin([own.fit.bic if own.squares.mean() <= limit else np.inf for own in tried]))


def _assessed(fit: Fit, columns: NDArray, chosen: list[int]) -> tuple[NDArray, NDArray]:
    """Each row's squared error with the chosen columns, and each column's squared z-score."""
    data, gaussian = fit.data, fit.model.gaussian_likelihood("Blind kriging")
    z = np.asarray(gaussian.transform(data.y)[0]) - data.known_term
    design = np.column_stack([columns, data.covariates])
    design /= np.maximum(np.linalg.norm(design, axis=0), np.finfo(float).tiny)[None]
    everything = np.column_stack([design, z - z.mean()])
    prior = Prior(*cast((fit.model.kernel, data.X, gaussian.noise(data.X)), float))
    plan = fit.plan.require(Residuals, "Blind kriging")
    solved, diagonal = map(np.array, _precision_times(plan, prior, everything.T))
    solved, diagonal = solved.T, diagonal[0]
    sizes = np.sum(everything * solved, axis=0)
    for k in [*chosen, *range(columns.shape[1], design.shape[1])]:
        own = solved[:, k] / np.sqrt(everything[:, k] @ solved[:, k])
        solved, diagonal = solved - np.outer(own, own @ everything), diagonal - own**2
    left = np.sum(everything * solved, axis=0)
    scores = (solved[:, -1] @ everything) ** 2 / np.where(left > _COLLINEAR * sizes, left, np.inf)
    return (solved[:, -1] / diagonal) ** 2, scores[: columns.shape[1]]


@stored_jit
def _precision_times(plan: Residuals, prior: Prior, columns: Any) -> tuple[Array, Array]:
    return jax.vmap(lambda column: plan.leave_one_out(prior, column))(columns)
