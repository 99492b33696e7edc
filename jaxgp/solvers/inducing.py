"""The sparse variational GP (Titsias 2009), in which m inducing points stand for the function.

With L Lᵀ = k(Z, Z), a row's loadings are a = L⁻¹ k(Z, x), and r = k(x, x) - aᵀa is what they leave.
With precisions τ = 1 / noise, the sums A = Σ τ a aᵀ and b = Σ τ y a give the bound

    log p(y) ≥ log N(y; 0, Q + noise) - Σ τ r / 2,        Q = (aᵢᵀaⱼ)

and the whitened inducing values have precision I + A and mean (I + A)⁻¹ b.
"""

import operator
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxgp.aliases import AnyArray, PyTree
from jaxgp.data.arrays import as_points, check_count
from jaxgp.kernels import Kernel
from jaxgp.linalg.lapack import cholesky, inverse_factor, solve_lower
from jaxgp.linalg.normal import LOG_TWO_PI
from jaxgp.linalg.semidefinite import matmul
from jaxgp.linalg.varying import varying_like
from jaxgp.solvers.capabilities import Residuals
from jaxgp.solvers.contract import Plan, Prior, Solver, cross_products, noise_floor
from jaxgp.solvers.exact import Exact, ExactConditioned
from jaxgp.solvers.sites import Sites
from jaxgp.solvers.vecchia.nearness import coordinates

_ENTRIES_PER_CHUNK = 2**21  # loadings held at once: 16 MB
_ROWS_PER_CENTRE, _CLUSTERING_STEPS = 20, 5  # they only have to be spread as the data are


class Inducing(Solver):
    """A lower bound on log p(y) from `count` inducing points, in O(n m²) time and O(m²) memory.

    Args:
        count: Their number m. They start at sites near the centres of k-means clusters.
        points: Or else their (m, d) places.
        learned: Whether `fit` moves them. It then trains by minibatches, as it does if it is
            given a `batch_size`.
        trained: What such a fit has learned of the function there, which conditioning starts from.

    Example:
        >>> import jaxgp as jg
        >>> X, y, gp = [0.0, 1.0, 2.0], [0.3, -0.1, 0.4], jg.GP(jg.kernels.Matern())
        >>> [round(float(jg.log_likelihood(gp, jg.Inducing(m).plan(X), X, y)), 2) for m in (3, 1)]
        [-2.88, -9.46]
    """

    scales: ClassVar[bool] = False  # its joint draws are dense
    inference: ClassVar[str | None] = "inducing"

    count: int = 512
    points: Any = eqx.field(
        default=None,
        kw_only=True,
        converter=lambda Z: Z if Z is None else as_points(Z, "points") * 1.0,
    )
    learned: bool = eqx.field(default=False, kw_only=True)
    trained: Any = eqx.field(default=None, kw_only=True, repr=False)

    def __check_init__(self) -> None:
        check_count("count", self.count, 1)

    def _plan(self, sites: Sites, X: AnyArray, kernel: Kernel | None) -> Plan:
        if self.points is not None:
            return InducingPlan(
                sites.anywhere(), as_points(self.points, "points", X.shape[1]), self.trained
            )
        return InducingPlan(sites.anywhere(), _spread_as_the_data(X, kernel, self.count))

    def takes_subsets(self) -> bool:
        return True

    def trains_by_minibatches(self, batch_size: int | None) -> bool:
        return self.learned or batch_size is not None

    def __str__(self) -> str:
        return f"Inducing ({self.count if self.points is None else len(self.points)} points)"


def _spread_as_the_data(X: Any, kernel: Kernel | None, count: int) -> NDArray:
    """Distinct sites, and not averages, since an input may be a label."""
    from scipy.cluster.vq import vq

    rng = np.random.default_rng(0)
    some = X[np.sort(rng.choice(len(X), min(len(X), _ROWS_PER_CENTRE * count), replace=False))]
    points, sites = coordinates(some, kernel), np.asarray(some, float)
    first = rng.permutation(np.unique(sites, axis=0, return_index=True)[1])
    points, sites = points[first], sites[first]
    if len(sites) <= count:
        return sites
    centres = points[:count]
    for _ in range(_CLUSTERING_STEPS):
        cluster, sums = vq(points, centres)[0], centres.copy()
        np.add.at(sums, cluster, points)
        centres = sums / (1 + np.bincount(cluster, minlength=count))[:, None]
    chosen = dict.fromkeys([*vq(centres, points)[0], *range(len(sites))])
    return sites[list(chosen)[:count]]


class Basis(NamedTuple):
    """A kernel's loadings on some inducing points."""

    kernel: Kernel
    points: Array
    whitener: Array  # L⁻¹, since a product is several times as quick as a triangular solve

    @classmethod
    def of(cls, kernel: Kernel, points: Array) -> "Basis":
        """With jitter, which leaves the bound a bound."""
        matrix = kernel.matrix(points)
        jitter = jnp.diag(noise_floor(jnp.diag(matrix), len(points)))
        return cls(kernel, points, inverse_factor(matrix + jitter))

    def at(self, X: Array) -> tuple[Array, Array]:
        """The (m, k) loadings a, and the (k,) variances r."""
        loadings = matmul(self.whitener, self.kernel.matrix(self.points, X))
        return loadings, jnp.maximum(self.kernel.diagonal(X) - jnp.sum(loadings**2, axis=0), 0.0)


class _Sums(NamedTuple):
    precision: Array  # A
    shifts: Array  # (m, c) b
    squares: Array  # (c, c) Σ τ y yᵀ
    left: Array  # Σ τ r


class InducingPlan(Residuals):
    """Its `points` are a leaf, in which the bound is differentiable."""

    inference: ClassVar[str | None] = "inducing"
    offered_by: ClassVar[str] = "jg.Inducing()"

    points: Any
    trained: Any = None

    @property
    def factor_size(self) -> int:
        return len(self.points)

    def basis(self, kernel: Kernel, like: Array) -> Basis:
        """In the dtype of some array."""
        return Basis.of(kernel, jnp.asarray(self.points, like.dtype))

    def in_chunks(self, function: Callable[[PyTree, Array], PyTree], rows: PyTree) -> PyTree:
        """Run `function(chunk, which are real)`, which gives terms to sum and values by row."""
        count = len(jax.tree.leaves(rows)[0])
        chunks = -(-count * self.factor_size // _ENTRIES_PER_CHUNK)
        size = -(-count // chunks)

        if chunks == 1:  # a gradient then need not find the loadings again
            return function(rows, jnp.ones(count, bool))

        def of_chunk(start: Array) -> PyTree:
            places = start + jnp.arange(size)
            own = jax.tree.map(lambda part: part[jnp.minimum(places, count - 1)], rows)
            return function(own, places < count)

        def step(total: PyTree, start: Array) -> tuple[PyTree, PyTree]:
            terms, by_row = jax.checkpoint(of_chunk)(start)
            return jax.tree.map(operator.add, total, terms), by_row

        starts = size * jnp.arange(chunks)
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(of_chunk, starts[0])[0])
        total, by_row = jax.lax.scan(step, varying_like(zeros, rows), starts)
        return total, jax.tree.map(lambda own: own.reshape(-1, *own.shape[2:])[:count], by_row)

    def log_density(self, prior: Prior, residual: Array) -> Array:
        sums = self._sums(prior, residual[:, None])[1]
        factor, gram = _solved(sums)
        constants = jnp.sum(jnp.log(self._noise(prior)) + LOG_TWO_PI)
        return -(gram[0, 0] + constants + sums.left) / 2 - jnp.sum(jnp.log(jnp.diag(factor)))

    def gram(self, prior: Prior, columns: Array) -> Array:
        return _solved(self._sums(prior, columns)[1])[1]

    def condition(self, prior: Prior, columns: Array) -> "InducingConditioned":
        basis, sums = self._sums(prior, columns)
        # With A = C Cᵀ, the data say as much as m observations of Cᵀv would, with unit noise.
        identity = jnp.eye(self.factor_size, dtype=columns.dtype)
        floor = noise_floor(jnp.diag(sums.precision) + 1, self.factor_size)
        root = cholesky(sums.precision + jnp.diag(floor))
        factor = cholesky(identity + cross_products(root))
        return InducingConditioned(
            Prior(prior.kernel, basis.points, 0 * floor),
            matmul(solve_lower(factor, root.T), basis.whitener),
            solve_lower(factor, solve_lower(root, sums.shifts)),
            None,
            Exact().max_points,
        )

    def leave_one_out(self, prior: Prior, residual: Array) -> tuple[Array, Array]:
        basis, sums = self._sums(prior, residual[:, None])
        factor = _solved(sums)[0]
        weights = solve_lower(factor, sums.shifts[:, 0])

        def of_rows(rows: tuple[Array, Array, Array], _: Array) -> tuple[None, tuple[Array, Array]]:
            X, noise, y = rows
            loadings, left = basis.at(X)
            white = solve_lower(factor, loadings)
            kept = 1 - jnp.sum(white**2, axis=0) / noise
            # What the points leave adds to a prediction's variance, and not to its mean.
            precision = 1 / (noise / kept + left)
            return None, ((y - matmul(weights, white)) / kept * precision, precision)

        return self.in_chunks(of_rows, (prior.X, self._noise(prior), residual))[1]

    def whiten(self, prior: Prior, residual: Array) -> Array:
        weights, precisions = self.leave_one_out(prior, residual)  # its rows have no order
        return weights * jax.lax.rsqrt(precisions)

    def _noise(self, prior: Prior) -> Array:
        return prior.floored(self.factor_size).noise

    def _sums(self, prior: Prior, columns: Array) -> tuple[Basis, _Sums]:
        basis = self.basis(prior.kernel, prior.X)

        def of_rows(rows: tuple[Array, Array, Array], real: Array) -> tuple[_Sums, None]:
            X, noise, values = rows
            (loadings, left), precision = basis.at(X), real / noise
            weighted, squares = (
                loadings * precision[None],
                matmul(values.T * precision[None], values),
            )
            parts = matmul(weighted, loadings.T), matmul(weighted, values), squares
            return _Sums(*parts, jnp.sum(precision * left)), None

        return basis, self.in_chunks(of_rows, (prior.X, self._noise(prior), columns))[0]


def _solved(sums: _Sums) -> tuple[Array, Array]:
    """The factor of I + A, and the columns' Gram matrix under (Q + noise)⁻¹."""
    factor = cholesky(sums.precision + jnp.eye(len(sums.precision), dtype=sums.left.dtype))
    return factor, sums.squares - cross_products(solve_lower(factor, sums.shifts))


class InducingConditioned(ExactConditioned):
    """Its `factor` is the matrix that turns covariances with the inducing points into loadings."""

    def loadings(self, cross: Array) -> Array:
        return matmul(self.factor, cross.astype(self.factor.dtype))

    def weights(self) -> Array:
        return matmul(self.whitened[:, 0], self.factor)
