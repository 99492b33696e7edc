"""One small Cholesky factorisation per conditioning set, in plain JAX (Guinness 2021).

With a set's covariance S = L Lᵀ, its values r, and w = L⁻¹r,

    log p(member k | earlier members) = -log Lₖₖ - wₖ² / 2 - log(2π) / 2

and the last member's regression weights are the other entries of -Lₖₖ L⁻ᵀeₖ.

This is the definition: it runs on accelerators and gives every higher derivative.
A row of `sets` lists the members of one set, with -1 for absent ones. The last `targets`
members each condition on all the members before them. Sets are processed in chunks, so
working memory does not grow with their number.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxgp.linalg.chunks import entries_per_chunk, scatter_add
from jaxgp.linalg.lapack import cholesky, solve_lower
from jaxgp.linalg.normal import LOG_TWO_PI, normal_log_density
from jaxgp.linalg.radial import Terms
from jaxgp.linalg.semidefinite import matmul
from jaxgp.linalg.varying import varying_like
from jaxgp.runtime.platforms import for_cpu

WEIGHTS = 0  # in place of a number of targets: ask for the last member's regression weights


class Covariance(Protocol):
    """A pytree that scores pairs of points."""

    def __call__(self, x1: Array, x2: Array) -> Array:
        """The covariance of two points."""

    def radial_terms(self) -> Terms | None:
        """The same function as a sum of products of radial ones, if it is such a sum."""


class System(NamedTuple):
    """A covariance matrix, given implicitly, and its right-hand sides."""

    covariance: Covariance  # off the diagonal
    points: Array  # (n, d)
    diagonal: Array  # (n,)
    values: Array  # (n, columns)

    @property
    def by_row(self) -> tuple[Array, Array, Array]:
        """The fields that have a row for each point."""
        return self.points, self.diagonal, self.values

    def take(self, members: Array) -> "System":
        """Gather the members' rows. Absent members get arbitrary, finite ones."""
        rows = jax.tree.map(
            lambda array: jnp.take(array, members, axis=0, mode="clip"), self.by_row
        )
        return System(self.covariance, *rows)


_Totals = tuple[Array, System]  # a sum and its gradient


def map_chunks(function: Callable[..., Array], system: System, sets: Array, chunk: int) -> Array:
    """Apply `function(gathered system, members)` to chunks of sets, and join the results."""
    step = jax.checkpoint(
        lambda members: function(system.take(members), members), prevent_cse=False
    )
    chunks = _chunks(sets, chunk, -1)

    def unless_repeated(last: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        members, repeated = inputs
        result = _unless(repeated, lambda: last, lambda: step(members))
        return result, result

    # Every chunk of padding gives the same result as the first.
    repeats = jnp.append(False, _is_padding(chunks)[:-1])
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, chunks[0]))
    results = jax.lax.scan(unless_repeated, varying_like(blank, system, sets), (chunks, repeats))[1]
    return results.reshape(-1, *results.shape[2:])[: len(sets)]


def sum_chunks(
    function: Callable[..., Array],
    active: System,
    frozen: System,
    sets: Array,
    seeds: Array,
    chunk: int,
) -> tuple[Array, System]:
    """Sum `function(gathered system, members, seeds)`, with its gradient in `active`."""

    def step(totals: _Totals, inputs: tuple[Array, Array]) -> tuple[_Totals, None]:
        (total, gradient), (members, _) = totals, inputs
        others = frozen.take(members)
        both = jax.value_and_grad(lambda own: function(eqx.combine(own, others), *inputs))
        value, local = both(active.take(members))
        covariance = jax.tree.map(jnp.add, gradient.covariance, local.covariance)
        rows = jax.tree.map(
            lambda whole, part: scatter_add(whole, members, part), gradient.by_row, local.by_row
        )
        return (total + value, System(covariance, *rows)), None

    start = jnp.zeros((), seeds.dtype), jax.tree.map(jnp.zeros_like, active)
    inputs = _chunks(sets, chunk, -1), _chunks(seeds, chunk, 0)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def unless_padding(totals: _Totals, inputs: tuple[Array, Array]) -> tuple[_Totals, None]:
        return _unless(_is_padding(inputs[0]), lambda: (totals, None), lambda: step(totals, inputs))

    return jax.lax.scan(unless_padding, varying_like(start, sets), inputs)[0]


def _unless[T](needless: Array, instead: Callable[[], T], work: Callable[[], T]) -> T:
    """Skip needless work on a CPU. An accelerator would wait for the host to choose."""
    return jax.lax.cond(needless, instead, work) if for_cpu() else work()


def _is_padding(chunks: Array) -> Array:
    return jnp.all(chunks[..., 0, :] < 0, axis=-1)


def _chunks(rows: Array, chunk: int, filler: int) -> Array:
    padded = jnp.pad(rows, ((0, -len(rows) % chunk), (0, 0)), constant_values=filler)
    return padded.reshape(len(padded) // chunk, chunk, rows.shape[1])


def forward(system: System, sets: Array, targets: int) -> Array:
    """A row for each set.

    It holds, target by target, the conditional standard deviation and the whitened values.
    For `WEIGHTS` it holds the last member's weights on the others, then that deviation.
    """

    def one_set(local: System, members: Array) -> Array:
        matrix, values = set_system(local, members)
        if targets == WEIGHTS:
            return last_weights(matrix)
        factor, whitened = _factorise(matrix, values)
        return jnp.column_stack([jnp.diag(factor), whitened])[-targets:].ravel()

    return map_chunks(each_set(one_set), system, sets, _chunk_size(sets))


def backward(
    active: System, frozen: System, sets: Array, targets: int, seeds: Array
) -> tuple[Array, System]:
    """The sum of log p(target | earlier members), and its gradient in `active`.

    For `WEIGHTS` the sum is that of `seeds * forward(...)`; otherwise `seeds` has no columns.
    """

    def one_set(local: System, members: Array, seed: Array) -> Array:
        matrix, values = set_system(local, members)
        if targets == WEIGHTS:
            return jnp.sum(seed * last_weights(matrix))
        absent = jnp.sum(members[-targets:] < 0, dtype=matrix.dtype)
        return _log_density(targets, matrix, values) + 0.5 * LOG_TWO_PI * absent

    def chunk_total(local: System, members: Array, seeds: Array) -> Array:
        return each_set(one_set)(local, members, seeds).sum()

    return sum_chunks(chunk_total, active, frozen, sets, seeds, _chunk_size(sets))


def information(
    system_at: Callable[[Array], System], theta: Array, sets: Array, targets: int
) -> Array:
    """The (p, p) Fisher information of the summed log density, in one pass (Guinness 2021)."""
    arrays, static = eqx.partition(system_at(theta), eqx.is_inexact_array)
    slopes = jax.vmap(
        lambda direction: jax.jvp(
            lambda theta: eqx.filter(system_at(theta), eqx.is_inexact_array), (theta,), (direction,)
        )[1]
    )(varying_like(jnp.eye(len(theta), dtype=theta.dtype), theta))

    def one_set(members: Array) -> Array:
        def matrix_of(local: System) -> Array:
            return set_system(eqx.combine(local, static), members)[0]

        matrix, derivative = jax.linearize(matrix_of, arrays.take(members))
        changes = jax.vmap(lambda slope: derivative(slope.take(members)))(slopes)
        factor, last = cholesky(matrix), _last_columns(matrix, targets)
        pushed = matmul(changes, _solve_transposed(factor, last))
        a = jax.vmap(functools.partial(solve_lower, factor))(pushed)
        weighted = a * (jnp.cumsum(last[::-1], axis=0)[::-1] - last / 2)[None]
        return matmul(a.reshape(len(a), -1), weighted.reshape(len(a), -1).T)

    chunks = _chunks(sets, max(1, _chunk_size(sets) // len(theta)), -1)
    return jax.lax.map(lambda chunk: jax.vmap(one_set)(chunk).sum(axis=0), chunks).sum(axis=0)


def _chunk_size(sets: Array) -> int:
    chunks = -(-sets.size * sets.shape[1] // entries_per_chunk())
    return -(-len(sets) // chunks)


def each_set(function: Callable[..., Array]) -> Callable[..., Array]:
    """A function of one gathered set, as one of a chunk of them."""

    def mapped(local: System, *others: Array) -> Array:
        return jax.vmap(lambda rows, *own: function(System(local.covariance, *rows), *own))(
            local.by_row, *others
        )

    return mapped


def set_system(local: System, members: Array) -> tuple[Array, Array]:
    """One set's matrix and values, with identity rows and zeros for absent members."""
    present = members >= 0
    pairwise = jax.vmap(lambda a: jax.vmap(lambda b: local.covariance(a, b))(local.points))
    coupled = present[:, None] & present[None, :] & ~jnp.eye(len(members), dtype=bool)
    diagonal = jnp.diag(jnp.where(present, local.diagonal, 1.0))
    matrix = jnp.where(coupled, pairwise(local.points).astype(diagonal.dtype), diagonal)
    return matrix, jnp.where(present[:, None], local.values, 0.0)


def _factorise(matrix: Array, values: Array) -> tuple[Array, Array]:
    factor = cholesky(matrix)
    return factor, solve_lower(factor, values)


def _solve_transposed(factor: Array, right: Array) -> Array:
    return solve_lower(factor, right, transposed=True)


def _last_columns(matrix: Array, count: int) -> Array:
    return jnp.eye(len(matrix), count, k=count - len(matrix), dtype=matrix.dtype)


def _targets_total(targets: int, factor: Array, whitened: Array) -> Array:
    return normal_log_density(jnp.diag(factor), whitened[:, 0])[-targets:].sum()


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _log_density(targets: int, matrix: Array, values: Array) -> Array:
    return _targets_total(targets, *_factorise(matrix, values))


@_log_density.defjvp
def _low_rank_derivative(
    targets: int, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    # Triangular solves replace differentiating the factorisation (Guinness 2021).
    factor, w = _factorise(*primals)
    last = _last_columns(factor, targets)
    own = jnp.sum(last, axis=1, keepdims=True)
    solved = _solve_transposed(factor, jnp.hstack([last, own * w, (2 - own) * w]))
    u, shift, middle = solved[:, :-2], solved[:, -2:-1], solved[:, -1:]
    change = jnp.sum((shift * middle.T - matmul(u, u.T)) * tangents[0]) / 2
    return _targets_total(targets, factor, w), change - jnp.sum(shift * tangents[1])


def _regression(matrix: Array) -> tuple[Array, Array]:
    factor = cholesky(matrix)
    return factor, factor[-1, -1] * _solve_transposed(factor, _last_columns(matrix, 1))[:, 0]


@jax.custom_jvp
def last_weights(matrix: Array) -> Array:
    """The last member's weights on the others, then its conditional standard deviation."""
    factor, contrast = _regression(matrix)
    return jnp.append(-contrast[:-1], factor[-1, -1])


@last_weights.defjvp
def _rank_one_derivative(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    factor, contrast = _regression(*primals)
    pushed = jnp.sum(tangents[0] * contrast[None], axis=1)
    whitened = solve_lower(factor, pushed)
    weights = _solve_transposed(factor, whitened * (jnp.arange(len(factor)) < len(factor) - 1))
    return last_weights(*primals), jnp.append(weights[:-1], whitened[-1] / 2)
