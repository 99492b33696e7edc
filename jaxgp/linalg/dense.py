"""The Gaussian log density of a dense covariance matrix."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve, solve_triangular
from numpy.typing import NDArray

from jaxgp.linalg.platforms import on_buffers, with_cpu_lowering
from jaxgp.linalg.sets import normal_log_density


def cholesky(matrix: Array) -> Array:
    """The lower factor of a matrix that is symmetric already; NaN if it is not definite."""
    return jax.lax.linalg.cholesky(matrix, symmetrize_input=False)


def _folded_inverse(factor: Array) -> Array:
    """The upper triangle of (L Lᵀ)⁻¹, with zeros below."""
    return jnp.triu(cho_solve((factor, True), jnp.eye(len(factor), dtype=factor.dtype)))


def _folded_inverse_by_lapack(factor: Array) -> Array:
    # JAX does not wrap potri, which takes a third of the work of two triangular solves.
    def invert(upper: NDArray, _: NDArray) -> None:
        from scipy.linalg import get_lapack_funcs

        upper.T[...] = get_lapack_funcs("potri", [upper])(upper.T, lower=True, overwrite_c=True)[0]

    return on_buffers(invert, factor, factor.T, input_output_aliases={0: 0})


_upper_inverse = with_cpu_lowering(_folded_inverse, _folded_inverse_by_lapack)


def _from_factor(factor: Array, residual: Array) -> Array:
    whitened = solve_triangular(factor, residual, lower=True)
    return jnp.sum(normal_log_density(jnp.diag(factor), whitened))


@jax.custom_jvp
def log_density(matrix: Array, residual: Array) -> Array:
    """Log N(residual; 0, matrix)."""
    return _from_factor(cholesky(matrix), residual)


@log_density.defjvp
def _closed_form_derivative(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # The matrix's cotangent is (ααᵀ - K⁻¹) / 2, far cheaper than differentiating the factor.
    (matrix, residual), (matrix_dot, residual_dot) = primals, tangents
    factor = cholesky(matrix)
    weights, upper = cho_solve((factor, True), residual), _upper_inverse(factor)
    inverse = jnp.where(jnp.tri(len(matrix), dtype=bool), upper.T, upper)
    change = 0.5 * jnp.sum((jnp.outer(weights, weights) - inverse) * matrix_dot)
    return _from_factor(factor, residual), change - jnp.sum(weights * residual_dot)
