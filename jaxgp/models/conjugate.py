"""The conjugate NNGP model of Finley et al. (2019): Bayesian inference with no sampling."""

import dataclasses
import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike, NDArray

from jaxgp import likelihoods, means
from jaxgp.aliases import AnyArray
from jaxgp.data.alignment import check_aligned
from jaxgp.data.schema import Coded
from jaxgp.fitting.data import Data
from jaxgp.fitting.tables import for_table
from jaxgp.fitting.trend import Trend
from jaxgp.inference.posterior import in_batches
from jaxgp.inference.prediction import Prediction
from jaxgp.kernels import Kernel
from jaxgp.linalg.stored import stored_jit
from jaxgp.model import GP
from jaxgp.parameters import cast, free_leaves
from jaxgp.runtime.host import host_float64
from jaxgp.solvers import Conditioned, Plan, Prior, Solver, Target, Vecchia

_DEFAULT_SHAPE = 2.0  # of the prior on σ², whose mean is then its scale


class StudentT(Prediction):
    """A prediction whose distribution is Student's t with this mean and variance."""

    degrees_of_freedom: float = eqx.field(kw_only=True, static=True)

    @property
    def scale(self) -> AnyArray:
        """The scale parameter, a little below `std`."""
        return self.std * math.sqrt(1 - 2 / self.degrees_of_freedom)

    def quantile(self, probability: float) -> AnyArray:
        from scipy.special import stdtrit

        return self.mean + stdtrit(self.degrees_of_freedom, probability) * self.scale

    def log_density(self, y: ArrayLike) -> NDArray:
        from scipy import stats

        return stats.t.logpdf(y, self.degrees_of_freedom, self.mean, self.scale)

    def crps(self, y: ArrayLike) -> NDArray:
        from scipy import special, stats

        nu, z = self.degrees_of_freedom, (y - self.mean) / self.scale
        spread = np.exp(
            special.betaln(0.5, nu - 0.5) - 2 * special.betaln(0.5, nu / 2)
        ) * math.sqrt(nu)
        inside = z * (2 * stats.t.cdf(z, nu) - 1) + 2 * (
            stats.t.pdf(z, nu) * (nu + z**2) - spread
        ) / (nu - 1)
        return self.scale * inside

    def _in_units_of_y(self, variance: AnyArray) -> Prediction:
        return dataclasses.replace(self, variance=variance, noise=0.0)


class Candidate(NamedTuple):
    """One point of a grid, with its cross-validated scores."""

    kernel: Kernel
    noise_ratio: float
    crps: float
    rmse: float


@dataclasses.dataclass(frozen=True, eq=False)
class ConjugateFit:
    """The posterior σ² ~ InverseGamma(shape, scale) and β | σ² ~ N(coefficients, σ² V).

    Attributes:
        kernel: The chosen kernel.
        noise_ratio: The chosen noise variance, relative to σ².
        coefficients: The intercept, then those of the covariates.
        coefficient_covariance: Their posterior covariance, E[σ²] V.
        shape: a + n / 2, as in spNNGP.
        scale: b + rᵀΣ⁻¹r / 2, for the residuals r.
        grid: Every candidate's scores; empty if there was only one.
    """

    kernel: Kernel
    noise_ratio: float
    coefficients: NDArray
    coefficient_covariance: NDArray
    shape: float
    scale: float
    grid: tuple[Candidate, ...]
    _problem: "_Problem" = dataclasses.field(repr=False)
    _step: NDArray = dataclasses.field(repr=False)  # the coefficients in the trend's basis
    _information: NDArray = dataclasses.field(repr=False)
    _conditioned: Conditioned = dataclasses.field(repr=False)

    @property
    def variance(self) -> float:
        """The posterior mean of σ²."""
        return self.scale / (self.shape - 1)

    def predict(self, X_new: ArrayLike, *, covariates: ArrayLike | None = None) -> StudentT:
        """The latent function at k new points, with the uncertainty of β and σ² included."""
        data, trend = self._problem.data, self._problem.trend
        check_aligned({"X_new": X_new, "covariates": covariates})
        X_new, covariates = (
            np.asarray(part, float) for part in data.new_rows(X_new, covariates, True)
        )
        with host_float64():
            self.kernel.check_sites(X_new, "X_new")
            kriged, variance = in_batches(
                lambda X: self._conditioned.marginals(X, Target()), X_new, len(data.y)
            )
        basis = np.linalg.solve(trend.triangle.T, np.vstack([np.ones(len(X_new)), covariates.T])).T
        unexplained = basis - kriged[:, :-1]
        mean = basis @ trend.ordinary + kriged[:, -1] + unexplained @ self._step
        variance = np.maximum(variance, 0) + np.sum(
            unexplained.T * np.linalg.solve(self._information, unexplained.T), axis=0
        )
        return StudentT(
            mean,
            self.variance * variance,
            self.variance * self.noise_ratio,
            degrees_of_freedom=2 * self.shape,
        )


class _Problem(NamedTuple):
    data: Data
    trend: Trend
    prior: tuple[float, float]

    @classmethod
    def of(cls, data: Data, kernel: Kernel, prior: tuple[float, float] | None) -> "_Problem":
        model = GP(kernel, means.Constant())
        trend = Trend.of(model, free_leaves(model, ["kernel", "likelihood"]), data)
        return cls(data, trend, prior or (_DEFAULT_SHAPE, trend.variance))

    def solve(self, plan: Plan, kernel: Kernel, ratio: float) -> ConjugateFit:
        data, trend, (a, b), rows = self.data, self.trend, self.prior, len(self.data.y)
        columns = np.column_stack([trend.basis, data.y - trend.basis @ trend.ordinary])
        prior = Prior(*cast((kernel, data.X, np.full(rows, ratio)), float))
        gram, conditioned = jax.device_get(_solve(plan, prior, jax.device_put(columns)))
        step = np.linalg.solve(gram[:-1, :-1], gram[:-1, -1])
        shape, scale = a + rows / 2, b + float(gram[-1, -1] - step @ gram[:-1, -1]) / 2
        coefficients, root = trend.solution(step, np.linalg.inv(gram[:-1, :-1]))
        covariance = root @ root.T * scale / (shape - 1)
        return ConjugateFit(
            kernel=kernel,
            noise_ratio=ratio,
            coefficients=coefficients,
            coefficient_covariance=covariance,
            shape=shape,
            scale=scale,
            grid=(),
            _problem=self,
            _step=step,
            _information=gram[:-1, :-1],
            _conditioned=conditioned,
        )


@stored_jit
def _solve(plan: Plan, prior: Prior, columns: Array) -> tuple[Array, Conditioned]:
    return plan.gram(prior, columns), plan.condition(prior, columns)


def fit_conjugate(
    X: ArrayLike,
    y: ArrayLike,
    kernels: Kernel | Iterable[Kernel],
    noise_ratios: ArrayLike,
    *,
    covariates: ArrayLike | None = None,
    prior: tuple[float, float] | None = None,
    solver: Solver | None = None,
    folds: int = 5,
    score: str = "crps",
    seed: int = 0,
) -> ConjugateFit:
    """Fit y ~ N(β₀ + covariates · β, σ² (kernel + noise_ratio · I)), with a flat prior on β.

    Args:
        X: As in `fit`.
        y: As in `fit`.
        kernels: One kernel, normally of variance 1, or several to choose from.
        noise_ratios: One ratio of noise variance to σ², or several to choose from.
        covariates: As in `fit`. An intercept is always included.
        prior: (a, b) of σ² ~ InverseGamma(a, b). The default is a = 2, with the variance of
            the least-squares residuals as b, which is then the prior mean.
        solver: The default is `Vecchia()`.
        folds: Of the cross-validation that chooses among the kernels and ratios.
        score: `"crps"` or `"rmse"`.
        seed: For the folds.

    Example:
        >>> import numpy as np
        >>> import jaxgp as jg
        >>> X = np.linspace(0, 6, 50)
        >>> y = np.sin(X) + 0.1 * np.random.default_rng(0).standard_normal(50)
        >>> grid = [jg.kernels.Matern(lengthscale=length) for length in (0.02, 2.0)]
        >>> float(jg.fit_conjugate(X, y, grid, [0.01, 0.1]).kernel.lengthscale)
        2.0
    """
    kernels = [kernels] if isinstance(kernels, Kernel) else list(kernels)
    ratios = np.ravel(likelihoods.Gaussian(noise_ratios).variance).tolist()
    if not kernels or not ratios or score not in ("crps", "rmse"):
        raise ValueError(
            "Give at least one kernel and one noise ratio, and score='crps' or 'rmse'."
        )
    if prior is not None and not min(prior) > 0:
        raise ValueError(f"The prior's shape and scale must be positive, but are {prior}.")
    solver = solver or Vecchia()
    grid: tuple[Candidate, ...] = ()
    with host_float64():
        check_aligned({"X": X, "y": y, "covariates": covariates})
        data = Data.read(X, y, covariates)
        kernels = [for_table(GP(kernel), data).kernel for kernel in kernels]
        kernel, ratio = kernels[0], ratios[0]
        if (prior[0] if prior else _DEFAULT_SHAPE) + len(data.y) / 2 <= 1:
            raise ValueError("The posterior of σ² has no mean. Give more rows or a larger shape.")
        if len(kernels) * len(ratios) > 1:
            grid = _cross_validate(data, kernels, ratios, prior, solver, folds, seed)
            best = min(grid, key=lambda c: np.nan_to_num(getattr(c, score), nan=np.inf))
            kernel, ratio = best.kernel, best.noise_ratio
        fit = _Problem.of(data, kernel, prior).solve(solver.plan(data.X, kernel), kernel, ratio)
    return dataclasses.replace(fit, grid=grid)


def _cross_validate(
    data: Data,
    kernels: list[Kernel],
    ratios: list[float],
    prior: tuple[float, float] | None,
    solver: Solver,
    folds: int,
    seed: int,
) -> tuple[Candidate, ...]:
    if not 2 <= folds <= len(data.y):
        raise ValueError(f"folds must be from 2 to the {len(data.y)} rows, but is {folds}.")
    labels = np.random.default_rng(seed).permutation(len(data.y)) % folds
    totals = np.zeros((len(kernels), len(ratios), 2))
    for held in (labels == fold for fold in range(folds)):
        rest = data.subset(~held)
        problem, extra = _Problem.of(rest, kernels[0], prior), data.covariates[held]
        for kernel, sums in zip(kernels, totals, strict=True):
            plan = solver.plan(rest.X, kernel)
            for ratio, total in zip(ratios, sums, strict=True):
                fit = problem.solve(plan, kernel, ratio)
                new = fit.predict(
                    Coded(data.X[held]), covariates=Coded(extra) if extra.size else None
                ).observed
                total += new.crps(data.y[held]).sum(), np.sum((new.mean - data.y[held]) ** 2)
    scores = totals.reshape(-1, 2) / len(data.y)
    pairs = zip(itertools.product(kernels, ratios), scores.tolist(), strict=True)
    return tuple(Candidate(*choice, crps, math.sqrt(square)) for choice, (crps, square) in pairs)
