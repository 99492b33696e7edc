"""The solver contract.

A `Solver` holds options. Its `Plan` holds what depends on the sites alone, and answers three
questions about a zero-mean `Prior` with Gaussian noise per row: `log_density`, `gram` and
`condition`. None needs a dense matrix or a factor. Whatever else a plan can do is one of the
`capabilities`. Means and likelihoods are handled above, by an inference method.
"""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from numpy.typing import ArrayLike, NDArray

from jaxgp.aliases import AnyArray, PyTree
from jaxgp.data.arrays import as_points
from jaxgp.kernels import Kernel
from jaxgp.linalg.semidefinite import matmul, rounding_level
from jaxgp.means import Mean
from jaxgp.solvers.sites import Sites
from jaxgp.solvers.target import Target


class Prior(NamedTuple):
    """y ~ N(0, kernel(X, X) + diag(noise)), with every array in one dtype."""

    kernel: Kernel
    X: Array  # (n, d)
    noise: Array  # (n,)

    def floored(self, size: int) -> "Prior":
        """With the noise raised so that (size, size) blocks of its covariance can be factorised."""
        floor = noise_floor(self.kernel.diagonal(self.X), size)
        return self._replace(noise=jnp.maximum(self.noise, floor))

    def variances(self, size: int) -> Array:
        """The (n,) variances of y, with the noise so raised."""
        return self.kernel.diagonal(self.X) + self.floored(size).noise


def noise_floor(variances: Any, size: int) -> Any:
    """The least noise with which a (size, size) covariance matrix factorises reliably."""
    # Rounding in a Cholesky factor is relative to each row's own variance, whatever its units.
    level = variances + (variances <= 0) * (variances.max() - variances)
    return rounding_level(variances.dtype, size) * level


def latent_jitter(variances: Array, noise: Array, size: int) -> Array:
    """The part of the noise to count as latent, which steadies nearly repeated sites."""
    ample = float(jnp.finfo(variances.dtype).eps) ** (2 / 3) * variances
    return jnp.maximum(jnp.minimum(noise / 2, ample), noise_floor(variances, size))


class Conditioned(eqx.Module):
    """The latent function given c columns of data, as a solver represents it."""

    @abc.abstractmethod
    def marginals(self, X_new: Array, target: Target) -> tuple[Array, Array]:
        """The (k, c) means and (k,) variances at (k, d) points, in bounded working memory."""

    @abc.abstractmethod
    def draws(self, key: Array, X_new: Array, count: int) -> Array:
        """(count, k) joint draws, given the first column."""

    @abc.abstractmethod
    def combinations(self, X_new: Array, matrix: Array) -> tuple[Array, Array]:
        """The (k, c) means, and the (r, r) covariance of an (r, k) matrix times the values."""

    def plan(self, X_new: Array) -> PyTree:
        """Whatever the host must prepare to predict at these points."""
        return None

    def planned(self, preparation: PyTree) -> Self:
        """A copy that predicts only at the points so prepared, and needs the host no more."""
        return self

    def at_sites(self) -> tuple[Array, Array] | None:
        """The marginals at the training sites, where the solver has a posterior of its own."""
        return None

    def as_functions(self) -> tuple[Mean, Kernel]:
        """The posterior's mean and covariance functions. Only dense solvers have them."""
        raise ValueError(
            "The full posterior covariance needs jg.Exact(). "
            "With this solver, use `sample` or `combination`."
        )


class Profile(NamedTuple):
    """A regression. The density is stationary in β, so its first derivative holds β still."""

    log_density: Array  # of the residuals
    coefficients: Array  # (p,) β
    information: Array  # (p, p) their precision

    @classmethod
    def of(cls, gram: Array, log_density: Callable[[Array], Array]) -> "Profile":
        """From the columns' Gram matrix, and the density of their product with a vector."""
        coefficients = jnp.linalg.solve(gram[:-1, :-1], gram[:-1, -1])
        return cls(log_density(jnp.append(-coefficients, 1)), coefficients, gram[:-1, :-1])


class Unsupported(TypeError, ValueError):
    """A plan was asked for something that its solver cannot do."""


class Density(eqx.Module):
    """The Gaussian density of values at one set of sites. Its methods are pure and jittable."""

    #: In words, for an error, what has the capability that this class stands for.
    offered_by: ClassVar[str] = "the whole plan; a minibatch only estimates the likelihood"

    #: As its solver's.
    inference: ClassVar[str | None] = None

    sites: Sites

    @abc.abstractmethod
    def log_density(self, prior: Prior, residual: Array) -> Array:
        """Log p(residual) for an (n,) vector."""

    @abc.abstractmethod
    def gram(self, prior: Prior, columns: Array) -> Array:
        """columnsᵀ Σ⁻¹ columns for an (n, p) array, where Σ is the covariance of y."""

    def log_densities(self, prior: Prior, columns: Array) -> Array:
        """Log p of each of the (n, c) columns, from one factorisation."""
        return jax.vmap(lambda column: self.log_density(prior, column), 1)(columns)

    def profile(self, prior: Prior, columns: Array) -> "Profile":
        """Regress the last of the (n, p + 1) columns on the others, allowing for Σ."""
        arrays, static = eqx.partition((prior, columns), eqx.is_array)
        gram = self.gram(*eqx.combine(jax.lax.stop_gradient(arrays), static))
        return Profile.of(gram, lambda contrast: self.log_density(prior, matmul(columns, contrast)))

    def suits(self, kernel: Kernel) -> bool:
        """Whether it keeps any stated tolerance for this kernel, whose numbers are concrete."""
        return True

    def offers[Capability: Density](self, capability: type[Capability]) -> Capability | None:
        """Itself if it has the capability, and otherwise None."""
        return self if isinstance(self, capability) else None

    def require[Capability: Density](
        self, capability: type[Capability], purpose: str
    ) -> Capability:
        """Itself, having checked that it has a capability that some purpose needs."""
        if not isinstance(self, capability):
            raise Unsupported(f"{purpose} needs {capability.offered_by}.")
        return self


class Plan(Density):
    """A solver's preparation for one set of sites."""

    @property
    @abc.abstractmethod
    def factor_size(self) -> int:
        """The order of the largest matrix that is factorised, which sets the noise's floor."""

    @abc.abstractmethod
    def condition(self, prior: Prior, columns: Array) -> Conditioned:
        """The latent function given that y is each of the (n, c) columns."""


class Solver(eqx.Module):
    """Options for an algorithm. It holds no data."""

    #: Whether it needs nothing of a kernel but its formula.
    takes_any_kernel: ClassVar[bool] = True
    #: Whether its cost is near linear in the rows, and in the points of a joint draw.
    scales: ClassVar[bool] = True
    #: Whether no other could be more accurate.
    is_exact: ClassVar[bool] = False
    #: The one inference method that it serves, if it does not serve the usual ones.
    inference: ClassVar[str | None] = None

    def plan(self, X: ArrayLike, kernel: Kernel | None = None, *, mesh: Mesh | None = None) -> Plan:
        """Prepare for the (n, d) sites `X`, on the host, in `kernel`'s geometry if given.

        With a `jax.sharding.Mesh`, a response Vecchia plan is divided among its devices.
        """
        X = as_points(X)
        if not len(X):
            raise ValueError("X has no rows.")
        plan = self._plan(Sites.of(X), X, kernel)
        if mesh is None:
            return jax.device_put(plan)
        return plan.require(Divisible, "A mesh").divided(mesh)

    @abc.abstractmethod
    def _plan(self, sites: Sites, X: AnyArray, kernel: Kernel | None) -> Plan: ...

    def outline(self, X: NDArray, kernel: Kernel) -> Plan | None:
        """A quick plan that is only good to compile with, shaped as `plan` will likely be."""
        return None

    def uses_geometry(self) -> bool:
        """Whether a kernel with another geometry would give another plan."""
        return False

    def reusing(self, other: "Solver", plan: Plan) -> Plan | None:
        """Its own plan from another solver's, if that is quicker than planning."""
        return None

    def refined(self, neighbors: int | None = None) -> "Solver":
        """The same approximation with more neighbours, by default twice as many."""
        raise Unsupported(f"This needs a jg.Vecchia() fit with a number of neighbours, not {self}.")

    def trains_by_minibatches(self, batch_size: int | None) -> bool:
        """Whether a fit with this option goes by natural gradients, instead of a search."""
        return False

    def takes_subsets(self) -> bool:
        """Whether its options hold for any subset of the rows, as none that lists rows does."""
        return not any(np.ndim(option) for option in jax.tree.leaves(self))


class Divisible(Plan):
    """The capability of working on several devices."""

    offered_by: ClassVar[str] = (
        "jg.Vecchia() with conditioning='response', whose conditioning sets are independent"
    )

    @abc.abstractmethod
    def divided(self, mesh: Mesh) -> Plan:
        """The plan, with each device of a mesh holding and working on its share."""


def cross_products(columns: Array) -> Array:
    """columnsᵀ columns, in full precision on every device."""
    return matmul(columns.T, columns)
