"""One small Cholesky factorisation per conditioning set, in plain JAX.

This is the definition: it runs on accelerators and gives every higher derivative.
A row of `sets` lists the members of one set, with the target last and -1 for absent
members. Sets are processed in chunks, so memory does not grow with their number.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from jaxgp.linalg.table import Radial

LOG_TWO_PI = math.log(2 * math.pi)


class Covariance(Protocol):
    """A pytree that scores pairs of points."""

    def __call__(self, x1: Array, x2: Array) -> Array:
        """The covariance of two points."""

    def radial_terms(self) -> tuple[Radial, ...] | None:
        """The same function as a sum of radial ones, if it is such a sum."""


class System(NamedTuple):
    """A covariance matrix, given implicitly, and its right-hand sides."""

    covariance: Covariance  # off the diagonal
    points: Array  # (n, d)
    diagonal: Array  # (n,)
    values: Array  # (n, columns)

    def take(self, members: Array) -> "System":
        """Gather the members' rows. Absent members get arbitrary, finite ones."""
        rows = jax.tree.map(lambda array: jnp.take(array, members, axis=0, mode="clip"), self[1:])
        return System(self.covariance, *rows)


ChunkFunction = Callable[[System, Array], Array]


def map_chunks(function: ChunkFunction, system: System, sets: Array, chunk: int) -> Array:
    """Apply `function(gathered system, members)` to chunks of sets, and join the results."""
    step = jax.checkpoint(
        lambda members: function(system.take(members), members), prevent_cse=False
    )
    results = jax.lax.map(step, _chunks(sets, chunk))
    return results.reshape(-1, *results.shape[2:])[: len(sets)]


def sum_chunks(
    function: ChunkFunction, active: System, frozen: System, sets: Array, chunk: int
) -> tuple[Array, System]:
    """Sum a scalar function over chunks, with its gradient in `active`, in one pass."""

    def step(totals: tuple[Array, System], members: Array) -> tuple[tuple[Array, System], None]:
        total, gradient = totals
        others = frozen.take(members)
        value, local = jax.value_and_grad(lambda own: function(eqx.combine(own, others), members))(
            active.take(members)
        )
        covariance = jax.tree.map(jnp.add, gradient.covariance, local.covariance)
        rows = jax.tree.map(
            lambda whole, part: whole.at[members].add(
                part, mode="drop", wrap_negative_indices=False
            ),
            gradient[1:],
            local[1:],
        )
        return (total + value, System(covariance, *rows)), None

    zero = jnp.zeros((), eqx.combine(active, frozen).points.dtype)
    start = zero, jax.tree.map(jnp.zeros_like, active)
    return jax.lax.scan(jax.checkpoint(step, prevent_cse=False), start, _chunks(sets, chunk))[0]


def _chunks(sets: Array, chunk: int) -> Array:
    padded = jnp.pad(sets, ((0, -len(sets) % chunk), (0, 0)), constant_values=-1)
    return padded.reshape(-1, chunk, sets.shape[1])


def whiten(system: System, sets: Array) -> Array:
    """Per set, the target's conditional standard deviation, then its whitened values."""

    def one_set(local: System, members: Array) -> Array:
        factor, whitened = _factorise(*_dense(local, members))
        return jnp.append(factor[-1, -1], whitened[-1])

    return map_chunks(_each_set(one_set), system, sets, _chunk_size(sets))


def log_density_and_gradient(active: System, frozen: System, sets: Array) -> tuple[Array, System]:
    """The sum of log p(target | other members), and its gradient in `active`."""

    def one_set(local: System, members: Array) -> Array:
        return jnp.where(members[-1] >= 0, _last_log_density(*_dense(local, members)), 0.0)

    def chunk_total(local: System, members: Array) -> Array:
        return _each_set(one_set)(local, members).sum()

    return sum_chunks(chunk_total, active, frozen, sets, _chunk_size(sets))


def _chunk_size(sets: Array) -> int:
    # A CPU wants a chunk in its cache, and an accelerator wants enough work to fill it.
    entries = 2**18 if jax.default_backend() == "cpu" else 2**25
    chunks = -(-sets.size * sets.shape[1] // entries)
    return -(-len(sets) // chunks)


def _each_set(function: ChunkFunction) -> ChunkFunction:
    def mapped(local: System, members: Array) -> Array:
        return jax.vmap(lambda rows, own: function(System(local.covariance, *rows), own))(
            local[1:], members
        )

    return mapped


def _dense(local: System, members: Array) -> tuple[Array, Array]:
    """One set's matrix and values, with identity rows and zeros for absent members."""
    present = members >= 0
    pairwise = jax.vmap(lambda a: jax.vmap(lambda b: local.covariance(a, b))(local.points))
    coupled = present[:, None] & present[None, :] & ~jnp.eye(len(members), dtype=bool)
    diagonal = jnp.diag(jnp.where(present, local.diagonal, 1.0))
    matrix = jnp.where(coupled, pairwise(local.points).astype(diagonal.dtype), diagonal)
    return matrix, jnp.where(present[:, None], local.values, 0.0)


def _factorise(matrix: Array, values: Array) -> tuple[Array, Array]:
    factor = jnp.linalg.cholesky(matrix)
    return factor, solve_triangular(factor, values, lower=True)


def normal_log_density(deviation: Array, whitened: Array) -> Array:
    """Log N(x; μ, σ²) from σ and (x - μ) / σ."""
    return -jnp.log(deviation) - 0.5 * (whitened**2 + LOG_TWO_PI)


@jax.custom_jvp
def _last_log_density(matrix: Array, values: Array) -> Array:
    factor, whitened = _factorise(matrix, values)
    return normal_log_density(factor[-1, -1], whitened[-1, 0])


@_last_log_density.defjvp
def _rank_one_derivative(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # Two triangular solves replace differentiating the factorisation (Guinness 2021).
    factor, whitened = _factorise(*primals)
    w = whitened[:, 0]
    last = jnp.zeros_like(w).at[-1].set(1.0)
    sides = jnp.column_stack([last, w[-1] * w - 0.5 * (1 + w[-1] ** 2) * last])
    u, v = solve_triangular(factor, sides, lower=True, trans="T").T
    change = jnp.sum(jnp.outer(u, v) * tangents[0]) - w[-1] * jnp.sum(u * tangents[1][:, 0])
    return normal_log_density(factor[-1, -1], w[-1]), change
