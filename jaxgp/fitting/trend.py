"""The coefficients that a fit solves for by generalised least squares."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxgp.fitting.data import Data
from jaxgp.model import GP
from jaxgp.parameters import Leaf, Rebuild, cast

_COLLINEAR = 1e-11


class Trend(NamedTuple):
    """The regression on the mean's free coefficients, then the covariates.

    Solvers see an orthonormal basis and the ordinary least-squares residual, so that
    offsets and units in the data cost no precision.
    """

    rebuild: Rebuild  # from the mean's coefficients to a model
    basis: NDArray  # (n, p)
    triangle: NDArray  # (p, p): the design is basis @ triangle
    ordinary: NDArray  # (p,) the least-squares solution in the basis
    variance: float  # of what the least-squares fit leaves, or failing that of y
    exact: bool  # whether it leaves nothing but rounding

    @classmethod
    def of(cls, model: GP, solved: list[Leaf], data: Data) -> "Trend":
        """Set up the regression for the `solved` leaves of the model."""
        rebuild = Rebuild.of(model, solved, {})
        columns, offset = jax.device_get(_design(cast(rebuild, np.float64), data.X))
        design = np.column_stack([columns, data.covariates])
        basis, triangle = np.linalg.qr(design)
        labels = [label for leaf in solved for label in leaf.labels()] + data.covariate_labels
        pivots = np.pad(np.abs(np.diag(triangle)), (0, len(labels) - len(triangle)))
        if len(redundant := np.flatnonzero(pivots <= _COLLINEAR * np.linalg.norm(design, axis=0))):
            raise ValueError(
                f"{labels[redundant[0]]} cannot be estimated: on these {len(design)} rows it is "
                f"collinear with {', '.join(labels[: redundant[0]]) or 'zero'}."
            )
        z = model.likelihood.transform(data.y)[0]
        ordinary = (z - offset) @ basis
        variance, size = float(np.mean((z - offset - basis @ ordinary) ** 2)), float(np.mean(z**2))
        exact = variance <= 1e-28 * size
        return cls(rebuild, basis, triangle, ordinary, (size or 1.0) if exact else variance, exact)

    def solution(self, step: NDArray, information: NDArray) -> tuple[NDArray, NDArray]:
        """The coefficients and their covariance, from a solver's result in the basis."""
        back = np.linalg.inv(self.triangle)
        return back @ (self.ordinary + step), back @ np.linalg.solve(information, back.T)


@eqx.filter_jit
def _design(rebuild: Rebuild, X: Any) -> tuple[Array, Array]:
    def mean(coefficients: Array) -> Any:
        return (rebuild(coefficients).mean.vector(X),) * 2

    return jax.jacfwd(mean, has_aux=True)(jax.numpy.zeros(len(rebuild.low)))
