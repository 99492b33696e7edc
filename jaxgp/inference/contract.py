"""The contract of an inference method.

A plan computes only with Gaussian noise. A method turns a model and its observations into such a
problem, exactly or approximately, and gives the evidence p(y).
"""

import abc
from typing import ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from numpy.typing import NDArray

from jaxgp.aliases import AnyArray, PyTree
from jaxgp.model import GP
from jaxgp.parameters import cast
from jaxgp.solvers import Density, Prior
from jaxgp.solvers.padding import Padded


class Observations(NamedTuple):
    """Checked data, in one dtype."""

    X: Array  # (n, d)
    y: Array  # (n,)
    offset: Array  # () or (n,), a known term of the latent function
    present: ArrayLike = True  # (n,), which rows are not padding
    rough: Array | None = None  # (n,) the likelihood's `rough_latent`, where padding would skew it

    @classmethod
    def from_host(
        cls, X: NDArray, y: NDArray, offset: NDArray, present: NDArray, dtype: DTypeLike = float
    ) -> "Observations":
        """From NumPy arrays, with no compilation."""
        sites, response, known = cast((X, y, offset), dtype)
        return cls(sites, response, known, jax.device_put(present))

    @classmethod
    def padded(
        cls,
        padding: Padded,
        gp: GP,
        X: NDArray,
        y: NDArray,
        offset: NDArray,
        dtype: DTypeLike = float,
    ) -> "Observations":
        """The same, from the real rows of a padded plan."""
        sites, response, known = map(padding.rows, (X, y, offset))
        data = cls.from_host(sites, response, known, padding.present, dtype)
        likelihood = gp.likelihood
        rough = None if likelihood.as_gaussian() else likelihood.rough_latent(y)
        return data._replace(rough=None if rough is None else cast(padding.rows(rough), dtype))

    def total(self, by_row: AnyArray) -> Array:
        """The sum of (n,) terms over the real rows."""
        return jnp.sum(jnp.where(self.present, by_row, 0.0))


class Evidence(NamedTuple):
    """Log p(y), which is NaN if an iteration failed, and where that iteration ended."""

    log_likelihood: Array
    state: PyTree = None  # the method's own


class GaussianForm(NamedTuple):
    """A zero-mean Gaussian problem that has the model's posterior."""

    prior: Prior
    residual: Array  # (n,)
    found: Array | bool = True


class Inference(eqx.Module):
    """A way to integrate out the latent function. Its methods are pure and differentiable."""

    #: Whether the Gaussian form is exact. The evidence is then quadratic in the trend.
    closed_form: ClassVar[bool] = False
    #: What went wrong, and what to try, when there is no result.
    failure: ClassVar[str]

    def adapted(self, plan: Density) -> Density:
        """The plan to give to the other methods. Adapting it again changes nothing."""
        return plan

    def with_precision(self, rough: bool) -> Self:
        """One whose iteration may stop early if `rough`. Both kinds share one compiled program."""
        return self

    def cold_start(self, gp: GP, rows: int) -> PyTree:
        """A state, of the usual shapes, which says that no nearby solution is known."""
        return None

    def left_out(self, state: PyTree) -> tuple[Array, Array] | None:
        """Each latent value's mean and variance given the other rows, if the state holds them."""
        return None

    @abc.abstractmethod
    def evidence(self, gp: GP, plan: Density, data: Observations, start: PyTree = None) -> Evidence:
        """The log marginal likelihood. A nearby model's state shortens any iteration."""

    @abc.abstractmethod
    def gaussian_form(self, gp: GP, plan: Density, data: Observations) -> GaussianForm:
        """The problem on which to condition."""
