"""The multi-resolution filter of Jurek and Katzfuss, for a field that evolves linearly."""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxgp.aliases import AnyArray
from jaxgp.inference.arguments import checked_dtype, checked_sites
from jaxgp.kernels import Kernel
from jaxgp.linalg.stored import stored_jit
from jaxgp.model import GP
from jaxgp.parameters import cast, is_traced
from jaxgp.solvers import Plan, Prior
from jaxgp.solvers.capabilities import Dynamics, Filtering

if TYPE_CHECKING:
    from scipy.sparse import sparray, spmatrix

type Evolution = "sparray | spmatrix | ArrayLike | tuple[ArrayLike, ArrayLike]"

_PURPOSE = "The multi-resolution filter"


class Filtered(NamedTuple):
    """The field at each time, given the observations up to that time."""

    mean: Array  # (times, n)
    variance: Array  # (times, n)
    log_likelihood: Array  # of all the observations


def multiresolution_filter(
    gp: GP,
    plan: Plan,
    X: ArrayLike,
    observations: ArrayLike,
    evolution: Evolution,
    innovation: Kernel,
) -> Filtered:
    """Filter f[t] = evolution @ f[t-1] + w[t], with w[t] ~ GP(0, innovation) and f[0] ~ gp.

    Each forecast covariance is replaced by its multi-resolution approximation, so a step
    costs O(n m² (m + e²)), for chains of m knots and e entries in a row of the evolution.
    The result is differentiable in `gp`, `innovation` and a sparse evolution's values.

    Args:
        gp: The field at the first time. Its likelihood gives the observations' noise.
        plan: From `jg.MRA(...).plan(X)`.
        X: The (n, d) sites of the field.
        observations: Shape (times, n), with NaN wherever a site is not observed.
        evolution: An (n, n) SciPy sparse or NumPy matrix, or a pair of (n, e) arrays that
            hold each row's column numbers and values.
        innovation: The covariance of what each step adds.

    Example:
        >>> import numpy as np
        >>> import jaxgp as jg
        >>> X, gp = np.linspace(0, 1, 3), jg.GP(jg.kernels.Matern())
        >>> seen = [[1.0, np.nan, np.nan], [np.nan, np.nan, np.nan]]
        >>> plan, halving = jg.MRA().plan(X), 0.5 * np.eye(3)
        >>> result = jg.multiresolution_filter(gp, plan, X, seen, halving, gp.kernel)
        >>> [round(float(mean), 3) for mean in result.mean[:, 0]]
        [0.909, 0.455]
    """
    X, observations = checked_sites(gp, plan, X), jnp.asarray(observations) * 1.0
    plan = plan.require(Filtering, _PURPOSE)
    if observations.ndim != 2 or observations.shape[1] != len(X) or not len(observations):
        raise ValueError(
            f"observations must have shape (times, {len(X)}), not {observations.shape}."
        )
    if not is_traced(observations) and np.isinf(observations).any():
        time, site = np.argwhere(np.isinf(observations))[0]
        raise ValueError(f"observations is infinite at time {time}, site {site}.")
    gp.likelihood.check_response(observations.ravel())
    arguments = gp, X * 1.0, observations, Dynamics(*_by_rows(evolution, len(X)), innovation)
    return _filter(plan, *cast(arguments, checked_dtype(plan, X, observations)))


def _by_rows(matrix: Evolution, size: int) -> tuple[Any, Any]:
    """The column numbers and values in each row, padded with zero values."""
    columns: AnyArray
    values: AnyArray
    if isinstance(matrix, tuple):
        columns, values = jnp.asarray(matrix[0], np.int32), jnp.asarray(matrix[1]) * 1.0
        legal = is_traced(columns) or bool(
            np.all((np.asarray(columns) >= 0) & (np.asarray(columns) < size))
        )
        if columns.shape != values.shape or columns.shape[:-1] != (size,) or not legal:
            raise ValueError(
                f"The evolution must be two arrays of shape ({size}, e), with columns below {size}."
            )
        return columns, values
    from scipy.sparse import csr_array

    sparse = csr_array(matrix)
    if sparse.shape != (size, size) or not np.isfinite(sparse.data).all():
        raise ValueError(
            f"The evolution must be finite, of shape {(size, size)}, not {sparse.shape}."
        )
    counts = np.diff(sparse.indptr)
    used = np.arange(max(1, counts.max())) < counts[:, None]
    columns, values = np.zeros(used.shape, np.int32), np.zeros(used.shape)
    columns[used], values[used] = sparse.indices, sparse.data
    return columns, values


@stored_jit
def _filter(plan: Filtering, gp: GP, X: Array, observations: Array, dynamics: Dynamics) -> Filtered:
    likelihood, seen = gp.gaussian_likelihood(_PURPOSE), ~jnp.isnan(observations)
    z, log_jacobians = likelihood.transform(jnp.where(seen, observations, 1.0))
    prior = Prior(gp.kernel, X, likelihood.noise(X))
    mean, variance, log_density = plan.filter(
        prior, gp.mean.vector(X), dynamics, jnp.where(seen, z, jnp.nan)
    )
    return Filtered(mean, variance, log_density + jnp.sum(seen * log_jacobians))
