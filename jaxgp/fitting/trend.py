"""The coefficients that a fit solves for by generalised least squares."""

import functools
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxgp.fitting.data import Data
from jaxgp.kernels.outputs import has_outputs
from jaxgp.linalg.stored import stored_jit
from jaxgp.model import GP
from jaxgp.parameters import Leaf, Rebuild, cast, leaves
from jaxgp.runtime.buckets import by_rows

_COLLINEAR = 1e-11  # of a column's norm; a smaller pivot leaves its coefficient few digits
_ROUNDING = 1e-28  # of the mean square of the data; smaller squared residuals are only rounding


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
    variances_by_output: NDArray
    exact: bool  # whether it leaves nothing but rounding

    @classmethod
    def of(cls, model: GP, solved: list[Leaf], data: Data) -> "Trend":
        """Set up the regression for the `solved` leaves of the model."""
        rebuild = Rebuild.of(model, solved, {})
        columns, offset = by_rows(
            functools.partial(_design, cast(in_mean(model, solved), float)), data.X
        )
        design = np.column_stack([columns, data.covariates])
        basis, triangle = np.linalg.qr(design)
        labels = [label for leaf in solved for label in leaf.labels()] + data.covariate_labels
        pivots = np.pad(np.abs(np.diag(triangle)), (0, len(labels) - len(triangle)))
        if len(redundant := np.flatnonzero(pivots <= _COLLINEAR * np.linalg.norm(design, axis=0))):
            raise ValueError(
                f"{labels[redundant[0]]} cannot be estimated: on these {len(design)} rows it is "
                f"collinear with {', '.join(labels[: redundant[0]]) or 'zero'}."
            )
        z = model.likelihood.rough_latent(data.y)
        if z is None:  # nothing is known of the link, so start from the model's own mean
            ordinary = triangle @ np.append(rebuild.join(model), 0 * data.covariates[0])
            return cls(rebuild, basis, triangle, ordinary, 1.0, np.ones(1), False)
        offset = offset + data.known_term
        ordinary = (z - offset) @ basis
        squares, size = (z - offset - basis @ ordinary) ** 2, float(np.mean(z**2))
        exact = bool(squares.mean() <= _ROUNDING * size)
        variance = (size or 1.0) if exact else float(squares.mean())
        by_output = np.array([variance])
        if has_outputs(model.kernel) and not exact:
            outputs = np.unique(data.X[:, -1], return_inverse=True)[1]
            by_output = np.bincount(outputs, squares) / np.bincount(outputs)
            by_output = np.where(by_output > _ROUNDING * size, by_output, variance)
        return cls(rebuild, basis, triangle, ordinary, variance, by_output, exact)

    def solution(self, step: NDArray, covariance: NDArray) -> tuple[NDArray, NDArray]:
        """The coefficients and a square root of their covariance, from those in the basis."""
        back = np.linalg.inv(self.triangle)
        values, vectors = np.linalg.eigh(covariance)
        return back @ (self.ordinary + step), back @ vectors * np.sqrt(np.maximum(values, 0))


def in_mean(model: GP, solved: list[Leaf]) -> Rebuild:
    """The map from the coefficients that are solved for to the model's mean."""
    paths = [leaf.path.removeprefix("mean.") for leaf in solved]
    return Rebuild.of(model.mean, [leaf for leaf in leaves(model.mean) if leaf.path in paths], {})


@stored_jit
def _design(rebuild: Rebuild, X: Array) -> tuple[Array, Array]:
    def mean(coefficients: Array) -> tuple[Array, ...]:
        return (rebuild(coefficients).vector(X),) * 2

    return jax.jacfwd(mean, has_aux=True)(jax.numpy.zeros(len(rebuild.low)))
