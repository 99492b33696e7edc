"""How well predictions match held-out values."""

from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxgp.data.arrays import as_response
from jaxgp.fitting.mapped import Mapped
from jaxgp.inference.prediction import Prediction
from jaxgp.likelihoods import Likelihood
from jaxgp.parameters import is_traced


class Scores(NamedTuple):
    """Averages over the rows. Lower is better, and coverage should be near the level.

    Attributes:
        rmse: The root mean square error of the mean.
        mae: Its mean absolute error.
        crps: The continuous ranked probability score, ∫ (F(t) - [y ≤ t])² dt.
        log_score: Minus the log predictive density.
        interval_score: The interval's width, plus 2 / (1 - level) times any miss.
        coverage: The share of values inside their intervals.
    """

    rmse: float
    mae: float
    crps: float
    log_score: float
    interval_score: float
    coverage: float

    def cells(self) -> list[str]:
        """Each as text."""
        return [f"{value:.4g}" for value in self]

    def __str__(self) -> str:
        return "  ".join(map(" ".join, zip(self._fields, self.cells(), strict=True)))


def scores(prediction: Prediction | Mapped, y: ArrayLike, level: float = 0.95) -> Scores:
    """Score a prediction against (k,) values, leaving out any that are NaN.

    Score observations against `prediction.observed`, and known latent values against
    `prediction` itself if f is in the units of y.
    With Gaussian noise, on any scale, it works under `jit` and `grad`.

    Example:
        >>> import numpy as np
        >>> import jaxgp as jg
        >>> result = jg.diagnostics.scores(jg.Prediction(np.zeros(2), np.ones(2)), [0.0, 3.0])
        >>> result.mae, result.coverage
        (1.5, 0.5)
    """
    if isinstance(prediction, Mapped):
        return scores(prediction.rows, prediction.cells.rows(y, "y"), level)
    _check_scale(prediction)
    traced = is_traced((prediction, y))
    xp: ModuleType = jnp if traced else np
    prediction = jax.tree.map(lambda leaf: xp.asarray(leaf, float), prediction)
    y = prediction.likelihood.read(y)[1] if prediction.likelihood else y
    given = as_response(y, len(prediction.mean), allow_missing=True)
    if not is_traced(given) and np.isnan(given).all():
        raise ValueError("There is nothing to score: y has no values.")
    if hasattr(prediction, "latent") and prediction.likelihood is not None:
        prediction.likelihood.check_response(given)
    values = prediction.outcomes(xp.asarray(given, float))
    seen = ~xp.isnan(values)
    values = xp.where(seen, values, values[seen.argmax()])  # even unused, NaN spoils a gradient

    def average(by_row: ArrayLike) -> float:
        result = xp.where(seen, by_row, 0).sum() / seen.sum()
        return result if traced else float(result)

    error, (width, miss) = prediction.errors(values), prediction.widths_and_misses(values, level)
    return Scores(
        rmse=average(error**2) ** 0.5,
        mae=average(abs(error)),
        crps=average(prediction.crps(values)),
        log_score=average(-prediction.log_density(values)),
        interval_score=average(width + 2 / (1 - level) * miss),
        coverage=average(miss == 0),
    )


def _check_scale(prediction: Prediction) -> None:
    prediction = getattr(prediction, "parts", [prediction])[0]
    likelihood = prediction.likelihood
    linked = likelihood is not None and type(likelihood).inverse is not Likelihood.inverse
    if linked and type(prediction) is Prediction:
        raise ValueError(
            f"This prediction is on the latent scale of {likelihood}, not in the units of y. Score "
            "`prediction.observed`, or for latent values `jg.Prediction(mean, variance)`."
        )
