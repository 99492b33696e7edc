"""The contract of a likelihood in which each row depends on several latent functions.

The functions are independent under the prior, and are taken to be so given the data. Each is then
an ordinary GP with pseudo-data of its own, so every solver serves.
"""

import abc
from typing import ClassVar, NamedTuple, Self

from jax import Array
from numpy.typing import NDArray

from jaxgp.aliases import AnyArray
from jaxgp.kernels import Kernel
from jaxgp.likelihoods.base import Likelihood
from jaxgp.means import Mean


class Functions(NamedTuple):
    """Latent functions that share a kernel."""

    kernel: Kernel
    levels: AnyArray  # (c,) a constant that is added to each


class SeveralLatents(Likelihood):
    """p(y | f) for a vector f of L latent values."""

    #: Whether f is a score for each of the classes of y, so that only its differences matter.
    #: If not, the first function is the model's own, with its mean, and the others shape the noise.
    scores_classes: ClassVar[bool] = False

    @abc.abstractmethod
    def functions(self, kernel: Kernel) -> list[Functions]:
        """The priors of all L functions in order, given the model's kernel."""

    @abc.abstractmethod
    def first_precisions(self, y: Array, levels: Array) -> tuple[Array, Array]:
        """For one row, (L,) rough latent values and their precisions, from its prior means."""

    @abc.abstractmethod
    def average_log(self, y: Array, mean: Array, variance: Array) -> Array:
        """E log p(y | f) for one row, under independent normals with these (L,) moments."""

    def log_average(self, y: Array, mean: Array, variance: Array) -> Array:
        """Log E p(y | f) likewise, which expectation propagation needs."""
        raise NotImplementedError

    def given_first(self, mean: AnyArray, variance: AnyArray) -> Likelihood:
        """The likelihood of the second function, with the first integrated out at each row."""
        raise NotImplementedError

    def methods(self) -> tuple[str, ...]:
        return ("variational",)

    def as_several(self) -> Self:
        return self

    def with_scaled_kernels(self, X: NDArray) -> Self:
        """A starting point for a fit, with any kernels of its own scaled to the (n, d) sites."""
        return self

    def checked_mean(self, mean: Mean, shifted: bool) -> Mean:
        """The mean that a fit should use, or an error. Covariates or an offset may shift it."""
        return mean
