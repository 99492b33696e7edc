"""Noise whose variance is itself a smooth function (Lázaro-Gredilla and Titsias 2011)."""

from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxgp.aliases import AnyArray, FrozenDistribution, SameArray
from jaxgp.kernels import Kernel, Matern
from jaxgp.likelihoods.base import Likelihood
from jaxgp.likelihoods.several import Functions, SeveralLatents
from jaxgp.linalg.normal import LOG_TWO_PI, normal_log_density
from jaxgp.parameters import Parameter, namespace, per_row, positive

_STARTING_VARIANCE, _STARTING_REACH = 0.5, 0.7  # of the log noise, which single rows hardly show


class Heteroscedastic(SeveralLatents):
    """y = f(x) + ε, where ε ~ N(0, variance · exp(g(x))) and g ~ GP(0, kernel).

    Both the typical `variance` and the `kernel` of g are learned. A prediction describes f as
    usual; its `noise` is the expected variance of ε, and its `latents` hold f and g.

    Example:
        >>> import numpy as np
        >>> from jaxgp import likelihoods
        >>> noisy = likelihoods.Heteroscedastic(variance=1.0)
        >>> round(float(noisy.log_density(0.0, np.array([0.0, 2.0]))), 4)
        -1.9189
    """

    kernel: Kernel = eqx.field(default_factory=Matern)
    variance: Parameter = positive(0.1)

    def __check_init__(self) -> None:
        if not isinstance(self.kernel, Kernel):
            raise TypeError(
                f"Heteroscedastic needs a kernel for the log noise, not {self.kernel!r}."
            )
        if np.ndim(self.variance):
            raise ValueError(
                "Heteroscedastic has one typical variance. For known ones, use Gaussian."
            )

    def functions(self, kernel: Kernel) -> list[Functions]:
        return [Functions(kernel, np.zeros(1)), Functions(self.kernel, np.zeros(1))]

    def log_density(self, y: Array, f: Array) -> Array:
        return self.average_log(y, f, 0 * f)

    def average_log(self, y: Array, mean: Array, variance: Array) -> Array:
        log_noise = jnp.log(self.variance) + mean[1]
        squares = (y - mean[0]) ** 2 + variance[0]
        return -(LOG_TWO_PI + log_noise + squares * jnp.exp(variance[1] / 2 - log_noise)) / 2

    def first_precisions(self, y: Array, levels: Array) -> tuple[Array, Array]:
        return levels.at[0].set(y), jnp.stack([1 / self.variance, 0.5]).astype(levels.dtype)

    def given_first(self, mean: AnyArray, variance: AnyArray) -> Likelihood:
        return _LogNoise(mean, variance, self.variance)

    def averaged(self, count: Parameter) -> Self:
        return self.replace(variance=self.variance / count)

    def check_sites(self, X: AnyArray, name: str = "X") -> None:
        self.kernel.check_sites(X, name)

    def rough_latent(self, y: AnyArray) -> AnyArray:
        return y

    def at_scale(self, variance: NDArray | float) -> Self:
        return self.replace(variance=np.array(np.mean(variance)))

    def with_scaled_kernels(self, X: NDArray) -> Self:
        return self.replace(kernel=self.kernel.at_scale(X, _STARTING_VARIANCE, _STARTING_REACH))

    def __str__(self) -> str:
        return f"Heteroscedastic ({self.kernel})"


class _LogNoise(Likelihood):
    """y ~ N(centre, spread + typical · exp(g)), whose response is the noise's variance."""

    centre: Parameter = per_row()
    spread: Parameter = per_row()
    typical: Parameter = per_row()

    def log_density(self, y: Array, g: Array) -> Array:
        deviation = jnp.sqrt(self.spread + self.inverse(g))
        return normal_log_density(deviation, (y - self.centre) / deviation)

    def inverse(self, g: SameArray) -> SameArray:
        xp = namespace((self, g))
        return xp.multiply(*xp.broadcast_arrays(self.typical, xp.exp(g)))

    def distribution(self, g: NDArray) -> FrozenDistribution:
        from scipy import stats

        return stats.norm(self.centre, np.sqrt(self.spread + self.inverse(g)))
