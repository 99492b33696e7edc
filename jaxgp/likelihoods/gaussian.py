"""Gaussian noise, on the scale of the data or of a transform of them."""

import dataclasses
from collections.abc import Callable, Collection
from types import ModuleType
from typing import ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import log_ndtr
from numpy.typing import ArrayLike, NDArray

from jaxgp.aliases import AnyArray, SameArray
from jaxgp.data.outputs import for_output
from jaxgp.likelihoods.base import Likelihood, LogLink
from jaxgp.likelihoods.distributions import Distribution
from jaxgp.linalg.normal import LOG_TWO_PI, normal_log_density
from jaxgp.parameters import Parameter, is_traced, known, namespace, non_negative, real

_SERIES_BELOW = 1e-4  # the first Taylor term that is left out is then below rounding


class Gaussian(Likelihood):
    """y = f(x) + ε, with independent ε ~ N(0, variance).

    One number is learned by a fit. A vector holds a known variance for each row.

    Example:
        >>> import numpy as np
        >>> from jaxgp import likelihoods
        >>> likelihoods.Gaussian(variance=0.25).noise(np.zeros((2, 1))).tolist()
        [0.25, 0.25]
    """

    log_concave: ClassVar[bool] = True
    variance: Parameter = non_negative(0.1)

    def row_fields(self) -> tuple[str, ...]:
        return ("variance",)

    def noise(self, X: SameArray) -> SameArray:
        """The (n,) noise variances at (n, d) sites."""
        self.check_rows(len(X))
        xp = namespace((self, X))
        return self._over_weights(xp.broadcast_to(xp.ravel(self.variance), (len(X),)))

    def _over_weights(self, noise: SameArray) -> SameArray:
        return noise if self.row_weights is None else noise / self.row_weights.reshape(-1)

    def averaged(self, count: Parameter) -> Self:
        return self.replace(variance=self.variance / count)

    def log_density(self, y: Array, f: Array) -> Array:
        (z, log_jacobian), deviation = self.transform(y), jnp.sqrt(self.variance)
        return normal_log_density(deviation, (z - f) / deviation) + log_jacobian

    def log_cdf(self, y: Array, f: Array) -> Array:
        return log_ndtr((self.transform(y)[0] - f) / jnp.sqrt(self.variance))

    def log_survival(self, y: Array, f: Array) -> Array:
        return log_ndtr((f - self.transform(y)[0]) / jnp.sqrt(self.variance))

    def distribution(self, f: NDArray) -> Distribution:
        return _Transformed(self, *np.broadcast_arrays(f, self.variance))

    def as_gaussian(self) -> Self:
        return self

    def check_sites(self, X: AnyArray, name: str = "X") -> None:
        self.check_domain(X, self.noise, name)

    def transform(self, y: AnyArray) -> tuple[AnyArray, AnyArray]:
        """The observations on the scale where the noise is Gaussian, and each log Jacobian."""
        return y, 0.0 * y

    def rough_latent(self, y: AnyArray) -> AnyArray:
        return self.transform(y)[0]

    def at_scale(self, variance: NDArray | float) -> Self:
        return self.replace(variance=np.full(np.shape(self.variance), np.mean(variance)))


class GaussianByOutput(Gaussian):
    """Gaussian noise with a learned variance for each output, named by the last input.

    Example:
        >>> import numpy as np
        >>> from jaxgp import likelihoods
        >>> likelihoods.GaussianByOutput([0.1, 0.5]).noise(np.array([[7.0, 1.0]])).tolist()
        [0.5]
    """

    def __check_init__(self) -> None:
        if np.ndim(self.variance) != 1:
            raise ValueError(f"Give a list of variances, one per output, not {self.variance}.")

    def row_fields(self) -> tuple[str, ...]:
        return ()

    def noise(self, X: SameArray) -> SameArray:
        return self._over_weights(for_output(self.variance, X))

    def at_scale(self, variance: NDArray | float) -> Self:
        return self.replace(variance=np.resize(variance, self.variance.shape))

    def domain(self) -> str:
        return f"an output from 0 to {len(self.variance) - 1} in the last column"


class LogNormal(Gaussian, LogLink):
    """log y = f(x) + ε, with ε ~ N(0, variance), for positive data.

    The likelihood includes the Jacobian, so it is a density of y and compares with others.

    Example:
        >>> from jaxgp import likelihoods
        >>> float(likelihoods.LogNormal(0.1).inverse(0.0))
        1.0
    """

    def check_response(self, y: AnyArray) -> None:
        self.require("positive data", y, lambda y: y <= 0)

    def transform(self, y: AnyArray) -> tuple[AnyArray, AnyArray]:
        z = namespace(y).log(y)
        return z, -z


class BoxCox(LogNormal):
    """((y / scale)^power - 1) / power = f(x) + ε, for positive data; `power` is learned.

    A fit that learns the power replaces a `scale` of 1 by the geometric mean of y, so that
    the results do not depend on its units. The likelihood includes the Jacobian.

    Example:
        >>> from jaxgp import likelihoods
        >>> float(likelihoods.BoxCox(power=0.5).inverse(2.0))
        4.0
    """

    power: Parameter = real(0.5)
    scale: Parameter = known(1.0)

    def __check_init__(self) -> None:
        if not is_traced(self.scale) and not self.scale > 0:
            raise ValueError(f"BoxCox.scale must be positive, but is {self.scale}.")

    def for_response(self, y: NDArray, learned: Collection[str]) -> Self:
        if "power" not in learned or self.scale != 1:
            return self
        return self.replace(scale=np.array(np.exp(np.log(y).mean())))

    def transform(self, y: AnyArray) -> tuple[AnyArray, AnyArray]:
        xp = namespace((self, y))
        logs = xp.log(y / self.scale)
        ratio = _over_argument(xp, xp.expm1, self.power * logs, (1 / 2, 1 / 6, 1 / 24))
        return logs * ratio, self.power * logs - xp.log(y)

    def inverse(self, z: SameArray) -> SameArray:
        xp = namespace((self, z))
        # Past the end of the transform's range lies zero, or for negative powers infinity.
        beyond = self.power * z <= -1
        z = xp.where(beyond, 0.0, z)
        logs = z * _over_argument(xp, xp.log1p, self.power * z, (-1 / 2, 1 / 3, -1 / 4))
        return xp.where(beyond, xp.where(self.power > 0, 0.0, xp.inf), self.scale * xp.exp(logs))


@dataclasses.dataclass
class _Transformed(Distribution):
    """That of y, whose transform is normal."""

    likelihood: Gaussian
    centre: NDArray
    variance: NDArray

    def stats(self) -> tuple[NDArray, NDArray]:
        moments = self.likelihood.moments(self.centre.ravel(), self.variance.ravel())
        mean, variance = np.reshape(moments, (2, *self.centre.shape))
        return mean, variance

    def cdf(self, y: ArrayLike) -> NDArray:
        from scipy.special import ndtr

        return ndtr(self._standardised(y)[0])

    def ppf(self, level: ArrayLike) -> NDArray:
        from scipy.special import ndtri

        return self.likelihood.inverse(self.centre + np.sqrt(self.variance) * ndtri(level))

    def log_density(self, y: ArrayLike) -> NDArray:
        z, log_jacobian = self._standardised(y)
        return log_jacobian - (z**2 + np.log(self.variance) + LOG_TWO_PI) / 2

    def _standardised(self, y: ArrayLike) -> tuple[NDArray, AnyArray]:
        possible = np.greater(y, self.likelihood.support().low)
        z, log_jacobian = self.likelihood.transform(np.where(possible, y, 1.0))
        return np.where(possible, (z - self.centre) / np.sqrt(self.variance), -np.inf), log_jacobian


def _over_argument(
    xp: ModuleType,
    function: Callable[[AnyArray], AnyArray],
    u: AnyArray,
    series: tuple[float, float, float],
) -> AnyArray:
    """function(u) / u, which tends to 1, with the given Taylor terms near zero."""
    small = xp.abs(u) < _SERIES_BELOW
    safe = xp.where(small, 1.0, u)
    return xp.where(
        small, 1 + u * (series[0] + u * (series[1] + u * series[2])), function(safe) / safe
    )
