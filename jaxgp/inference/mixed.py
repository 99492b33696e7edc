"""A weighted mixture of predictions, as from several sets of estimates."""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxgp.inference.prediction import BackTransformed, Prediction
from jaxgp.likelihoods.distributions import least_reaching


class Mixed(BackTransformed):
    """p(y) = Σ weightₛ pₛ(y), on the host. Its `latent` is the first part."""

    parts: tuple[Prediction, ...] = eqx.field(kw_only=True)
    weights: NDArray = eqx.field(kw_only=True)

    @classmethod
    def over(cls, parts: Sequence[Prediction], weights: NDArray) -> "Mixed":
        """From weights that sum to one."""
        means, variances = np.stack([(part.mean, part.variance) for part in parts], axis=1)
        mean = np.tensordot(weights, means, 1)
        variance = np.tensordot(weights, variances + (means - mean[None]) ** 2, 1)
        first = parts[0]
        return cls(
            mean,
            variance,
            None,
            first.likelihood,
            latent=first,
            parts=tuple(parts),
            weights=weights,
        )

    @property
    def response(self) -> "Mixed":
        return Mixed.over([part.response for part in self.parts], self.weights)

    @property
    def observed(self) -> "Mixed":
        return Mixed.over([part.observed for part in self.parts], self.weights)

    def outcomes(self, y: ArrayLike) -> Any:
        return self.latent.outcomes(y)

    def cdf(self, y: ArrayLike) -> NDArray:
        return np.tensordot(self.weights, self._each(lambda part: part.cdf(y)), 1)

    def quantile(self, probability: float) -> NDArray:
        own = self._each(lambda part: part.quantile(probability))
        whole = bool(np.all(own % 1 == 0))
        return least_reaching(self.cdf, probability, (own.min(axis=0), own.max(axis=0)), whole)

    def log_density(self, y: ArrayLike) -> NDArray:
        terms = self._each(lambda part: part.log_density(y)) + np.log(self.weights)[:, None]
        return np.logaddexp.reduce(terms)

    def _each(self, function: Callable[[Prediction], Any]) -> NDArray:
        return np.stack([function(part) for part in self.parts])
