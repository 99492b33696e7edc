"""The record that predictions return."""

import statistics
from typing import Any

import equinox as eqx


class Prediction(eqx.Module):
    """Independent summaries N(mean, variance) of the function at k new points.

    Attributes:
        mean: Shape (k,).
        variance: Shape (k,), never negative.
        noise: The variance that a new observation adds, or None if it is not known.

    Example:
        >>> import numpy as np
        >>> import jaxgp as jg
        >>> latent = jg.Prediction(np.array([1.0]), np.array([9.0]), noise=16.0)
        >>> latent.observed.std, latent.interval(0.95)[1].round(2)
        (array([5.]), array([6.88]))
    """

    mean: Any
    variance: Any
    noise: Any = None

    @property
    def std(self) -> Any:
        """The standard deviation, of shape (k,)."""
        return self.variance**0.5

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """The (low, high) ends of the central interval with this probability."""
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, such as 0.95, but is {level}.")
        half_width = statistics.NormalDist().inv_cdf(0.5 + level / 2) * self.std
        return self.mean - half_width, self.mean + half_width

    @property
    def observed(self) -> "Prediction":
        """The same record for a new noisy observation."""
        if self.noise is None:
            raise ValueError(
                "The training rows each had their own noise, so that of a new observation is "
                "unknown. Give it as predict(X_new, noise=...)."
            )
        return Prediction(self.mean, self.variance + self.noise, noise=0.0)
