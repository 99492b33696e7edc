"""How observations arise from the latent function."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxgp.parameters import Component, Parameter, is_traced, known, namespace, non_negative, real

_HERMITE = np.polynomial.hermite_e.hermegauss(24)


class Gaussian(Component):
    """y = f(x) + ε, with independent ε ~ N(0, variance).

    One number is learned by a fit. A vector holds a known variance for each row.

    Example:
        >>> from jaxgp import likelihoods
        >>> likelihoods.Gaussian(variance=0.25).noise(2).tolist()
        [0.25, 0.25]
    """

    variance: Parameter = non_negative(0.1)

    @property
    def per_row(self) -> bool:
        """Whether each row has its own, known, variance."""
        return np.ndim(self.variance) > 0

    def known_fields(self) -> tuple[str, ...]:
        return super().known_fields() + (("variance",) if self.per_row else ())

    def check_rows(self, rows: int) -> None:
        """Raise unless the variance suits data with so many rows."""
        if np.shape(self.variance) not in ((), (rows,), (rows, 1)):
            raise ValueError(
                f"The noise variance has shape {np.shape(self.variance)}, "
                f"but the data have {rows} rows."
            )

    def noise(self, rows: int) -> Array:
        """The (rows,) noise variances."""
        self.check_rows(rows)
        return jnp.broadcast_to(jnp.ravel(self.variance), (rows,))

    def check_response(self, y: Any) -> None:
        """Raise if some observation is impossible."""

    def for_response(self, y: NDArray) -> Self:
        """The likelihood from which a fit to these observations should learn."""
        return self

    def transform(self, y: Any) -> tuple[Any, Any]:
        """The observations on the scale where the noise is Gaussian, and the log Jacobian."""
        return y, 0.0

    def inverse(self, z: Any) -> Any:
        """From the Gaussian scale back to that of the observations; it is increasing."""
        return z

    def moments(self, mean: Any, variance: Any) -> tuple[Any, Any]:
        """The mean and variance of `inverse(z)` for z ~ N(mean, variance)."""
        return mean, variance


class LogNormal(Gaussian):
    """log y = f(x) + ε, with ε ~ N(0, variance), for positive data.

    The likelihood includes the Jacobian, so it is a density of y and compares with others.

    Example:
        >>> from jaxgp import likelihoods
        >>> float(likelihoods.LogNormal(0.1).inverse(0.0))
        1.0
    """

    def check_response(self, y: Any) -> None:
        if not is_traced(y) and len(rows := np.flatnonzero(np.asarray(y) <= 0)):
            name, value = type(self).__name__, np.asarray(y)[rows[0]]
            raise ValueError(f"{name} needs positive data, but y is {value} in row {rows[0]}.")

    def transform(self, y: Any) -> tuple[Any, Any]:
        z = namespace(y).log(y)
        return z, -z.sum()

    def inverse(self, z: Any) -> Any:
        return namespace(z).exp(z)

    def moments(self, mean: Any, variance: Any) -> tuple[Any, Any]:
        average = self.inverse(mean + variance / 2)
        return average, average**2 * namespace(variance).expm1(variance)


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

    def for_response(self, y: NDArray) -> Self:
        return self.replace(scale=np.array(np.exp(np.log(y).mean()))) if self.scale == 1 else self

    def transform(self, y: Any) -> tuple[Any, Any]:
        xp = namespace((self, y))
        logs = xp.log(y / self.scale)
        ratio = _over_argument(xp, xp.expm1, self.power * logs, (1 / 2, 1 / 6, 1 / 24))
        return logs * ratio, xp.sum(self.power * logs - xp.log(y))

    def inverse(self, z: Any) -> Any:
        xp = namespace((self, z))
        # Past the end of the transform's range lies zero, or for negative powers infinity.
        beyond = self.power * z <= -1
        z = xp.where(beyond, 0.0, z)
        logs = z * _over_argument(xp, xp.log1p, self.power * z, (-1 / 2, 1 / 3, -1 / 4))
        return xp.where(beyond, xp.where(self.power > 0, 0.0, xp.inf), self.scale * xp.exp(logs))

    def moments(self, mean: Any, variance: Any) -> tuple[Any, Any]:
        xp = namespace((self, mean, variance))
        nodes, weights = (xp.asarray(part, mean.dtype)[None] for part in _HERMITE)
        values = self.inverse(mean[:, None] + xp.sqrt(variance)[:, None] * nodes)
        average = xp.sum(weights * values, axis=1) / weights.sum()
        centre = xp.where(xp.isfinite(average), average, 0.0)[:, None]
        return average, xp.sum(weights * (values - centre) ** 2, axis=1) / weights.sum()


def _over_argument(xp: Any, function: Any, u: Any, series: tuple[float, float, float]) -> Any:
    """function(u) / u, which tends to 1, with the given Taylor terms near zero."""
    small = abs(u) < 1e-4
    safe = xp.where(small, 1.0, u)
    return xp.where(
        small, 1 + u * (series[0] + u * (series[1] + u * series[2])), function(safe) / safe
    )
