"""The functions of `linalg.sets`, with the factor step handed to Numba.

Radial covariances travel as coordinates and tables, in one call for all sets. Any
other covariance is evaluated by XLA, a cache-sized chunk of sets at a time.
"""

from collections.abc import Callable
from typing import Any, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.buffer_callback import buffer_callback
from numpy.typing import NDArray

from jaxgp.linalg.cpu import packed, tabulated
from jaxgp.linalg.cpu.lanes import LANES
from jaxgp.linalg.sets import Covariance, System, map_chunks, sum_chunks
from jaxgp.linalg.table import tabulate
from jaxgp.native import CORES, in_parallel

_PAIRS_PER_CORE = 2**16
_SETS_PER_THREAD = 256
_GROUPS_PER_THREAD = 32
_GRADIENT_BYTES = 2**31  # each thread sums into its own copy of the rows


def whiten(system: System, sets: Array) -> Array:
    """As `linalg.sets.whiten`."""
    if system.covariance.radial_terms() is None:
        return map_chunks(_whiten_chunk, system, sets, _chunk_size(sets))
    (rows, tables), edges = _tabulate(system)
    result = jax.ShapeDtypeStruct((len(sets), 1 + system.values.shape[1]), rows.dtype)
    return _call(_run_whiten_sets, result, sets, rows, edges, tables)


def log_density_and_gradient(active: System, frozen: System, sets: Array) -> tuple[Array, System]:
    """As `linalg.sets.log_density_and_gradient`."""
    terms = eqx.combine(active, frozen).covariance.radial_terms()
    if terms is None:
        return sum_chunks(_chunk_log_density, active, frozen, sets, _chunk_size(sets))
    moving = active.points is not None or any(term.features is not None for term in terms)

    def tabulated_system(own: System) -> tuple[tuple[Array, Array], NDArray]:
        return _tabulate(eqx.combine(own, frozen))

    (rows, tables), pull_back, edges = cast(Any, jax.vjp)(tabulated_system, active, has_aux=True)
    results = jax.ShapeDtypeStruct((), rows.dtype), rows, tables
    total, *cotangents = _call(_run_differentiate_sets, results, sets, rows, edges, tables, moving)
    return total, pull_back(tuple(cotangents))[0]


def _call(function: Callable[..., None], results: Any, *arguments: Any, **options: Any) -> Any:
    """Run `function(results, *arguments)` on NumPy views of XLA's own buffers."""

    def on_buffers(context: Any, *buffers: Any) -> None:
        function(*jax.tree.map(np.asarray, buffers))

    return buffer_callback(on_buffers, results, vmap_method="sequential", **options)(*arguments)


def _double(array: NDArray) -> NDArray:
    # Computing float32 problems in float64 means that Numba compiles each loop once.
    return np.asarray(array, np.float64)


def _tabulate(system: System) -> tuple[tuple[Array, Array], NDArray]:
    terms = system.covariance.radial_terms() or ()
    coordinates, tables = zip(*(tabulate(term, system.points) for term in terms), strict=True)
    rows = jnp.column_stack([*coordinates, system.diagonal, system.values])
    edges = np.cumsum([0, *(part.shape[1] for part in coordinates)], dtype=np.int32)
    return (rows, jnp.stack(tables)), edges


def _run_whiten_sets(
    out: NDArray, sets: NDArray, rows: NDArray, edges: NDArray, tables: NDArray
) -> None:
    shared = _double(rows), edges, _double(tables)

    def share(start: int, stop: int) -> None:
        out[start:stop] = tabulated.whiten_sets(sets[start:stop], *shared)

    in_parallel(share, len(sets), _SETS_PER_THREAD)


def _run_differentiate_sets(
    outs: tuple[NDArray, ...],
    sets: NDArray,
    rows: NDArray,
    edges: NDArray,
    tables: NDArray,
    moving: NDArray,
) -> None:
    shared = _double(rows), edges, _double(tables), bool(moving)
    grain = max(_SETS_PER_THREAD, len(sets) * shared[0].nbytes // _GRADIENT_BYTES // 2)
    shares = in_parallel(
        lambda start, stop: tabulated.differentiate_sets(sets[start:stop], *shared),
        len(sets),
        grain,
    )
    for out, (first, *others) in zip(outs, zip(*shares, strict=True), strict=True):
        for other in others:
            first += other
        out[...] = np.reshape(first, out.shape)


def _chunk_size(sets: Array) -> int:
    pairs = sets.shape[1] * (sets.shape[1] - 1) // 2 + 1
    wanted = min(len(sets), CORES * _PAIRS_PER_CORE // pairs)
    return max(1, -(-wanted // LANES)) * LANES


def _lanes_last(array: Array) -> Array:
    return jnp.swapaxes(array.reshape(-1, LANES, array.shape[1]), 1, 2)


def _pack(local: System, members: Array) -> tuple[Array, Array, Array]:
    """Lay a chunk out as `packed` wants it."""
    inputs = [_lanes_last(column) for column in jnp.moveaxis(local.points, -1, 0)]
    ends = np.tril_indices(members.shape[1], -1)
    first, second = (jnp.stack([column[:, end].ravel() for column in inputs]) for end in ends)
    pairs = _along_pairs(local.covariance, *jax.lax.optimization_barrier((first, second)))
    pairs = pairs.reshape(len(members) // LANES, len(ends[0]), LANES)
    own = jnp.concatenate([local.diagonal, *jnp.moveaxis(local.values, -1, 0)], axis=1)
    return _lanes_last(members), pairs.astype(own.dtype), _lanes_last(own)


def _along_pairs(covariance: Covariance, first: Array, second: Array) -> Array:
    """Score the columns of two (d, pairs) arrays."""
    # `vmap` keeps the pairs on the last axis, where XLA vectorises them, only if
    # per-input parameters are batched in the same way.
    per_input, others = eqx.partition(covariance, lambda leaf: np.shape(leaf) == first.shape[:1])
    spread = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf[:, None], first.shape), per_input)
    return jax.vmap(lambda own, a, b: eqx.combine(own, others)(a, b), 1)(spread, first, second)


def _whiten_chunk(local: System, members: Array) -> Array:
    shape = len(members) // LANES, 1 + local.values.shape[-1], LANES
    result = jax.ShapeDtypeStruct(shape, local.values.dtype)
    whitened = _call(_run_whiten_groups, result, *_pack(local, members))
    return jnp.swapaxes(whitened, 1, 2).reshape(len(members), -1)


def _run_whiten_groups(out: NDArray, members: NDArray, pairs: NDArray, own: NDArray) -> None:
    def share(start: int, stop: int) -> None:
        part = slice(start, stop)
        out[part] = packed.whiten_groups(members[part], _double(pairs[part]), _double(own[part]))

    in_parallel(share, len(members), _GROUPS_PER_THREAD)


def _chunk_log_density(local: System, members: Array) -> Array:
    return _packed_log_density(*_pack(local, members))


@jax.custom_vjp
def _packed_log_density(members: Array, pairs: Array, own: Array) -> Array:
    return _differentiate_groups(members, pairs, own)[0]


def _differentiate_groups(members: Array, pairs: Array, own: Array) -> tuple[Array, Any]:
    results = jax.ShapeDtypeStruct((), own.dtype), pairs, own
    total, *cotangents = _call(
        _run_differentiate_groups, results, members, pairs, own, input_output_aliases={1: 1, 2: 2}
    )
    return total, cotangents


_packed_log_density.defvjp(
    _differentiate_groups, lambda cotangents, scale: (None, *(scale * part for part in cotangents))
)


def _run_differentiate_groups(outs: tuple[NDArray, ...], members: NDArray, *_: NDArray) -> None:
    total, pairs, own = outs  # the last two arrive holding the inputs that they alias

    def share(start: int, stop: int) -> float:
        part = slice(start, stop)
        arrays = _double(pairs[part]), _double(own[part])
        value = packed.differentiate_groups(members[part], *arrays)
        pairs[part], own[part] = arrays
        return value

    total[...] = sum(in_parallel(share, len(members), _GROUPS_PER_THREAD))
