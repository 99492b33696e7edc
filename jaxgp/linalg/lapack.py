"""Dense factorisations and solves, in the forms that the package needs."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxgp.linalg.varying import varying_alike


def cholesky(matrix: Array) -> Array:
    """The lower factor L of a matrix that is symmetric already; NaN if it is not definite."""
    return jax.lax.linalg.cholesky(matrix, symmetrize_input=False)


def solve_lower(factor: Array, right: Array, transposed: bool = False) -> Array:
    """L⁻¹ right, or L⁻ᵀ right, for a lower triangular (n, n) L and an (n,) or (n, c) right side."""
    dtype = jnp.result_type(factor, right)
    factor, columns = jnp.asarray(factor, dtype), jnp.asarray(right, dtype)
    factor, columns = varying_alike((factor, columns if right.ndim == 2 else columns[:, None]))
    solved = jax.lax.linalg.triangular_solve(
        factor, columns, left_side=True, lower=True, transpose_a=transposed
    )
    return solved.reshape(right.shape)


def cholesky_solve(factor: Array, right: Array) -> Array:
    """(L Lᵀ)⁻¹ right."""
    return solve_lower(factor, solve_lower(factor, right), transposed=True)


@jax.custom_jvp
def inverse_factor(matrix: Array) -> Array:
    """W = L⁻¹. Its derivative is -Φ(W dK Wᵀ) W, where Φ keeps the lower half."""
    return solve_lower(cholesky(matrix), jnp.eye(len(matrix), dtype=matrix.dtype))


@inverse_factor.defjvp
def _by_three_products(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = inverse_factor(*primals)
    whitened = jnp.linalg.multi_dot([inverse, *tangents, inverse.T], precision="highest")
    half = jnp.tril(whitened) - jnp.diag(jnp.diag(whitened)) / 2
    return inverse, -jnp.matmul(half, inverse, precision="highest")
