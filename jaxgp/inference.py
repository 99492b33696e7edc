"""The pure functions: the log-likelihood, and conditioning on data."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.inputs import as_points, as_response, check_repeats, working_dtype
from jaxgp.likelihoods import Gaussian
from jaxgp.model import GP
from jaxgp.parameters import cast, is_traced
from jaxgp.prediction import Prediction
from jaxgp.solvers import Conditioned, Plan, Prior

_SMALLEST_BATCH = 64
_LARGEST_BATCH = 2**17


def log_likelihood(gp: GP, plan: Plan, X: Any, y: Any) -> Array:
    """The log marginal likelihood log p(y | X, gp), as the plan's solver computes it.

    It works under `jit`, `grad`, `jvp`, `vmap` and `hessian` in `gp`, `X` and `y`, and
    computes in the dtype of `X` and `y`.

    Args:
        gp: The model.
        plan: From `solver.plan(X)`.
        X: Sites, of shape (n, d) or (n,).
        y: Observations, of shape (n,).

    Example:
        >>> import jax
        >>> import jaxgp as jg
        >>> X, y = [0.0, 1.0, 2.0], [0.3, -0.1, 0.4]
        >>> gp, plan = jg.GP(jg.kernels.Matern()), jg.Vecchia(neighbors=2).plan(X)
        >>> value, grads = jax.value_and_grad(jg.log_likelihood)(gp, plan, X, y)
        >>> round(float(value), 3), round(float(grads.kernel.lengthscale), 3)
        (-2.879, 0.36)
    """
    return _log_likelihood(*_checked(gp, plan, X, y))


def condition(gp: GP, plan: Plan, X: Any, y: Any) -> "Posterior":
    """The posterior p(f | X, y, gp). It takes the arguments of `log_likelihood`.

    Example:
        >>> import jaxgp as jg
        >>> X, y = [0.0, 1.0, 2.0], [0.3, -0.1, 0.4]
        >>> posterior = jg.condition(jg.GP(jg.kernels.Matern()), jg.Exact().plan(X), X, y)
        >>> round(float(posterior.predict([0.5]).mean[0]), 3)
        0.077
    """
    return _condition(*_checked(gp, plan, X, y))


def prior_and_residual(gp: GP, X: Array, y: Array) -> tuple[Prior, Array]:
    """The zero-mean problem that a plan solves, from a model and data of one dtype."""
    return Prior(gp.kernel, X, gp.likelihood.noise(len(X))), y - gp.mean.vector(X)


@eqx.filter_jit
def _log_likelihood(gp: GP, plan: Plan, X: Array, y: Array) -> Array:
    return plan.log_density(*prior_and_residual(gp, X, y))


@eqx.filter_jit
def _condition(gp: GP, plan: Plan, X: Array, y: Array) -> "Posterior":
    return Posterior(gp, plan.condition(*prior_and_residual(gp, X, y)), X)


def _checked(gp: GP, plan: Plan, X: Any, y: Any) -> tuple[GP, Plan, Array, Array]:
    if not isinstance(gp, GP):
        raise TypeError(f"Expected a jg.GP, such as jg.GP(kernel), but got {type(gp).__name__}.")
    if not isinstance(plan, Plan):
        raise TypeError(f"Expected a plan, from solver.plan(X), but got {type(plan).__name__}.")
    X = as_points(X)
    y = as_response(y, len(X))
    if X.shape != plan.sites.shape:
        raise ValueError(
            f"The plan was made for X of shape {plan.sites.shape}, but X has shape {X.shape}."
        )
    dtype = working_dtype(X, y)
    if dtype == np.float32 and plan.sites.float32_problem:
        raise ValueError(plan.sites.float32_problem)
    gp.likelihood.check_rows(len(X))
    check_repeats(X, y, gp.likelihood.variance)
    return cast(gp, dtype), plan, jnp.asarray(X, dtype), jnp.asarray(y, dtype)


class Posterior(eqx.Module):
    """A Gaussian process given data, as `condition` returns it. It is a pytree."""

    gp: GP
    conditioned: Conditioned
    X: Array

    def predict(self, X_new: Any, *, noise: Any = None) -> Prediction:
        """The mean and variance of the latent function at each of k new points.

        Args:
            X_new: Shape (k, d), or (k,) with one input.
            noise: The noise variance of new observations, one number or one per point,
                for `.observed`. The default is the model's, unless that is per row.
        """
        X_new = as_points(X_new, "X_new", self.X.shape[1])
        if noise is not None:
            noise = Gaussian(noise).noise(len(X_new)).astype(self.X.dtype)
        elif not self.gp.likelihood.per_row:
            noise = self.gp.likelihood.variance
        if not len(X_new):
            nothing = jnp.zeros(0, self.X.dtype)
            return Prediction(nothing, nothing, noise)
        if is_traced((self, X_new)):
            return Prediction(*self._marginals(jnp.asarray(X_new, self.X.dtype)), noise)
        return Prediction(*self._in_batches(np.asarray(X_new, self.X.dtype)), noise)

    def _marginals(self, X_new: Any) -> tuple[Array, Array]:
        return _add_mean(self.gp, X_new, *self.conditioned.marginals(X_new))

    def _in_batches(self, X_new: Any) -> tuple[Array, Array]:
        # Batches bound the memory, and sizes that are powers of two are seldom recompiled.
        limit = max(_LARGEST_BATCH, len(self.X) // 8)
        size = max(_SMALLEST_BATCH, 1 << (min(len(X_new), limit) - 1).bit_length())
        padded = np.pad(X_new, ((0, -len(X_new) % size), (0, 0)), mode="edge")
        batches = [self._marginals(batch) for batch in np.split(padded, len(padded) // size)]
        xp = jnp if is_traced(batches) else np
        mean, variance = (
            xp.concatenate(parts)[: len(X_new)] for parts in zip(*batches, strict=True)
        )
        return jax.device_put((mean, variance))


@eqx.filter_jit
def _add_mean(gp: GP, X_new: Array, mean: Array, variance: Array) -> tuple[Array, Array]:
    return mean + gp.mean.vector(X_new), jnp.maximum(variance, 0.0)
