"""Plain regression: a fit's likelihood and trend, with an intercept and no Gaussian process."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxgp.aliases import AnyArray
from jaxgp.fitting import Fit
from jaxgp.fitting.trend import Trend
from jaxgp.kernels import Kernel
from jaxgp.kernels.outputs import has_outputs
from jaxgp.likelihoods import Gaussian, Likelihood
from jaxgp.optimize.maximization import maximize
from jaxgp.parameters import cast, free_leaves, is_under, leaves, replace_leaves

_RANK = 1e-9  # of the largest singular value; an intercept that the trend has already gives less


def held_out(fit: Fit, folds: NDArray) -> tuple[Likelihood, NDArray]:
    """Its likelihood, and the (L, 2, n) latent means and variances, each from the other folds."""
    data, model = fit.data, fit.model
    trend = Trend.of(model, [leaf for leaf in leaves(model) if leaf.path in fit.trend_paths], data)
    outputs = data.X[:, -1].astype(int) if has_outputs(model.kernel) else 0 * folds
    intercepts = (outputs[:, None] == np.unique(outputs)[None]) / np.sqrt(len(outputs))
    basis, sizes, _ = np.linalg.svd(np.hstack([trend.basis, intercepts]), full_matrices=False)
    basis = basis[:, sizes > _RANK * sizes[0]]
    start = np.asarray(model.mean.vector(cast(data.X, float))) + data.whole_offset(fit.coefficients)
    if gaussian := model.likelihood.as_gaussian():
        return gaussian, _least_squares(gaussian, fit, start, basis, folds, outputs)[None]
    # Steps of order one then move the latent values by their own spread.
    return _most_likely(fit, trend, start, basis * np.sqrt(len(basis) * trend.variance), folds)


def _least_squares(
    gaussian: Gaussian, fit: Fit, start: NDArray, basis: NDArray, folds: NDArray, outputs: NDArray
) -> NDArray:
    """Whatever scatter the fit's noise does not cover counts as latent."""
    z, noise = gaussian.transform(fit.data.y)[0] - start, np.asarray(gaussian.noise(fit.data.X))
    moments = np.empty((2, len(z)))
    for out in (folds == fold for fold in np.unique(folds)):
        inverse = np.linalg.pinv(basis[~out].T @ basis[~out], rtol=_RANK)
        fitted = basis @ (inverse @ (z[~out] @ basis[~out]))
        freedom = np.maximum(np.bincount(outputs, ~out) - np.linalg.matrix_rank(inverse), 1)
        scatter = (np.bincount(outputs, ~out * (z - fitted) ** 2) / freedom)[outputs]
        covered = (np.bincount(outputs, noise) / np.maximum(np.bincount(outputs), 1))[outputs]
        variance = scatter * (1 + np.sum(basis @ inverse * basis, axis=1)) - covered
        moments[:, out] = (start + fitted)[out], variance[out].clip(min=0)
    return moments


class _Estimates(NamedTuple):
    likelihood: Likelihood
    steps: AnyArray  # from the fit's own trend


def _most_likely(
    fit: Fit, trend: Trend, start: NDArray, basis: NDArray, folds: NDArray
) -> tuple[Likelihood, NDArray]:
    """The likelihood that is returned has any dispersion estimated from all the rows."""
    model = fit.model
    learned = {leaf.path for leaf in free_leaves(model, fit.goal.fixed)} | {"steps"}
    first = _Estimates(model.likelihood, np.zeros(basis.shape[1]))
    spread = trend.variances_by_output * model.likelihood.typical_weight()
    noisy = first._replace(likelihood=model.likelihood.at_scale(spread))
    # Beside a process, a concentration may have run to its limit, where it has no slope.
    starts = {
        leaf.place: np.minimum(leaf.value, np.sqrt(leaf.domain.high))
        for leaf in leaves(noisy)
        if leaf.path in learned and not is_under(leaf.path, "likelihood.kernel")
    }
    fixed = [leaf.path for leaf in leaves(first) if leaf.place not in starts]
    arrays = cast((model.kernel, fit.data.y, start, basis), float)

    def best(rows: NDArray, start: _Estimates) -> _Estimates:
        found = maximize(_log_likelihood, cast(start, float), rows, *arrays, fixed=fixed)
        return jax.device_get(found.model)

    whole = best(folds >= 0, replace_leaves(first, starts))
    latent = start.copy()
    for out in (folds == fold for fold in np.unique(folds)):
        latent[out] += basis[out] @ best(~out, whole).steps
    means = np.atleast_2d(np.transpose(_all_latents(whole.likelihood, model.kernel, latent)))
    return whole.likelihood, np.stack([means, 0 * means], axis=1)


def _log_likelihood(
    estimates: _Estimates, rows: Array, kernel: Kernel, y: Array, start: Array, basis: Array
) -> Array:
    f = _all_latents(estimates.likelihood, kernel, start + basis @ estimates.steps)
    return jnp.sum(jnp.where(rows, estimates.likelihood.each_row("log_density", y, f), 0))


def _all_latents(likelihood: Likelihood, kernel: Kernel, trend: AnyArray) -> Array:
    """The (n,) trend; or with several functions, the (n, L) prior means."""
    if (several := likelihood.as_several()) is None:
        return jnp.asarray(trend)
    levels = jnp.concatenate([group.levels for group in several.functions(kernel)])
    leads = (np.arange(len(levels)) == 0) & (not several.scores_classes)
    return levels[None] + leads[None] * trend[:, None]
