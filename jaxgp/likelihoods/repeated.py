"""How a weight acts on a likelihood with no dispersion."""

from typing import Any

from jax import Array
from numpy.typing import NDArray

from jaxgp.aliases import FrozenDistribution
from jaxgp.likelihoods.base import Likelihood
from jaxgp.parameters import Parameter


class Repeated(Likelihood):
    """base(y | f)^copies: a row that stands for so many equal rows."""

    base: Any
    copies: Parameter

    @property
    def log_concave(self) -> bool:  # type: ignore[override]
        return self.base.log_concave

    def log_density(self, y: Array, f: Array) -> Array:
        return self.copies * self.base.log_density(y, f)

    def unnormalised(self, y: Array, f: Array) -> Array:
        return self.copies * self.base.unnormalised(y, f)

    def information(self, y: Array, f: Array) -> Array:
        return self.copies * self.base.information(y, f)

    def average_log(self, y: Array, mean: Array, variance: Array) -> Array:
        """As in `SeveralLatents`."""
        return self.copies * self.base.average_log(y, mean, variance)

    def first_precisions(self, y: Array, levels: Array) -> tuple[Array, Array]:
        """As in `SeveralLatents`."""
        guess, precision = self.base.first_precisions(y, levels)
        return guess, self.copies * precision

    def distribution(self, f: NDArray) -> FrozenDistribution:
        return self.base.distribution(f)
