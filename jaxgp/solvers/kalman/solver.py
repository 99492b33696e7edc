"""The Kalman solver behind the solver contract."""

import dataclasses
import functools
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.aliases import AnyArray
from jaxgp.kernels import Kernel, Periodic
from jaxgp.linalg.lapack import cholesky
from jaxgp.linalg.semidefinite import matmul
from jaxgp.linalg.stored import stored_jit
from jaxgp.linalg.varying import varying_like
from jaxgp.parameters import is_traced
from jaxgp.runtime.buckets import bucket
from jaxgp.runtime.platforms import for_cpu
from jaxgp.solvers.capabilities import AbsentRows, PriorDraws, Residuals, Smoothing
from jaxgp.solvers.contract import Conditioned, Plan, Prior, Solver, Unsupported, cross_products
from jaxgp.solvers.kalman import filter as kalman
from jaxgp.solvers.kalman.cycles import harmonics_needed
from jaxgp.solvers.kalman.statespace import check_kernel, dynamics, has_state_space_form, readout
from jaxgp.solvers.sites import Sites
from jaxgp.solvers.target import Target

_PADDING, _LARGEST_PADDED = 512, 2**19  # rows; an absent one costs as much as any
_MOST_ENTRIES = 2**26  # rows times states squared; a gradient holds about eight such arrays
_SPARE, _USUAL_HARMONICS = 10, 8
_FILTER_MEMORY = 64  # steps; no matrix is factorised, but rounding builds up over about so many
_STEPS_PER_BATCH = 2**20  # over all the paths drawn at once; it bounds the working memory


class Kalman(Solver):
    """The exact likelihood, predictions and draws in O(n), for one input.

    It takes half-integer `Matern` kernels, `Wiener`, `Constant`, `Periodic` and `Cosine`, their
    sums and multiples, and their products with those last two. Times may be unsorted or repeated.

    Args:
        parallel: Use an associative scan instead of a loop. The default is to do so when
            JAX's default device is an accelerator.
        tolerance: `Periodic` is cut to as many harmonics as keep every covariance within this share
            of its variance. A plan chooses them for the kernel that it is given.

    Example:
        >>> import jaxgp as jg
        >>> X, y = [2.0, 0.0, 1.0], [0.4, 0.3, -0.1]
        >>> gp = jg.GP(jg.kernels.Matern())
        >>> round(float(jg.log_likelihood(gp, jg.Kalman().plan(X), X, y)), 3)
        -2.879
    """

    takes_any_kernel: ClassVar[bool] = False
    is_exact: ClassVar[bool] = True
    parallel: bool | None = eqx.field(default=None, static=True)
    tolerance: float = eqx.field(default=1e-6, static=True, kw_only=True)

    def __check_init__(self) -> None:
        if not 0 < self.tolerance < 1:
            raise ValueError(f"tolerance must lie between 0 and 1, but is {self.tolerance}.")

    def affords(self, kernel: Kernel, rows: int) -> bool:
        """Whether it takes this kernel, and a gradient on so many rows fits in a few gigabytes."""
        return has_state_space_form(kernel) and rows * self.states(kernel) ** 2 <= _MOST_ENTRIES

    def states(self, kernel: Kernel) -> int:
        """The size of the state, for a kernel that it takes."""
        model = functools.partial(dynamics, harmonics=self._harmonics(kernel))
        return eqx.filter_eval_shape(lambda own: model(own, jnp.zeros(2)).slope, kernel).shape[0]

    def _harmonics(self, kernel: Kernel | None) -> int:
        if kernel is None or is_traced(kernel):
            kernel = Periodic()
        # With some to spare, a search seldom outgrows its plan.
        return -2 * (-harmonics_needed(kernel, self.tolerance / _SPARE) // 2)

    def _plan(self, sites: Sites, X: AnyArray, kernel: Kernel | None) -> Plan:
        if X.shape[1] != 1:
            raise ValueError(f"Kalman takes one input, but X has {X.shape[1]}. Use jg.Vecchia().")
        if kernel is not None:
            check_kernel(kernel)
        order = (jnp if is_traced(X) else np).argsort(X[:, 0], stable=True).astype(np.int32)
        parallel = not for_cpu() if self.parallel is None else self.parallel
        harmonics = self._harmonics(kernel)
        if kernel is not None and harmonics > _USUAL_HARMONICS and not self.affords(kernel, len(X)):
            raise Unsupported(
                f"This kernel's cycle is so sharp that Kalman needs {harmonics} harmonics, too "
                f"many for {len(X):,} rows. Raise its tolerance, or use jg.Vecchia()."
            )
        return KalmanPlan(sites.anywhere(), order, parallel, harmonics, self.tolerance)

    def __str__(self) -> str:
        return "Kalman"


class KalmanPlan(PriorDraws, Residuals, Smoothing, AbsentRows):
    """The order of the times."""

    order: Array
    parallel: bool = eqx.field(static=True)
    harmonics: int = eqx.field(static=True)
    tolerance: float = eqx.field(static=True)
    present: Array | None = None  # in a padded plan, which rows are real

    @property
    def factor_size(self) -> int:
        return _FILTER_MEMORY

    def log_density(self, prior: Prior, residual: Array) -> Array:
        order = self._sorted(prior.X)
        ones, steps = _steps(
            prior.kernel,
            self.harmonics,
            prior.X[order, 0],
            self._noise(prior)[order],
            residual[order],
        )
        return kalman.log_density(ones, self.parallel, steps)

    def gram(self, prior: Prior, columns: Array) -> Array:
        return cross_products(jax.vmap(lambda column: self.whiten(prior, column), 1, 1)(columns))

    def whiten(self, prior: Prior, residual: Array) -> Array:
        order = self._sorted(prior.X)
        data = prior.X[order, 0], self._noise(prior)[order], residual[order]
        ones, steps = _steps(prior.kernel, self.harmonics, *data)
        return jnp.zeros_like(residual).at[order].set(kalman.whiten(ones, self.parallel, steps))

    def condition(self, prior: Prior, columns: Array) -> Conditioned:
        check_kernel(prior.kernel)
        order = self._sorted(prior.X)
        data = prior.X[order, 0], self._noise(prior)[order], columns[order]
        return Smoother(prior.kernel, *data, self.parallel, self.harmonics)

    def draws(self, key: Array, kernel: Kernel, X: Array, count: int) -> Array:
        order = self._sorted(X)
        paths = _paths(key, kernel, self.harmonics, X[order, 0], count, self.parallel)
        return jnp.zeros_like(paths).at[:, order].set(paths)

    def suits(self, kernel: Kernel) -> bool:
        return harmonics_needed(kernel, self.tolerance) <= self.harmonics

    def round_size(self, lasting: bool = False) -> int | None:
        rows = self.sites.shape[0]
        return bucket(rows, _PADDING) if lasting or rows <= _LARGEST_PADDED else None

    def extended(self, size: int) -> "KalmanPlan":
        rows, order = self.sites.shape[0], np.asarray(self.order)
        # Absent rows repeat the last row's time, and observe nothing.
        order = np.insert(order, np.argmax(order) + 1, np.arange(rows, size))
        order, present = jax.device_put((order, np.arange(size) < rows))
        return dataclasses.replace(self, sites=Sites((size, 1)), order=order, present=present)

    def _noise(self, prior: Prior) -> Array:
        noise = prior.floored(self.factor_size).noise
        return noise if self.present is None else jnp.where(self.present, noise, jnp.inf)

    def _sorted(self, X: Array) -> Array:
        """The planned order, unless the times have since moved past each other."""
        times, order = jax.lax.optimization_barrier((jax.lax.stop_gradient(X[:, 0]), self.order))
        return jax.lax.cond(
            jnp.all(jnp.diff(times[order]) >= 0),
            lambda: varying_like(order, times),
            lambda: varying_like(jnp.argsort(times).astype(order.dtype), times, order),
        )


def _steps(
    kernel: Kernel, harmonics: int, times: Array, noise: Array, values: Array
) -> tuple[tuple[int, ...], kalman.Steps]:
    """The entries of the state that add up to the function, and the filter's input."""
    model = dynamics(kernel, times, harmonics)
    ones = tuple(np.flatnonzero(model.value).tolist())
    return ones, kalman.Steps(model.transitions, model.shocks, noise, values)


def _paths(
    key: Array, kernel: Kernel, harmonics: int, times: Array, count: int, parallel: bool
) -> Array:
    """(count, n) prior draws at ascending times."""
    ones, steps = _steps(kernel, harmonics, times, times, times)
    # Shocks vanish between equal times, and their entries differ hugely in size.
    variances = jnp.diagonal(steps.shock, axis1=1, axis2=2)
    alive = variances > jnp.finfo(times.dtype).tiny ** 0.5
    coupled = alive[:, :, None] & alive[:, None, :]
    identity = jnp.eye(alive.shape[1], dtype=times.dtype)[None]
    roots = cholesky(jnp.where(coupled, steps.shock, identity)) * coupled

    def path(key: Array) -> Array:
        kicks = jnp.sum(roots * jax.random.normal(key, alive.shape, times.dtype)[:, None], axis=-1)
        return kalman.simulate(ones, parallel, steps.transition, kicks)

    return jax.lax.map(path, jax.random.split(key, count), batch_size=_batch(times, count))


def _batch(times: Array, count: int) -> int:
    return max(1, min(count, _STEPS_PER_BATCH // len(times)))


class Smoother(Conditioned):
    """The sorted data. New times join them as steps at which nothing is observed."""

    kernel: Kernel
    times: Array
    noise: Array
    values: Array
    parallel: bool = eqx.field(static=True)
    harmonics: int = eqx.field(static=True)

    @stored_jit
    def marginals(self, X_new: Array, target: Target) -> tuple[Array, Array]:
        times, noise, values, places = self._merged(X_new)
        mean, variance = self._smooth(times, noise, values, target)
        return mean[places], variance[places]

    @stored_jit
    def combinations(self, X_new: Array, matrix: Array) -> tuple[Array, Array]:
        times, noise, values, places = self._merged(X_new)
        ones, steps = _steps(self.kernel, self.harmonics, times, noise, values[:, 0])
        weights = jnp.zeros((len(matrix), len(times)), times.dtype).at[:, places].set(matrix)
        spread = jax.vmap(
            lambda row: kalman.covariance_times(ones, self.parallel, steps, row), out_axes=1
        )(weights)
        means = self._smooth(times, noise, jnp.hstack([values, spread]), Target())[0][places]
        kept = values.shape[1]
        return means[:, :kept], matmul(matrix, spread[places] - means[:, kept:])

    def _smooth(
        self, times: Array, noise: Array, columns: Array, target: Target
    ) -> tuple[Array, Array]:
        def one(values: Array) -> tuple[Array, Array]:
            ones, steps = _steps(self.kernel, self.harmonics, times, noise, values)
            return kalman.smooth(
                ones, self.parallel, steps, readout(self.kernel, times, target, self.harmonics)
            )

        return jax.vmap(one, 1, (1, None))(columns)

    @stored_jit
    def draws(self, key: Array, X_new: Array, count: int) -> Array:
        # A prior path, corrected by smoothing how the data differ from that path's own data.
        times, noise, values, places = self._merged(X_new)
        deviations = jnp.sqrt(jnp.where(jnp.isinf(noise), 1.0, noise))

        def draw(keys: Array) -> Array:
            path = _paths(keys[0], self.kernel, self.harmonics, times, 1, self.parallel)[0]
            fake = path + deviations * jax.random.normal(keys[1], path.shape, path.dtype)
            mean, _ = self._smooth(times, noise, values[:, :1] - fake[:, None], Target())
            return (path + mean[:, 0])[places]

        return jax.lax.map(draw, jax.random.split(key, (count, 2)), batch_size=_batch(times, count))

    def _merged(self, X_new: Array) -> tuple[Array, Array, Array, Array]:
        """Times, noise and values of all steps, and the step of each new point."""
        new = X_new[:, 0]
        order = jnp.argsort(new)
        slots = jnp.searchsorted(self.times, new[order], side="right") + jnp.arange(len(new))
        places = jnp.zeros_like(slots).at[order].set(slots)
        is_new = jnp.zeros(len(self.times) + len(new), bool).at[slots].set(True)
        source = jnp.cumsum(~is_new) - 1
        times = self.times[source].at[places].set(new)
        return times, jnp.where(is_new, jnp.inf, self.noise[source]), self.values[source], places
