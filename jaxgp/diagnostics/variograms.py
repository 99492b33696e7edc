"""The data's variogram beside the model's."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike, NDArray

from jaxgp.data.arrays import check_count
from jaxgp.fitting import Fit
from jaxgp.fitting.effects import input_numbers
from jaxgp.geometry import build_tree, nearest
from jaxgp.inference.choice import inference_for
from jaxgp.inference.contract import Observations
from jaxgp.kernels import Sphere
from jaxgp.kernels.base import embed
from jaxgp.linalg.stored import stored_jit
from jaxgp.model import GP
from jaxgp.parameters import cast
from jaxgp.runtime.host import host_float64
from jaxgp.solvers import Plan

_ALL_PAIRS_UP_TO = 1000  # rows
_QUERIES, _PARTNERS = 4000, 32  # rows, and neighbours of each, that give one scale its pairs
_THINNING = 6  # the ratio of rows from one scale to the next
_REACH_DIVISOR = 3  # of the extent; longer lags have only pairs from the edges


class Variogram(NamedTuple):
    """Half the mean squared difference of residuals, in the bins of distance that have pairs.

    Attributes:
        distance: The mean distance of each bin's pairs.
        empirical: From the data.
        fitted: What the model expects of those same pairs, noise included.
        pairs: How many there were.
    """

    distance: NDArray
    empirical: NDArray
    fitted: NDArray
    pairs: NDArray


def variogram(
    fit: Fit, bins: Any = 15, *, inputs: ArrayLike | None = None, seed: int = 0
) -> Variogram:
    """The variogram of the residuals from the trend. Large data use a sample of pairs.

    Args:
        fit: A fit with a Gaussian likelihood.
        bins: Their number, out to a third of the sites' extent, or their edges.
        inputs: Where to measure distance, by name or number. The default is all, or with a
            `Sphere` kernel the chord. The model's values allow for every input.
        seed: For the sample.

    Example:
        >>> import numpy as np
        >>> import jaxgp as jg
        >>> fit = jg.fit(np.arange(60.0), np.random.default_rng(0).standard_normal(60))
        >>> jg.diagnostics.variogram(fit, [0.5, 1.5, 2.5]).pairs.tolist()
        [59, 58]
    """
    fit.model.gaussian_likelihood("A variogram")
    points = fit.data.X if inputs is None else fit.data.X[:, input_numbers(inputs, fit.data)]
    spheres = [part for part in fit.model.kernel.components() if isinstance(part, Sphere)]
    if inputs is None and spheres:
        points = spheres[0].seen_by_inner(points[:, :2])
    if not np.ndim(bins):
        check_count("bins", bins, 1)
        bins = np.linspace(0, np.linalg.norm(np.ptp(points, axis=0)) / _REACH_DIVISOR, bins + 1)
    first, second = _pairs(points, np.random.default_rng(seed))
    with host_float64():
        arguments = cast(fit.model, float), fit.plan, fit.observations()
        halves = jax.device_get(_half_squares(first, second, *arguments))
    distances = np.linalg.norm(points[first] - points[second], axis=1)
    counts = np.histogram(distances, bins)[0]
    sums = (np.histogram(distances, bins, weights=values)[0] for values in (distances, *halves))
    distance, empirical, fitted = (total[counts > 0] / counts[counts > 0] for total in sums)
    return Variogram(distance, empirical, fitted, counts[counts > 0])


def _pairs(points: NDArray, rng: np.random.Generator) -> tuple[NDArray, NDArray]:
    """Distinct pairs of rows. Neighbours in ever thinner samples give every scale its share."""
    if len(points) <= _ALL_PAIRS_UP_TO:
        first, second = np.triu_indices(len(points), 1)
        return first, second
    rows, found = rng.permutation(len(points)), []
    while len(rows) > _ALL_PAIRS_UP_TO:
        partners = rows[nearest(build_tree(points[rows]), points[rows[:_QUERIES]], _PARTNERS)]
        found.append([np.repeat(rows[:_QUERIES], _PARTNERS), partners.ravel()])
        rows = rows[: max(len(rows) // _THINNING, _ALL_PAIRS_UP_TO)]
    ends = np.sort(np.hstack([*found, rows[np.array(np.triu_indices(len(rows), 1))]]), axis=0)
    first, second = np.divmod(np.unique(ends[0] * len(points) + ends[1]), len(points))
    return first[first != second], second[first != second]


@stored_jit
def _half_squares(
    first: NDArray, second: NDArray, gp: GP, plan: Plan, data: Observations
) -> tuple[Array, Array]:
    form = inference_for(gp).gaussian_form(gp, plan, data)
    prior, residual = form.prior, form.residual
    kernel, features = embed(gp.kernel, data.X)
    variances = kernel.diagonal(features) + prior.noise
    covariances = jax.vmap(kernel)(features[first], features[second])
    expected = (variances[first] + variances[second]) / 2 - covariances
    return (residual[first] - residual[second]) ** 2 / 2, expected
