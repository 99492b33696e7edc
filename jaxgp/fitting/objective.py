"""What a fit minimises, as a function of an unconstrained vector."""

import abc
import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular
from numpy.typing import NDArray

from jaxgp.aliases import AnyArray, PyTree
from jaxgp.fitting.priors import ParameterPrior, log_density
from jaxgp.inference.contract import Inference, Observations
from jaxgp.inference.exact import ExactInference
from jaxgp.inference.functions import fisher_information
from jaxgp.linalg.normal import LOG_TWO_PI, normal_log_density
from jaxgp.linalg.stored import stored_jit
from jaxgp.model import GP
from jaxgp.parameters import Rebuild
from jaxgp.runtime.native import interrupts_deferred
from jaxgp.solvers import Density, Prior
from jaxgp.solvers.capabilities import Residuals, SumOverSets
from jaxgp.solvers.contract import Profile

_ROWS_FOR_INFORMATION = 5000  # it only steers, so a sample of the sets is enough


class Details(NamedTuple):
    """What an evaluation finds besides the loss."""

    log_prior: Array
    coefficients: Array  # of the basis
    information: Array | None = None  # their precision, if they are solved for
    state: PyTree = None  # where an approximate inference method's iteration ended
    log_likelihood: Array | None = None  # if the loss is of something else


class Point(NamedTuple):
    """One evaluation of the objective."""

    theta: NDArray
    loss: float  # infinite where it cannot be computed
    gradient: NDArray
    details: Details


class Objective(eqx.Module):
    """Minus the log-likelihood with the trend offset + basis @ β, and minus any log prior."""

    rebuild: Rebuild
    plan: Density
    priors: dict[int, ParameterPrior]  # by the place of the leaf
    data: Observations  # whose offset is the least-squares trend
    basis: Array  # orthonormal
    count: Array  # of rows, without padding
    weight: Array  # how many conditioning sets each of the plan's stands for

    @abc.abstractmethod
    def loss(self, theta: Array, guess: PyTree = None) -> tuple[Array, Details]:
        """The loss and its details. Only its first derivative is meaningful."""

    @property
    def rows(self) -> int:
        """The number of observations."""
        return int(self.count)

    def evaluate(self, theta: NDArray, near: Point | None = None) -> Point:
        """The loss and its gradient, on the host. A nearby point speeds up any iteration."""
        with interrupts_deferred():
            (value, details), slopes = _loss_and_gradient(self, theta, self._guess(near))
            loss, gradient = float(value), np.asarray(slopes)
        usable = np.isfinite(loss) and np.isfinite(gradient).all()
        return Point(theta, loss if usable else np.inf, gradient, details)

    def value(self, theta: NDArray) -> tuple[float, Details]:
        """The loss alone, which is infinite where it cannot be computed, and its details."""
        with interrupts_deferred():
            value, details = _loss(self, theta, self._guess(None))
            return float(np.nan_to_num(value, nan=np.inf, posinf=np.inf)), details

    def information(self, theta: Array) -> Array:
        """The expected information."""
        raise TypeError("Fisher scoring needs a Gaussian likelihood.")

    def sample(self, stride: int) -> "Objective | None":
        """An estimate from one in so many conditioning sets, if the loss is a sum over them."""
        return None

    def roughened(self) -> "Objective":
        """A quicker one if there is any, good enough to rank optima but not for curvature."""
        return self

    def minibatch(self, key: Array, rows: int, coefficients: Array) -> "Objective":
        """An unbiased estimate from the sets of about so many rows, with β held still."""
        raise TypeError("Minibatches need a Gaussian likelihood.")

    def _guess(self, near: Point | None) -> PyTree:
        return None

    def _log_prior(self, model: GP) -> Array:
        leaves = jax.tree.leaves(model)
        terms = (log_density(p)(leaves[place]) for place, p in self.priors.items())
        return sum(map(jnp.sum, terms), jnp.zeros(()))


class ApproximateObjective(Objective):
    """The evidence is not quadratic in β, so the vector ends with β, in a unit of its own."""

    inference: Inference = eqx.field(kw_only=True)
    unit: Array = eqx.field(kw_only=True)

    def loss(self, theta: Array, guess: PyTree = None) -> tuple[Array, Details]:
        own, coefficients = jnp.split(theta, [len(self.rebuild.low)])
        model, coefficients = self.rebuild(own), self.unit * coefficients
        data = self.data._replace(offset=self.data.offset + self.basis @ coefficients)
        evidence = self.inference.evidence(model, self.plan, data, guess)
        log_prior = self._log_prior(model)
        details = Details(log_prior, coefficients, None, evidence.state)
        return -evidence.log_likelihood - log_prior, details

    def roughened(self) -> Objective:
        return dataclasses.replace(self, inference=self.inference.with_precision(rough=True))

    def _guess(self, near: Point | None) -> PyTree:
        if near is None:
            return self.inference.cold_start(self.rebuild.model, len(self.data.y))
        return near.details.state


class GaussianObjective(Objective):
    """β is solved for by generalised least squares."""

    restricted: bool = eqx.field(kw_only=True)  # whether β is integrated out instead (REML)

    def loss(self, theta: Array, guess: PyTree = None) -> tuple[Array, Details]:
        model = self.rebuild(theta)
        exact, log_prior = ExactInference(), self._log_prior(model)
        form = exact.gaussian_form(model, self.plan, self.data)
        prior, residual = form.prior, form.residual
        total = log_prior + exact.log_jacobian(model, self.data)
        if self.basis.shape[1]:
            found = self.plan.profile(prior, jnp.column_stack([self.basis, residual]))
            total += self._restriction(prior, found.information) if self.restricted else 0.0
        else:
            found = Profile(self.plan.log_density(prior, residual), jnp.zeros(0), jnp.zeros((0, 0)))
        total += self.weight * found.log_density
        return -total, Details(log_prior, found.coefficients, found.information)

    def sample(self, stride: int) -> "Objective | None":
        if (sets := self.plan.offers(SumOverSets)) is None:
            return None
        plan, weight = sets.blanked(stride)
        return dataclasses.replace(self, plan=plan, weight=jax.device_put(np.array(weight)))

    def minibatch(self, key: Array, rows: int, coefficients: Array) -> "Objective":
        sets = self.plan.require(SumOverSets, "A minibatch")
        plan = sets.minibatch(key, sets.sets_for(rows))
        data = self.data._replace(offset=self.data.offset + self.basis @ coefficients)
        return dataclasses.replace(self, plan=plan, data=data, basis=self.basis[:, :0])

    def information(self, theta: Array) -> Array:
        plan, stride = self.plan, len(self.data.y) // _ROWS_FOR_INFORMATION
        if stride and (sets := plan.offers(SumOverSets)):
            plan = sets.thinned(stride)
        return fisher_information(self.rebuild, theta, plan, self.data.X)

    def _restriction(self, prior: Prior, information: Array) -> Array:
        """-log|information / 2π| / 2, with its gradient."""
        root = jnp.linalg.cholesky(information)
        # That gradient is a sum over unit directions c of the gradient of -cᵀΣ⁻¹c / 2.
        directions = solve_triangular(root, self.basis.T, lower=True)
        densities = jax.lax.map(
            lambda c: self.plan.log_density(prior, c), jnp.pad(directions, ((1, 0), (0, 0)))
        )
        moving = jnp.sum(densities[1:] - densities[0])
        value = len(root) * LOG_TWO_PI / 2 - jnp.sum(jnp.log(jnp.diag(root)))
        return value + (moving - jax.lax.stop_gradient(moving))


class LeaveOneOutObjective(GaussianObjective):
    """Minus Σ log p(yᵢ | the other rows), with β from generalised least squares."""

    def loss(self, theta: Array, guess: PyTree = None) -> tuple[Array, Details]:
        model, exact = self.rebuild(theta), ExactInference()
        prior, residual, _ = exact.gaussian_form(model, self.plan, self.data)
        # This loss is not stationary in β, so its derivative goes through the regression.
        gram = self.plan.gram(prior, jnp.column_stack([self.basis, residual]))
        coefficients = jnp.linalg.solve(gram[:-1, :-1], gram[:-1, -1])
        residual, log_prior = residual - self.basis @ coefficients, self._log_prior(model)
        weights, precisions = self.plan.require(Residuals, "This objective").leave_one_out(
            prior, residual
        )
        deviations, log_jacobian = jax.lax.rsqrt(precisions), exact.log_jacobian(model, self.data)
        total = jnp.sum(normal_log_density(deviations, weights * deviations)) + log_jacobian
        whole = self.plan.log_density(prior, residual) + log_jacobian
        return -total - log_prior, Details(log_prior, coefficients, gram[:-1, :-1], None, whole)

    def sample(self, stride: int) -> "Objective | None":
        return None


@stored_jit
def _loss(objective: Objective, theta: AnyArray, guess: PyTree) -> tuple[Array, Details]:
    return objective.loss(jnp.asarray(theta), guess)


@stored_jit
def _loss_and_gradient(
    objective: Objective, theta: AnyArray, guess: PyTree
) -> tuple[tuple[Array, Details], Array]:
    return jax.value_and_grad(objective.loss, has_aux=True)(theta, guess)
