"""Terms of finite rank, which leave the kernel and join the basis exactly.

An `Effect` with p loadings and q levels is p q columns of the basis. A row has its loadings in
the p columns of its own level, and zeros in the others.
"""

import math
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef
from numpy.typing import NDArray

from jaxgp.kernels import Kernel, Linear, Product, Sum, White
from jaxgp.kernels.algebra import side_by_side, terms_of
from jaxgp.kernels.base import Effect, Embedded
from jaxgp.linalg.radial import Radial, Terms
from jaxgp.linalg.rows import Rows
from jaxgp.linalg.stored import stored_jit
from jaxgp.linalg.varying import varying_like
from jaxgp.parameters import cast
from jaxgp.runtime.buckets import bucket, by_rows
from jaxgp.runtime.host import host_float64
from jaxgp.solvers.target import Target

_LEVELS_GRAIN = 8  # so that similar data share compiled code


class FiniteTerm(NamedTuple):
    """A term of a sum that a plan takes out."""

    place: int
    structure: PyTreeDef  # by which the same term is known in another kernel
    levels: tuple[int, ...]  # room for those of each of its effects
    columns: int  # of its effects that have levels


def finite_terms(X: Array | NDArray, kernel: Kernel | None) -> tuple[FiniteTerm, ...]:
    """The terms to take out at these sites."""
    terms = enumerate(terms_of(kernel) if kernel else ())
    with host_float64():
        found = [_measured(k, cast(term, np.float64), np.asarray(X, float)) for k, term in terms]
    return tuple(filter(None, found))


def _measured(place: int, term: Kernel, X: NDArray) -> FiniteTerm | None:
    if jax.eval_shape(term.effects, X) is None:
        return None
    levels, columns = [], 0
    for loadings, labels in by_rows(lambda X: _effects(term, X), X):
        count = len(np.unique(labels, axis=0)) if labels.shape[1] else 1
        if count == len(X) > 1:  # no two rows share a level, so it is noise
            return None
        levels.append(bucket(count, _LEVELS_GRAIN) if labels.shape[1] else 1)
        columns += levels[-1] * loadings.shape[1] if labels.shape[1] else 0
    return FiniteTerm(place, jax.tree.structure(term), tuple(levels), columns)


@stored_jit
def _effects(term: Kernel, X: Array) -> tuple[Effect, ...]:
    effects = term.effects(X) or ()
    return tuple(
        Effect(e.loadings.astype(X.dtype), jax.lax.stop_gradient(e.labels)) for e in effects
    )


class FiniteBasis(eqx.Module):
    """A kernel, and for each term that is taken out, the (q, g) labels of its effects' levels."""

    kernel: Kernel
    levels: dict[int, tuple[Array, ...]]
    sparse: bool = eqx.field(static=True)

    @classmethod
    def of(cls, planned: tuple[FiniteTerm, ...], kernel: Kernel, X: Array, sparse: bool) -> Self:
        """For the levels in X. A planned term that this kernel lacks is passed over."""
        terms = dict(enumerate(terms_of(kernel)))
        levels = {
            place: tuple(map(_distinct, _effects(terms[place], X), counts))
            for place, structure, counts, _ in planned
            if jax.tree.structure(terms.get(place)) == structure
        }
        return cls(kernel, levels, sparse)

    @property
    def rest(self) -> Kernel:
        """The sum of the other terms."""
        if not self.levels:
            return self.kernel
        terms = [term for k, term in enumerate(terms_of(self.kernel)) if k not in self.levels]
        return Sum(tuple(terms)) if terms else _Nothing()

    @property
    def rest_anywhere(self) -> Kernel:
        """What the basis leaves of each term, at levels that are new too."""
        if not self.levels:
            return self.kernel
        terms = enumerate(terms_of(self.kernel))
        return Sum(tuple(_Unseen(t, self.levels[k]) if k in self.levels else t for k, t in terms))

    def at(self, X: Array, target: Target | None = None) -> Rows:
        """The basis at the training sites, or that of a target at new points."""
        parts, count = [Rows.of(X[:, :0])], 0
        for place, tables in sorted(self.levels.items()):
            for effect, levels in zip(self._targeted(place, X, target), tables, strict=True):
                codes, width = _codes(effect.labels, levels), effect.loadings.shape[1]
                if not levels.shape[1]:
                    parts.append(Rows.of(effect.loadings))
                    continue
                places = count + width * codes + np.arange(width, dtype=np.int32)[None]
                # Training sites with more levels than were planned for have no density.
                entries = jnp.where(codes < 0, jnp.nan if target is None else 0, effect.loadings)
                parts.append(Rows(X[:, :0], jnp.where(codes < 0, -1, places), entries, 0))
                count += width * len(levels)
        dense, places, entries = map(jnp.hstack, zip(*map(jax.tree.leaves, parts), strict=True))
        rows = Rows(dense, places, entries, count)
        if self.sparse:
            return rows
        return Rows.of(rows.to_dense() + 0 * jnp.sum(entries, axis=1, keepdims=True))

    def _targeted(self, place: int, X: Array, target: Target | None) -> tuple[Effect, ...]:
        term, (terms, derivative) = terms_of(self.kernel)[place], target or Target()
        effects = _effects(term, X)
        if terms is not None and place not in terms:
            return tuple(Effect(jnp.zeros_like(e.loadings), e.labels) for e in effects)
        if derivative is None:
            return effects
        direction = jnp.zeros_like(X).at[:, derivative].set(1)
        slopes = jax.jvp(lambda X: _effects(term, X), (X,), (direction,))[1]
        return tuple(Effect(s.loadings, e.labels) for s, e in zip(slopes, effects, strict=True))


def _distinct(effect: Effect, count: int) -> Array:
    if not effect.labels.shape[1]:
        return effect.labels[:1]
    return jnp.unique(effect.labels, axis=0, size=count, fill_value=math.inf)


def _codes(labels: Array, levels: Array) -> Array:
    """The (n, 1) numbers of the rows' levels, or -1 where a level is not listed."""
    if not levels.shape[1]:
        return jnp.zeros((len(labels), 1), np.int32)

    def halve(bit: Array, found: Array) -> Array:
        """Bisect for the last level that does not come after each row's."""
        trial = jnp.minimum(found + (1 << (bits - 1 - bit)), len(levels) - 1).astype(np.int32)
        after = jnp.zeros(len(labels), bool)
        for level, label in zip(levels[trial].T[::-1], labels.T[::-1], strict=True):
            after = (level > label) | ((level == label) & after)
        return jnp.where(after, found, trial)

    bits, start = len(levels).bit_length(), jnp.zeros_like(labels[:, 0], np.int32)
    found = jax.lax.fori_loop(0, bits, halve, varying_like(start, labels, levels))
    return jnp.where(jnp.all(levels[found] == labels, axis=1), found, -1)[:, None]


class _Nothing(Kernel):
    """k = 0."""

    def __call__(self, x1: Array, x2: Array) -> Array:
        return 0 * x1[0] * x2[0]

    def radial_terms(self) -> Terms:
        return ((Radial(lambda s: 0 * s),),)


class _Unseen(Embedded):
    """A term of finite rank, at the levels that are not among these."""

    term: Kernel
    levels: tuple[Array, ...]

    def embedding(self, X: Array) -> tuple[Kernel, Array]:
        one, parts = jnp.ones((), X.dtype), list[tuple[Kernel, Array]]()
        for (loadings, labels), levels in zip(_effects(self.term, X), self.levels, strict=True):
            if levels.shape[1]:
                unseen = jnp.where(_codes(labels, levels) < 0, loadings, 0.0)
                factors, features = side_by_side([(White(one), labels), (Linear(one), unseen)])
                parts.append((Product(factors), features))
        terms, features = side_by_side(parts or [(_Nothing(), X)])
        return Sum(terms), features

    def known_fields(self) -> tuple[str, ...]:
        return ("levels",)
