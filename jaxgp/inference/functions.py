"""The pure functions: the log-likelihood, and conditioning on data."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from jaxgp.aliases import Tree
from jaxgp.data.arrays import (
    as_per_row,
    as_points,
    as_response,
    check_count,
)
from jaxgp.inference.arguments import check_response, checked, checked_dtype, checked_sites
from jaxgp.inference.choice import inference_for, method_name
from jaxgp.inference.contract import Inference, Observations
from jaxgp.inference.exact import ExactInference
from jaxgp.inference.laplace import MOST_STEPS, Laplace, LaplaceInference
from jaxgp.inference.posterior import Coefficients, Posterior
from jaxgp.inference.several_posterior import Posteriors
from jaxgp.linalg.constants import kept_out_of_programs
from jaxgp.linalg.stored import stored_jit
from jaxgp.model import GP
from jaxgp.parameters import cast, is_traced
from jaxgp.solvers import Density, Factor, Plan, Prior
from jaxgp.solvers.capabilities import FisherInformation, PriorDraws, SparseFactor, SquareRoot


def log_likelihood(
    gp: GP,
    plan: Density,
    X: ArrayLike,
    y: ArrayLike,
    *,
    offset: ArrayLike = 0.0,
    inference: str | None = None,
) -> Array:
    """The log marginal likelihood log p(y | X, gp), as the plan's solver computes it.

    It works under `jit`, `grad`, `jvp`, `vmap` and `hessian` in `gp`, `X` and `y`, and
    computes in the dtype of `X` and `y`. A likelihood that is not Gaussian gets an
    approximation, which is NaN if its iteration does not converge.

    Args:
        gp: The model.
        plan: From `solver.plan(X)`.
        X: Sites, of shape (n, d) or (n,).
        y: Observations, of shape (n,).
        offset: A known term added to the function, such as covariates @ coefficients.
        inference: That approximation: `"ep"`, `"variational"` or `"laplace"`. The default is
            the likelihood's own: expectation propagation for most.

    Example:
        >>> import jax
        >>> import jaxgp as jg
        >>> X, y = [0.0, 1.0, 2.0], [0.3, -0.1, 0.4]
        >>> gp, plan = jg.GP(jg.kernels.Matern()), jg.Vecchia(neighbors=2).plan(X)
        >>> value, grads = jax.value_and_grad(jg.log_likelihood)(gp, plan, X, y)
        >>> round(float(value), 3), round(float(grads.kernel.lengthscale), 3)
        (-2.879, 0.36)
    """
    model, density, data = checked(gp, plan, X, y, offset)
    return _log_likelihood(inference_for(model, inference, plan.inference), model, density, data)


def log_likelihoods(
    gp: GP, plan: Density, X: ArrayLike, Y: ArrayLike, *, offset: ArrayLike = 0.0
) -> Array:
    """The (r,) log-likelihoods of the (n, r) replicates `Y`, which share one factorisation.

    Example:
        >>> import jaxgp as jg
        >>> X, Y = [0.0, 1.0, 2.0], [[0.3, 0.0], [-0.1, 0.0], [0.4, 0.0]]
        >>> values = jg.log_likelihoods(jg.GP(jg.kernels.Matern()), jg.Exact().plan(X), X, Y)
        >>> values.round(3).tolist()
        [-2.879, -2.682]
    """
    X, Y = checked_sites(gp, plan, X), as_points(Y, "Y")
    for column in Y.T if not is_traced(Y) else [Y[:, 0]]:
        check_response(gp, X, as_response(column, len(X)))
    dtype, offset = checked_dtype(plan, X, Y), as_per_row(offset, len(X), "offset")
    gp.gaussian_likelihood("Sharing a factorisation")
    X, Y, offset = (jnp.asarray(array, dtype) for array in (X, Y, offset))
    return _log_likelihoods(cast(gp, dtype), plan, Observations(X, Y, offset))


def laplace(
    gp: GP,
    plan: Plan,
    X: ArrayLike,
    y: ArrayLike,
    *,
    offset: ArrayLike = 0.0,
    guess: ArrayLike | None = None,
    max_steps: int = MOST_STEPS,
) -> Laplace:
    """The Laplace approximation: the latent mode f̂, its status, and the log-likelihood.

    With G the likelihood's curvature there, that is log p(y | f̂) + log p(f̂) less
    log|(K⁻¹ + G) / 2π| / 2. Both it and the mode are differentiable.

    Args:
        gp: The model.
        plan: A response Vecchia plan is used with latent conditioning. Planning for that
            in the first place, with `conditioning="latent"`, is faster.
        X: Sites, of shape (n, d) or (n,).
        y: Observations, of shape (n,).
        offset: A known term added to the function.
        guess: (n,) latent values to start from. In a loop, the last mode saves most steps.
        max_steps: The most Newton steps.

    Example:
        >>> import jaxgp as jg
        >>> X, gp = [0.0, 1.0], jg.GP(jg.kernels.Matern(), likelihood=jg.likelihoods.Poisson())
        >>> result = jg.laplace(gp, jg.Exact().plan(X), X, [1, 1])
        >>> bool(result.converged), round(float(result.log_likelihood), 3)
        (True, -2.663)
    """
    model, density, data = checked(gp, plan, X, y, offset)
    if inference_for(model).closed_form:
        raise TypeError("A Gaussian likelihood needs no approximation. Use jg.log_likelihood.")
    method_name(model, "laplace")
    if guess is not None:
        guess = as_per_row(guess, len(data.y), "guess")
        guess = jnp.broadcast_to(guess, data.y.shape).astype(data.y.dtype)
    return _laplace(model, density, data, guess, max_steps)


def condition(
    gp: GP,
    plan: Plan,
    X: ArrayLike,
    y: ArrayLike,
    *,
    offset: ArrayLike = 0.0,
    inference: str | None = None,
) -> Posterior:
    """The posterior p(f | X, y, gp). It takes the arguments of `log_likelihood`.

    Example:
        >>> import jaxgp as jg
        >>> X, y = [0.0, 1.0, 2.0], [0.3, -0.1, 0.4]
        >>> posterior = jg.condition(jg.GP(jg.kernels.Matern()), jg.Exact().plan(X), X, y)
        >>> round(float(posterior.predict([0.5]).mean[0]), 3)
        0.077
    """
    model, density, data = checked(gp, plan, X, y, offset)
    return posterior_of(inference_for(model, inference, plan.inference), model, density, data)


def sample_prior(key: Array, gp: GP, plan: Plan, X: ArrayLike, count: int = 1) -> Array:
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
    check_count("The number of draws", count, 0)
    if not count:
        return jnp.zeros((0, len(X)), dtype)
    simulator = plan.require(PriorDraws, "Drawing from the prior")
    return _sample_prior(key, cast(gp, dtype), simulator, jnp.asarray(X, dtype), count)


def colour(gp: GP, plan: Plan, X: ArrayLike, white: ArrayLike) -> Array:
    """The latent function mean + L · white at the n planned sites, where L Lᵀ is its covariance.

    If the (n,) values `white` are standard normal, the result is a draw from the prior. This is
    the non-centred form that samplers want.

    Example:
        >>> import jaxgp as jg
        >>> X, gp = [0.0], jg.GP(jg.kernels.Matern(variance=4.0))
        >>> jg.colour(gp, jg.Exact().plan(X), X, [1.5]).round(6).tolist()
        [3.0]
    """
    X = checked_sites(gp, plan, X)
    white = as_response(white, len(X), name="white")
    dtype = checked_dtype(plan, X, white)
    root, X = kept_out_of_programs((plan.require(SquareRoot, "Colouring white noise"), X))
    return _colour(cast(gp, dtype), root, jnp.asarray(X, dtype), jnp.asarray(white, dtype))


def factor(gp: GP, plan: Plan, X: ArrayLike, *, latent: bool = False) -> Factor:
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
    sparse, dtype = plan.require(SparseFactor, "A sparse factor"), checked_dtype(plan, X)
    return _factor(cast(gp, dtype), sparse, jnp.asarray(X, dtype), latent)


def fisher_information(
    model_at: Callable[[Array], GP], theta: ArrayLike, plan: Density, X: ArrayLike
) -> Array:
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
    informed, dtype = plan.require(FisherInformation, "Fisher information"), checked_dtype(plan, X)
    return _information(model_at, theta.astype(dtype), informed, jnp.asarray(X, dtype))


@stored_jit
def _factor(gp: GP, plan: SparseFactor, X: Array, latent: bool) -> Factor:
    noise = 0 * X[:, 0] if latent else gp.gaussian_likelihood("The factor of y").noise(X)
    return plan.factor(Prior(gp.kernel, X, noise))


@stored_jit
def _information(
    model_at: Callable[[Array], GP], theta: Array, plan: FisherInformation, X: Array
) -> Array:
    def prior_at(theta: Array) -> Prior:
        gp = cast(model_at(theta), X.dtype)
        return Prior(gp.kernel, X, gp.gaussian_likelihood("Fisher information").noise(X))

    slopes = jax.jacfwd(lambda theta: cast(model_at(theta), X.dtype).mean.vector(X))(theta)
    return plan.information(prior_at, theta) + plan.gram(prior_at(theta), slopes)


def posterior_of(
    inference: Inference,
    gp: GP,
    plan: Density,
    data: Observations,
    coefficients: Coefficients | None = None,
) -> Any:
    """`condition`, on checked arrays, allowing for any uncertain coefficients."""
    if not gp.likelihood.as_several():
        return _if_found(inference, *_condition(inference, gp, plan, data, coefficients))
    plan, exact = inference.adapted(plan), ExactInference()
    functions = (
        posterior_of(exact, own, plan, pseudo_data, None if k else coefficients)
        for k, (own, pseudo_data) in enumerate(separated(inference, gp, plan, data))
    )
    return Posteriors(gp, tuple(functions))


def separated(
    inference: Any, gp: GP, plan: Density, data: Observations
) -> list[tuple[GP, Observations]]:
    """A Gaussian model and pseudo-data for each of a likelihood's several latent functions."""
    return _if_found(inference, *inference.separated(gp, plan, data))


def _if_found(inference: Inference, result: Tree, found: Array | bool) -> Tree:
    if not is_traced(found) and not found:
        raise ValueError(f"{inference.failure}.")
    return result


@stored_jit
def _log_likelihood(inference: Inference, gp: GP, plan: Density, data: Observations) -> Array:
    return inference.evidence(gp, plan, data).log_likelihood


@stored_jit
def _log_likelihoods(gp: GP, plan: Density, replicates: Observations) -> Array:
    exact = ExactInference()

    def one(y: Array) -> tuple[Array, Array]:
        data = replicates._replace(y=y)
        return exact.gaussian_form(gp, plan, data).residual, exact.log_jacobian(gp, data)

    residuals, log_jacobians = jax.vmap(one, 1, (1, 0))(replicates.y)
    prior = exact.gaussian_form(gp, plan, replicates._replace(y=replicates.y[:, 0])).prior
    return plan.log_densities(prior, residuals) + log_jacobians


_laplace = eqx.filter_jit(LaplaceInference().approximate)


@stored_jit
def _condition(
    inference: Inference,
    gp: GP,
    plan: Density,
    data: Observations,
    coefficients: Coefficients | None,
) -> tuple[Posterior, Array | bool]:
    plan = inference.adapted(plan).require(Plan, "Conditioning")
    form = inference.gaussian_form(gp, plan, data)
    columns = form.residual[:, None]
    if coefficients is not None:
        columns = jnp.hstack([columns, coefficients.at_training_sites(data.X)])
    conditioned = plan.condition(form.prior, columns)
    return Posterior(gp, conditioned, data.X, data.offset, coefficients), form.found


@stored_jit
def _colour(gp: GP, plan: SquareRoot, X: Array, white: Array) -> Array:
    return gp.mean.vector(X) + plan.colour(gp.kernel, X, white[:, None])[:, 0]


@stored_jit
def _sample_prior(key: Array, gp: GP, plan: PriorDraws, X: Array, count: int) -> Array:
    return gp.mean.vector(X)[None] + plan.draws(key, gp.kernel, X, count)
