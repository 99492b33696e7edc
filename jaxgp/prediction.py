"""The records that predictions return."""

import statistics
from typing import Any

import equinox as eqx

from jaxgp.likelihoods import Gaussian


class Prediction(eqx.Module):
    """The distribution N(mean, variance) of the latent function at each of k new points.

    Attributes:
        mean: Shape (k,).
        variance: Shape (k,), never negative.
        noise: The variance that a new observation adds, or None if that is not defined.
        likelihood: What turns latent values into observations.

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
    likelihood: Gaussian | None = None

    @property
    def std(self) -> Any:
        """The standard deviation, of shape (k,)."""
        return self.variance**0.5

    @property
    def median(self) -> Any:
        """The median, of shape (k,)."""
        return self.quantile(0.5)

    def quantile(self, probability: float) -> Any:
        """The (k,) values that are not exceeded with this probability."""
        return self.mean + statistics.NormalDist().inv_cdf(probability) * self.std

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """The (low, high) ends of the central interval with this probability."""
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, such as 0.95, but is {level}.")
        return self.quantile(0.5 - level / 2), self.quantile(0.5 + level / 2)

    @property
    def response(self) -> "Prediction":
        """The same record in the units of y, without noise. It differs if y was transformed."""
        return self._in_units_of_y(self.variance)

    @property
    def observed(self) -> "Prediction":
        """The same record for a new noisy observation, in the units of y."""
        if self.noise is None:
            raise ValueError(
                "The model does not say how noisy such an observation is: the noise is per row, "
                "or this is a component or a derivative. Give it as predict(X_new, noise=...)."
            )
        return self._in_units_of_y(self.variance + self.noise)

    def _in_units_of_y(self, variance: Any) -> "Prediction":
        latent = Prediction(self.mean, variance, noise=0.0)
        if self.likelihood is None:
            return latent
        moments = self.likelihood.moments(self.mean, variance)
        return BackTransformed(*moments, likelihood=self.likelihood, latent=latent)


class BackTransformed(Prediction):
    """A prediction in the units of a transformed response. Its intervals are asymmetric."""

    latent: Prediction = eqx.field(kw_only=True)

    def quantile(self, probability: float) -> Any:
        assert self.likelihood is not None
        return self.likelihood.inverse(self.latent.quantile(probability))

    def _in_units_of_y(self, variance: Any) -> Prediction:
        return self
