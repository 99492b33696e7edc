"""How observations arise from the latent function."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.parameters import Component, Parameter, non_negative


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
        return ("variance",) if self.per_row else ()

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
