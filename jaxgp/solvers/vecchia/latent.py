"""Vecchia approximations that condition on latent values: NNGP, SGV and MRA.

General Vecchia (Katzfuss and Guinness 2021) splits each node's neighbours into those used through
their latent values f, and those used through their observations y = f + noise:

    p(f, y) ≈ Πᵢ p(fᵢ | f at i's latent neighbours, y at its others) p(yᵢ | fᵢ)

With every neighbour latent, that is the NNGP of Datta et al. (2016). This module finds the
conditionals, and `smoothing` integrates f out.
"""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxgp.geometry.graphs import depth_first, pair_slots, schedule
from jaxgp.kernels.base import embed
from jaxgp.linalg import deflated
from jaxgp.linalg.elimination import Pattern, Update, meeting_places
from jaxgp.linalg.sets import System
from jaxgp.linalg.stored import stored_jit
from jaxgp.linalg.triangular import Graph, weighted_sum
from jaxgp.parameters import namespace
from jaxgp.runtime.buckets import bucket, pad_rows
from jaxgp.runtime.platforms import for_cpu
from jaxgp.solvers.capabilities import AbsentRows, Residuals, Smoothing
from jaxgp.solvers.contract import Prior, cross_products, latent_jitter
from jaxgp.solvers.sites import Sites
from jaxgp.solvers.vecchia import smoothing
from jaxgp.solvers.vecchia.plan import Layout, VecchiaPlan, inverse_permutation
from jaxgp.solvers.vecchia.prediction import LatentPosterior, SparseConditioned
from jaxgp.solvers.vecchia.prediction_sets import Reach
from jaxgp.solvers.vecchia.steadying import steadying_jitter

LARGEST_FILLED = 500  # up to so many points, the posterior factor may fill in completely
_LARGEST_PAIR_TABLE = 2**33  # bytes
_PADDING = 512  # rows; an absent one costs a likelihood's whole quadrature
_ABSENT_VARIANCE = 1 / (4 * np.pi)  # as both latent and noise, it gives a zero a density of 1


class LatentPlan(VecchiaPlan, Smoothing, AbsentRows):
    """Each latent value conditions on some neighbours' latent values, and the others' data."""

    pattern: Pattern  # of the posterior factor
    latent: Array | None  # (n, m) which neighbours are latent; None if all are
    picks: Array | None  # (n, w) each parent's place in the set; None if the two agree
    regions: Any = None  # for MRA, the node whose chain a new point nearby inherits
    field: smoothing.Field | None = None  # in a prepared plan; its noise is the jitter
    update: Update | None = None  # in a factorised one

    @classmethod
    def of(
        cls, sites: Sites, layout: Layout, parents: NDArray, latent: NDArray, reach: Reach
    ) -> Self:
        """From each node's neighbours, and which of them are latent."""
        sets: Any = np.column_stack([parents, np.arange(len(parents), dtype=np.int32)])
        pattern, picks = _posterior_pattern(layout.order, parents, latent)
        mixed: Any = None if np.array_equal(latent, parents >= 0) else latent
        steps = schedule(sets, 1, layout.order)
        return cls(sites, layout, sets, steps, 1, reach, pattern, mixed, picks)

    @property
    def noise_is_additive(self) -> bool:
        return self.latent is None

    def prepared(self, prior: Prior, basis: Array | None = None) -> Self:
        """As in `Smoothing`. With an (n, k) basis Φ, the plan is for the kernel less ΦΦᵀ."""
        if not self.noise_is_additive:
            return self
        jitter = self._jitter(prior, basis)
        field = self._field(prior, prior.X[:, :1], basis, jitter)[0]
        return dataclasses.replace(self, field=field._replace(noise=jitter))

    def factorised(self, prior: Prior) -> Self:
        field = self._field(prior, prior.X[:, :1])[0]
        return dataclasses.replace(self, update=smoothing.Smoothed.of(self.pattern, field).update)

    def round_size(self, lasting: bool = False) -> int | None:
        rows = self.sites.shape[0]
        # A filled pattern's width is its size, and an accelerator needs the levels of its steps.
        return bucket(rows, _PADDING) if rows > LARGEST_FILLED and for_cpu() else None

    def extended(self, size: int) -> Self:
        def padded(array: Any, filler: int = -1) -> Any:
            return None if array is None else pad_rows(array, size, filler)

        # One node in each step has one shape, and this order serves the latent parents too.
        steps = padded(depth_first(np.ascontiguousarray(np.asarray(self.sets)[:, :-1]))[:, None])
        parents, slots = self.pattern.graph.parents, padded(self.pattern.slots)
        changes: dict[str, Any] = {
            "layout": self.layout.padded(size),
            "sets": padded(self.sets),
            "steps": steps,
            "pattern": Pattern(Graph(padded(parents), steps), slots, self.pattern.closed),
            "latent": padded(self.latent, 0),
            "picks": padded(self.picks, self.sets.shape[1] - 1),
            "regions": padded(self.regions),
        }
        sites = Sites((size, self.sites.shape[1]))
        return dataclasses.replace(self, sites=sites, **jax.device_put(changes))

    @property
    def _present(self) -> Array:
        """By node. Absent ones come last, as they do in the order."""
        return self.layout.order >= 0

    def smooth(self, prior: Prior, residual: Array, guess: Array) -> Array:
        rows, (field, shift, y) = self.layout.rows, self._field(prior, residual[:, None])
        guess = guess[rows, None] + self._share(prior, field) * (y - guess[rows, None])
        guess = jnp.where(self._present[:, None], guess, 0.0)
        mean = smoothing.posterior_mean(self.pattern, field, shift, y, guess, self.update)
        return self.without_jitter(prior, residual, mean, field)

    def without_jitter(
        self, prior: Prior, residual: Array, mean: Array, field: smoothing.Field | None = None
    ) -> Array:
        """The function's (n,) posterior mean by row, from the field's (n, 1) by node."""
        rows = self.layout.rows
        share = self._share(prior, field or self._field(prior, residual[:, None])[0])
        own = (mean - share * residual[rows, None]) / (1 - share)
        return jnp.zeros_like(residual).at[rows].set(own[:, 0])

    def _share(self, prior: Prior, field: smoothing.Field) -> Array:
        """The field includes its jitter, and so lies this much nearer the data."""
        return (1 - field.noise / prior.noise[self.layout.rows])[:, None]

    def field_for(self, prior: Prior) -> smoothing.Field:
        """By node, the field and its noise."""
        return self._field(prior, prior.X[:, :1])[0]

    def leave_one_out(self, prior: Prior, residual: Array) -> tuple[Array, Array]:
        form = Residuals if self.noise_is_additive else VecchiaPlan
        return form.leave_one_out(self, prior, residual)

    def log_density(self, prior: Prior, residual: Array) -> Array:
        return smoothing.log_density(
            self.pattern, *self._field(prior, residual[:, None]), self.update
        )

    def gram(self, prior: Prior, columns: Array) -> Array:
        field, *data = self._field(prior, columns)
        smoothed = smoothing.Smoothed.of(self.pattern, field)
        return cross_products(smoothed.least_squares(smoothed.right_side(*data)).residuals)

    def condition(self, prior: Prior, columns: Array) -> SparseConditioned:
        jitter = self._jitter(prior) if self.field is None else self.field.noise
        field, shift, y = self._field(prior, columns, jitter=jitter)
        smoothed = smoothing.Smoothed.of(self.pattern, field)
        mean = smoothed.least_squares(smoothed.right_side(shift, y)).mean
        prior = self.in_nodes(prior)
        own = LatentPosterior(smoothed, mean, jitter, self.layout.rows, self.regions)
        # Where latent values lean on nearby data, those data predict better than they do.
        extended = own if self.latent is None else None
        prior = prior.floored(self.factor_size)
        return SparseConditioned(prior, y, self.layout.order, self.reach, extended, own)

    def _jitter(self, prior: Prior, basis: Array | None = None) -> Array:
        """By node, the part of the noise to count as latent."""
        kernel, points = embed(prior.kernel, prior.X[self.layout.rows])
        variances, noise = kernel.diagonal(points), prior.noise[self.layout.rows]
        jitter = latent_jitter(variances, noise, self.factor_size)
        # A basis may leave no variance at all.
        jitter = jnp.where(jitter > 0, jitter, jnp.finfo(noise.dtype).eps * noise)
        if self.pattern.closed:
            return jitter
        basis = points[:, :0] if basis is None else basis[self.layout.rows]
        system = System(kernel, points, variances + jitter, basis)
        screens, noise = prior.kernel.screens(), jnp.maximum(noise, jitter)
        wanted = steadying_jitter(screens, system, self.sets, self.layout.order, noise)
        return jnp.maximum(jitter, wanted)

    def _field(
        self, prior: Prior, columns: Array, basis: Array | None = None, jitter: Array | None = None
    ) -> tuple[smoothing.Field, Array, Array]:
        """By node: the field, what observed neighbours add to its means, and the data."""
        present, sets = self._present, self.sets
        y = jnp.where(present[:, None], columns[self.layout.rows], 0.0)
        if self.field is not None:
            noise = prior.noise[self.layout.rows]
            noise = jnp.maximum(noise - self.field.noise, noise / 2)
            noise = jnp.where(present, noise, _ABSENT_VARIANCE)
            return self.field._replace(noise=noise), jnp.zeros_like(y), y
        jitter, prior = self._jitter(prior) if jitter is None else jitter, self.in_nodes(prior)
        kernel, points = embed(prior.kernel, prior.X)
        variances = kernel.diagonal(points)
        noise = Prior(kernel, points, prior.noise - jitter).floored(self.factor_size).noise
        diagonal = variances + jitter
        if self.latent is not None:
            # A second copy of the points, with noise, stands for the observations.
            observed = jnp.pad(~self.latent, ((0, 0), (0, 1))) & (sets >= 0)
            sets = jnp.where(observed, sets + len(y), sets)
            points, diagonal = (
                jnp.concatenate([points, points]),
                jnp.append(diagonal, diagonal + noise),
            )
        basis = points[:, :0] if basis is None else basis[self.layout.rows]
        system = System(kernel, points, diagonal, basis)
        weights, deviations = deflated.regress(system, basis.shape[1], sets)
        shift = jnp.zeros_like(y)
        if self.latent is not None:
            shift = weighted_sum(self.sets[:, :-1], jnp.where(self.latent, 0.0, weights), y)
        if self.picks is not None:
            weights = jnp.take_along_axis(
                jnp.pad(weights, ((0, 0), (0, 1))), self.picks.astype(np.int32), axis=1
            )
        variances, noise = (
            jnp.where(present, own, _ABSENT_VARIANCE) for own in (deviations**2, noise)
        )
        return smoothing.Field(weights, variances, noise), shift, y


@stored_jit
def on_sets_of(plan: VecchiaPlan) -> LatentPlan:
    """Latent conditioning on another plan's sets. It needs nothing of the host."""
    (parents, steps), order = plan.graph(), plan.layout.order
    _pair_count(*parents.shape)
    nodes = jnp.arange(len(order), dtype=np.int32)
    positions = jnp.zeros_like(nodes).at[order].set(nodes)
    ranks = jnp.sort(jnp.where(parents < 0, len(order), positions[parents]), axis=1)
    parents = jnp.append(order, -1)[ranks].astype(np.int32)
    if parents.size and len(order) <= LARGEST_FILLED:
        pattern, picks = _filled_pattern(order, parents)
    else:
        pattern, picks = Pattern(Graph(parents, steps), meeting_places(parents), False), None
    sets = jnp.column_stack([parents, nodes])
    return LatentPlan(plan.sites, plan.layout, sets, steps, 1, plan.reach, pattern, None, picks)


def _filled_pattern(order: Any, latent_parents: Any) -> tuple[Pattern, Any]:
    """The pattern in which each node is linked to all earlier ones, and its `picks`."""
    xp, (rows, count) = namespace((order, latent_parents)), latent_parents.shape
    earlier = xp.arange(rows - 1)[None] < xp.argsort(order)[:, None]
    matches = latent_parents[:, None, :] == order[None, :-1, None]
    picks = xp.where(matches.any(axis=2), matches.argmax(axis=2), count)
    graph = Graph(xp.where(earlier, order[None, :-1], -1), order[:, None])
    return Pattern(graph, None, True), picks.astype(np.min_scalar_type(count))


def _pair_count(rows: int, width: int) -> int:
    """How many pairs each node's latent parents make, having checked that all can be stored."""
    pairs = width * (width - 1) // 2
    if rows * pairs > _LARGEST_PAIR_TABLE:
        raise ValueError(
            f"Latent conditioning needs over {rows * pairs / 2**30:,.0f} GiB for {rows:,} points "
            f"with {width} latent neighbours. Use fewer, or with Gaussian noise 'response'."
        )
    return pairs


def _posterior_pattern(order: NDArray, parents: NDArray, latent: NDArray) -> tuple[Pattern, Any]:
    """The pattern of the posterior factor, and the `picks` of a `LatentPlan`."""
    rows, count = parents.shape
    positions = np.append(inverse_permutation(order), np.int32(rows))
    ranks = np.where(latent, positions[parents], rows)
    picks = np.argsort(ranks, axis=1, kind="stable")[:, : latent.sum(axis=1).max()]
    picks = np.where(np.take_along_axis(latent, picks, axis=1), picks, count)
    linked = np.take_along_axis(
        np.pad(parents, ((0, 0), (0, 1)), constant_values=-1), picks, axis=1
    )

    slots: Any = np.full((rows, _pair_count(*linked.shape)), -1, np.min_scalar_type(-count - 1))
    closed = pair_slots(linked, slots)
    if not closed and rows <= LARGEST_FILLED:
        return _filled_pattern(order, np.where(latent, parents, -1))
    steps = schedule(np.column_stack([linked, np.arange(rows, dtype=np.int32)]), 1, order)
    return Pattern(Graph(linked, steps), slots, closed), picks.astype(np.min_scalar_type(count))
