"""The pure functions: the log-likelihood, and conditioning on data."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.inputs import as_per_row, as_points, as_response, check_repeats, working_dtype
from jaxgp.model import GP
from jaxgp.parameters import cast
from jaxgp.posterior import Posterior, checked_count
from jaxgp.solvers import Factor, Plan, Prior
from jaxgp.solvers.vecchia.plan import VecchiaPlan


def log_likelihood(gp: GP, plan: Plan, X: Any, y: Any, *, offset: Any = 0.0) -> Array:
    """The log marginal likelihood log p(y | X, gp), as the plan's solver computes it.

    It works under `jit`, `grad`, `jvp`, `vmap` and `hessian` in `gp`, `X` and `y`, and
    computes in the dtype of `X` and `y`.

    Args:
        gp: The model.
        plan: From `solver.plan(X)`.
        X: Sites, of shape (n, d) or (n,).
        y: Observations, of shape (n,).
        offset: A known term added to the function, such as covariates @ coefficients.

    Example:
        >>> import jax
        >>> import jaxgp as jg
        >>> X, y = [0.0, 1.0, 2.0], [0.3, -0.1, 0.4]
        >>> gp, plan = jg.GP(jg.kernels.Matern()), jg.Vecchia(neighbors=2).plan(X)
        >>> value, grads = jax.value_and_grad(jg.log_likelihood)(gp, plan, X, y)
        >>> round(float(value), 3), round(float(grads.kernel.lengthscale), 3)
        (-2.879, 0.36)
    """
    return _log_likelihood(*_checked(gp, plan, X, y, offset))


def condition(gp: GP, plan: Plan, X: Any, y: Any, *, offset: Any = 0.0) -> Posterior:
    """The posterior p(f | X, y, gp). It takes the arguments of `log_likelihood`.

    Example:
        >>> import jaxgp as jg
        >>> X, y = [0.0, 1.0, 2.0], [0.3, -0.1, 0.4]
        >>> posterior = jg.condition(jg.GP(jg.kernels.Matern()), jg.Exact().plan(X), X, y)
        >>> round(float(posterior.predict([0.5]).mean[0]), 3)
        0.077
    """
    return _condition(*_checked(gp, plan, X, y, offset))


def sample_prior(key: Array, gp: GP, plan: Plan, X: Any, count: int = 1) -> Array:
    """Draws of the latent function f ~ GP(mean, kernel) at the n planned sites: (count, n).

    Example:
        >>> import jax
        >>> import jaxgp as jg
        >>> X, gp = [0.0, 1.0, 2.0], jg.GP(jg.kernels.Matern())
        >>> jg.sample_prior(jax.random.key(0), gp, jg.Kalman().plan(X), X, 5).shape
        (5, 3)
    """
    X = checked_sites(gp, plan, X)
    dtype = checked_dtype(plan, X)
    if not checked_count(count):
        return jnp.zeros((0, len(X)), dtype)
    return _sample_prior(key, cast(gp, dtype), plan, jnp.asarray(X, dtype), count)


def factor(gp: GP, plan: Plan, X: Any, *, latent: bool = False) -> Factor:
    """The sparse factor of the covariance of y on a Vecchia or MRA plan's conditioning sets.

    With `latent`, it is that of the function, without noise.

    Example:
        >>> import jaxgp as jg
        >>> X, gp = [0.0, 1.0, 2.0], jg.GP(jg.kernels.Matern())
        >>> root = jg.factor(gp, jg.Vecchia(neighbors=1).plan(X), X)
        >>> root.whiten(root.colour([1.0, 2.0, 3.0])).round(6).tolist(), root.to_scipy().nnz
        ([1.0, 2.0, 3.0], 5)
    """
    X = checked_sites(gp, plan, X)
    if not isinstance(plan, VecchiaPlan):
        raise TypeError("A sparse factor needs a plan from jg.Vecchia() or jg.MRA().")
    dtype = checked_dtype(plan, X)
    return _factor(cast(gp, dtype), plan, jnp.asarray(X, dtype), latent)


def fisher_information(model_at: Callable[[Array], GP], theta: Any, plan: Plan, X: Any) -> Array:
    """The (p, p) expected information in a (p,) vector, of which the model is a function.

    It is tr(Σ⁻¹ Σᵢ Σ⁻¹ Σⱼ) / 2 + mᵢᵀ Σ⁻¹ mⱼ, where subscripts are derivatives. A Vecchia plan
    sums the first term over its conditioning sets in one pass, by the response form.

    Example:
        >>> import jaxgp as jg
        >>> X = [0.0, 1.0, 2.0]
        >>> theta, rebuild = jg.unconstrain(jg.GP(jg.kernels.Matern()))
        >>> jg.fisher_information(rebuild, theta, jg.Vecchia().plan(X), X).shape
        (3, 3)
    """
    X = checked_sites(model_at(theta := jnp.asarray(theta)), plan, X)
    dtype = checked_dtype(plan, X)
    return _information(model_at, theta.astype(dtype), plan, jnp.asarray(X, dtype))


@eqx.filter_jit
def _factor(gp: GP, plan: VecchiaPlan, X: Array, latent: bool) -> Factor:
    return plan.factor(Prior(gp.kernel, X, gp.likelihood.noise(len(X)) * (not latent)))


@eqx.filter_jit
def _information(model_at: Callable[[Array], GP], theta: Array, plan: Plan, X: Array) -> Array:
    def prior_at(theta: Array) -> Prior:
        gp = cast(model_at(theta), X.dtype)
        return Prior(gp.kernel, X, gp.likelihood.noise(len(X)))

    slopes = jax.jacfwd(lambda theta: cast(model_at(theta), X.dtype).mean.vector(X))(theta)
    return plan.information(prior_at, theta) + plan.gram(prior_at(theta), slopes)


def gaussian_problem(gp: GP, X: Array, y: Array, offset: Array) -> tuple[Prior, Array, Array]:
    """The zero-mean problem that a plan solves: its prior, its data and the log Jacobian."""
    z, log_jacobian = gp.likelihood.transform(y)
    prior = Prior(gp.kernel, X, gp.likelihood.noise(len(X)))
    return prior, z - offset - gp.mean.vector(X), log_jacobian


@eqx.filter_jit
def _log_likelihood(gp: GP, plan: Plan, X: Array, y: Array, offset: Array) -> Array:
    prior, residual, log_jacobian = gaussian_problem(gp, X, y, offset)
    return plan.log_density(prior, residual) + log_jacobian


@eqx.filter_jit
def _condition(gp: GP, plan: Plan, X: Array, y: Array, offset: Array) -> Posterior:
    prior, residual, _ = gaussian_problem(gp, X, y, offset)
    return Posterior(gp, plan.condition(prior, residual[:, None]), X, offset)


@eqx.filter_jit
def _sample_prior(key: Array, gp: GP, plan: Plan, X: Array, count: int) -> Array:
    return gp.mean.vector(X)[None] + plan.draws(key, gp.kernel, X, count)


def _checked(gp: GP, plan: Plan, X: Any, y: Any, offset: Any) -> tuple[Any, ...]:
    X = checked_sites(gp, plan, X)
    y, offset = as_response(y, len(X)), as_per_row(offset, len(X), "offset")
    dtype = checked_dtype(plan, X, y)
    gp.likelihood.check_rows(len(X))
    gp.likelihood.check_response(y)
    check_repeats(X, y, gp.likelihood.variance)
    return cast(gp, dtype), plan, *(jnp.asarray(array, dtype) for array in (X, y, offset))


def checked_sites(gp: GP, plan: Plan, X: Any) -> Any:
    """The sites as an array, having checked that the model and the plan suit them."""
    if not isinstance(gp, GP):
        raise TypeError(f"Expected a jg.GP, such as jg.GP(kernel), but got {type(gp).__name__}.")
    if not isinstance(plan, Plan):
        raise TypeError(f"Expected a plan, from solver.plan(X), but got {type(plan).__name__}.")
    X = as_points(X)
    if X.shape != plan.sites.shape:
        raise ValueError(
            f"The plan was made for X of shape {plan.sites.shape}, but X has shape {X.shape}."
        )
    gp.check_sites(X)
    return X


def checked_dtype(plan: Plan, *arrays: Any) -> np.dtype:
    """The dtype to compute in, having checked that it can tell the sites apart."""
    dtype = working_dtype(*arrays)
    if dtype == np.float32 and plan.sites.float32_problem:
        raise ValueError(plan.sites.float32_problem)
    return dtype
