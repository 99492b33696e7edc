"""Predicting training rows from other training rows."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxgp.data.arrays import check_count
from jaxgp.data.schema import Coded
from jaxgp.diagnostics import regression
from jaxgp.diagnostics.scores import Scores, scores
from jaxgp.fitting import Fit, layout
from jaxgp.fitting.options import Effort
from jaxgp.fitting.problem import Problem
from jaxgp.fitting.result import run
from jaxgp.fitting.strategy import onwards
from jaxgp.geometry.kdtree import cut_into_cells
from jaxgp.inference.contract import Inference, Observations
from jaxgp.inference.exact import ExactInference
from jaxgp.inference.functions import separated
from jaxgp.inference.prediction import Prediction
from jaxgp.inference.several_prediction import prediction_from
from jaxgp.likelihoods import Likelihood
from jaxgp.linalg.stored import stored_jit
from jaxgp.model import GP
from jaxgp.parameters import cast, free_leaves
from jaxgp.runtime.host import host_float64
from jaxgp.solvers.capabilities import Residuals
from jaxgp.solvers.vecchia.nearness import coordinates


class Validation(NamedTuple):
    """Each training row, predicted without it.

    Attributes:
        prediction: Of the latent function at the n rows that have a y; it has `.observed`.
        y: Their (n,) observations.
        folds: The (n,) fold of each.
        regression: From `cross_validate`, the same for plain regression on the fit's trend and
            covariates. Printing shows the scores of both.
    """

    prediction: Prediction
    y: NDArray
    folds: NDArray
    regression: "Validation | None" = None

    def scores(self, level: float = 0.95) -> Scores:
        """The scores of the observations."""
        return scores(self.prediction.observed, self.y, level)

    def __str__(self) -> str:
        return "\n".join(layout.as_text(self._table()))

    def _repr_html_(self) -> str:
        return layout.as_html(self._table())

    def _table(self) -> layout.Table:
        results = {"GP": self, "Plain regression": self.regression}
        rows = [(name, *own.scores().cells()) for name, own in results.items() if own]
        return [("Held out", *Scores._fields), *rows]


def leave_one_out(fit: Fit) -> Validation:
    """Predict each row from all the others, at the cost of about one gradient.

    With α = Σ⁻¹ residual, row i has mean yᵢ - αᵢ / Σ⁻¹ᵢᵢ and variance 1 / Σ⁻¹ᵢᵢ. The estimates are
    held as they are. With other likelihoods, the pseudo-data stand in for y.

    Example:
        >>> import numpy as np
        >>> import jaxgp as jg
        >>> X = np.linspace(0, 6, 60)
        >>> fit = jg.fit(X, np.sin(X) + 0.05 * np.random.default_rng(0).standard_normal(60))
        >>> round(jg.diagnostics.leave_one_out(fit).scores().rmse, 2)
        0.04
    """
    moments = _on_training_rows(_left_out, fit, "Leaving one out")
    return _validation(fit, fit.model.likelihood, np.array(moments), np.arange(len(fit.data.y)))


def residuals(fit: Fit, *, seed: int = 0) -> NDArray:
    """The (n,) residuals, in the order of the data. They are standard normal if the model is right.

    With Gaussian noise, each is the error of predicting a row from those before it in the solver's
    order, over that error's standard deviation, and they are independent.

    With other likelihoods, each is Φ⁻¹(F(y)), where F is predicted from all the other rows. For a
    count, a class, a zero or a censored row, the `seed` draws a level from the range that y stands
    for (Dunn and Smyth 1996). Nearby rows' residuals are then slightly dependent.

    Example:
        >>> import numpy as np
        >>> import jaxgp as jg
        >>> X = np.linspace(0, 6, 60)
        >>> fit = jg.fit(X, np.sin(X) + 0.05 * np.random.default_rng(0).standard_normal(60))
        >>> round(float(np.mean(jg.diagnostics.residuals(fit) ** 2)), 2)
        1.0
    """
    if fit.inference_method.closed_form:
        return _on_training_rows(_whitened, fit, "Whitening residuals")[0]
    from scipy.special import ndtri

    observed: Any = leave_one_out(fit).prediction.observed
    low, high = observed.levels(fit.data.y)
    levels, eps = low + (high - low) * np.random.default_rng(seed).random(len(low)), np.spacing(1.0)
    return ndtri(levels.clip(eps, 1 - eps))


def cross_validate(
    fit: Fit, folds: Any = 5, *, blocks: int | None = 100, refit: bool = False, seed: int = 0
) -> Validation:
    """Hold out compact blocks of rows, a fold at a time, and predict them from the rest.

    Choose blocks about as large as the gaps that the model must fill. Print the result to see
    its scores beside those of plain regression.

    Args:
        fit: The fit.
        folds: Their number, or a label for each row that says which fold it is in.
        blocks: Into how many cells of equal count to cut the sites, in the kernel's geometry.
            With None, single rows are dealt into the folds.
        refit: Estimate everything again for each fold. By default only the coefficients are.
        seed: For dealing the blocks.

    Example:
        >>> import numpy as np
        >>> import jaxgp as jg
        >>> X = np.linspace(0, 6, 60)
        >>> fit = jg.fit(X, np.sin(X) + 0.05 * np.random.default_rng(0).standard_normal(60))
        >>> jg.diagnostics.cross_validate(fit, folds=3, blocks=6).folds[::10].tolist()
        [0, 2, 2, 1, 0, 1]
    """
    data, model, goal = fit.data, fit.model, fit.goal
    labels = fold_labels(fit, folds, blocks, seed)
    if not refit:
        held = [leaf.path for leaf in free_leaves(model) if leaf.path not in fit.trend_paths]
        goal = goal._replace(fixed=tuple(held), bounds={}, priors={})
    by_fold = []
    for out in (labels == fold for fold in np.unique(labels)):
        rest = model.replace(likelihood=model.likelihood.map_rows(operator.itemgetter(~out)))
        with host_float64():
            problem = Problem.of(data.subset(~out), rest, fit.solver, goal, Effort())
            other = run(problem, onwards(fit.coefficients))
        if fit.predictor is not None:
            other = dataclasses.replace(other, predictor=fit.predictor)
        covariates = Coded(data.covariates[out]) if data.covariates.size else None
        offset = None if data.offset is None else data.offset[out]
        prediction = other.predict(Coded(data.X[out]), covariates=covariates, offset=offset)
        by_fold.append([(f.mean, f.variance) for f in getattr(prediction, "latents", [prediction])])
    places = np.argsort(np.argsort(labels, kind="stable"))
    moments = np.concatenate(by_fold, axis=-1)[..., places]
    with host_float64():
        plain = _validation(fit, *regression.held_out(fit, labels), labels)
    return _validation(fit, model.likelihood, moments, labels)._replace(regression=plain)


def fold_labels(fit: Fit, folds: Any, blocks: int | None, seed: int) -> NDArray:
    """The (n,) fold of each row that the fit kept, numbered from 0."""
    rows = len(fit.data.y)
    if np.ndim(folds):
        labels = np.asarray(folds)
        if labels.shape != fit.data.kept.shape:
            raise ValueError(
                f"X had {len(fit.data.kept)} rows, but folds has shape {labels.shape}."
            )
        labels = np.unique(labels[fit.data.kept], return_inverse=True)[1]
    else:
        check_count("folds", folds, 2)
        check_count("blocks", rows if blocks is None else blocks, folds)
        size = max(1, rows // (blocks or rows))
        cells = np.argsort(cut_into_cells(coordinates(fit.data.X, fit.model.kernel), size)) // size
        labels = np.random.default_rng(seed).permutation(cells.max() + 1)[cells] % folds
    if labels.min() == labels.max():
        raise ValueError("Cross-validation needs rows in at least two folds.")
    return labels


def _validation(fit: Fit, likelihood: Likelihood, moments: NDArray, folds: NDArray) -> Validation:
    """From the (L, 2, n) means and variances of the latent functions."""
    if likelihood.as_several():
        prediction = prediction_from(likelihood, [Prediction(*own) for own in moments])
    else:
        mean, variance = moments[0]
        prediction = Prediction.of(mean, variance, likelihood, fit.data.X, likelihood.by_row())
    return Validation(prediction, fit.data.y, folds)


def _on_training_rows(function: Callable[..., Any], fit: Fit, purpose: str) -> list[Any]:
    """Its result for each latent function."""
    plan, inference = fit.prediction_plan.require(Residuals, purpose), fit.inference_method
    with host_float64():
        gp, data = cast(fit.model, float), fit.observations()
        problems = [(gp, data)]
        if gp.likelihood.as_several():
            problems, inference = separated(inference, gp, plan, data), ExactInference()
        return jax.device_get([function(inference, own, plan, rows) for own, rows in problems])


@stored_jit
def _left_out(
    inference: Inference, gp: GP, plan: Residuals, data: Observations
) -> tuple[Array, Array]:
    form = inference.gaussian_form(gp, plan, data)
    weights, precisions = plan.leave_one_out(form.prior, form.residual)
    mean = data.offset + gp.mean.vector(data.X) + form.residual - weights / precisions
    return mean, (1 / precisions - form.prior.noise).clip(min=0)


@stored_jit
def _whitened(inference: Inference, gp: GP, plan: Residuals, data: Observations) -> Array:
    form = inference.gaussian_form(gp, plan, data)
    return plan.whiten(form.prior, form.residual)
