"""The records that predictions return."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike, NDArray

from jaxgp.aliases import AnyArray, Numeric
from jaxgp.data.arrays import as_per_row
from jaxgp.likelihoods import Gaussian, Likelihood
from jaxgp.likelihoods.distributions import QUANTILE_TOLERANCE, Distribution, least_reaching
from jaxgp.parameters import is_traced, namespace

FIELD_NAMES = {"noise": "variance", "weights": "row_weights"}  # by the keyword that gives each

_LEVELS = 40  # quantiles averaged for a CRPS that has no closed form
_ROUGH_TOLERANCE = 1e-3  # of those quantiles, whose errors largely cancel
# A mixture's latent values, in standard deviations. The tails beyond hold 2e-9 of the mass.
_FURTHEST_NODE = 6
_FINEST_STEP = 0.06  # 201 nodes, which bounds the cost
_COARSEST_STEP = 0.6  # any wider, and the normal density itself is summed badly
_LEAST_WIDTH = 1e-300  # a certain outcome has none, and would be divided by
_BISECTIONS = 48  # they place a threshold within 1e-13 standard deviations
_SATURATED = 9.0  # from here on, erf(z) is 1 and exp(-z²) is 0 to rounding


class Prediction(eqx.Module):
    """The distribution N(mean, variance) of the latent function at each of k new points.

    Attributes:
        mean: Shape (k,).
        variance: Shape (k,), never negative.
        noise: The variance that Gaussian noise adds, or None if new observations are not defined.
        likelihood: What turns latent values into observations.

    Example:
        >>> import numpy as np
        >>> import jaxgp as jg
        >>> latent = jg.Prediction(np.array([1.0]), np.array([9.0]), noise=16.0)
        >>> latent.observed.std, latent.interval(0.95)[1].round(2)
        (array([5.]), array([6.88]))
    """

    mean: Any
    variance: Any
    noise: Numeric | None = None
    likelihood: Likelihood | None = None

    @staticmethod
    def of(
        mean: AnyArray,
        variance: AnyArray,
        likelihood: Likelihood | None,
        X: AnyArray,
        known: Mapping[str, ArrayLike | None],
    ) -> "Prediction":
        """The record for points X, given what is known there of the likelihood's fields by row."""
        known = known_by_row(known, len(X))
        weights = known.pop("row_weights", None)
        if likelihood is not None:
            likelihood = likelihood.replace(row_weights=None).for_new_rows(len(X), known)
        gaussian = None if likelihood is None else likelihood.as_gaussian()
        if likelihood is None or gaussian:
            noise = Gaussian(known.pop("variance")).noise(X) if "variance" in known else None
            if noise is None and gaussian and not gaussian.by_row():
                noise = gaussian.noise(X) if np.ndim(gaussian.variance) else gaussian.variance
            refuse_fields(known, "noise")
            transformed = (
                likelihood is not None and type(likelihood).inverse is not Gaussian.inverse
            )
            if noise is not None:
                noise = (noise if weights is None else noise / weights).astype(mean.dtype)
            return Prediction(mean, variance, noise, likelihood if transformed else None)
        refuse_fields(
            known.keys() - set(likelihood.row_fields()), ", ".join(likelihood.row_fields())
        )
        by_row = likelihood.by_row()
        undefined = {name: by_row[name].mean() for name in by_row.keys() - known.keys()}
        likelihood = likelihood.checked_copy(**known).replace(**undefined).at_sites(X)
        if not likelihood.support().whole:  # a count's weight is a number of rows, each like any
            likelihood = likelihood.replace(row_weights=weights)
        return Prediction(mean, variance, None if undefined else 0.0, likelihood)

    @property
    def std(self) -> Any:
        """The standard deviation, of shape (k,)."""
        return self.variance**0.5

    @property
    def median(self) -> AnyArray:
        """The median, of shape (k,)."""
        return self.quantile(0.5)

    def quantile(self, probability: float) -> AnyArray:
        """The (k,) values that are not exceeded with this probability."""
        return self.mean + statistics.NormalDist().inv_cdf(probability) * self.std

    def cdf(self, y: ArrayLike) -> AnyArray:
        """The (k,) probabilities of at most these values, or of at most one value for all."""
        from scipy import special

        gap = self.outcomes(y) - self.mean
        xp = namespace((gap, self.variance))
        ndtr = special.ndtr if xp is np else jax.scipy.special.ndtr
        certain = self.variance <= 0
        return xp.where(certain, gap >= 0, ndtr(gap / xp.where(certain, 1.0, self.variance) ** 0.5))

    def outcomes(self, y: ArrayLike) -> Any:
        """Observations as an array on this prediction's scale, where the label -1 is 0."""
        return namespace(y).asarray(y)

    def log_density(self, y: ArrayLike) -> AnyArray:
        """The (k,) log densities of these values. It works under `jit` and `grad`."""
        error, log = self.outcomes(y) - self.mean, namespace(self.variance).log
        return -0.5 * (error**2 / self.variance + log(2 * math.pi * self.variance))

    def crps(self, y: ArrayLike) -> AnyArray:
        """The (k,) continuous ranked probability scores ∫ (F(t) - [y ≤ t])² dt; lower is better.

        It works under `jit` and `grad`.
        """
        from scipy import special

        error = self.outcomes(y) - self.mean
        xp = namespace((error, self.variance))
        erf = special.erf if xp is np else jax.scipy.special.erf
        # With no variance the score is |error|, which these limits reach with finite slopes.
        std = xp.sqrt(xp.maximum(self.variance, xp.finfo(xp.result_type(error, 1.0)).tiny ** 0.5))
        z = xp.clip(error / std / math.sqrt(2), -_SATURATED, _SATURATED)
        return error * erf(z) + std * (math.sqrt(2) * xp.exp(-(z**2)) - 1) / math.sqrt(math.pi)

    def interval(self, level: float = 0.95) -> tuple[AnyArray, AnyArray]:
        """The (low, high) ends of the central interval with this probability."""
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, such as 0.95, but is {level}.")
        return self.quantile(0.5 - level / 2), self.quantile(0.5 + level / 2)

    def errors(self, y: ArrayLike) -> AnyArray:
        """The (k,) differences of these values from the mean."""
        return self.outcomes(y) - self.mean

    def widths_and_misses(self, y: ArrayLike, level: float) -> tuple[AnyArray, AnyArray]:
        """The (k,) widths of the central intervals, and how far outside them these values lie."""
        y, (low, high) = self.outcomes(y), self.interval(level)
        xp = namespace((y, low))
        return high - low, xp.maximum(low - y, 0) + xp.maximum(y - high, 0)

    @property
    def response(self) -> "Prediction":
        """The same record in the units of y, without noise: a rate, a probability or a mean."""
        return self._in_units_of_y(self.variance)

    @property
    def observed(self) -> "Prediction":
        """The same record for a new noisy observation, in the units of y."""
        if self.noise is None:
            raise ValueError(
                "The model does not describe such an observation: its noise, exposure or trials "
                "are given by row, or this is a component or a derivative. Give them as "
                "predict(X_new, noise=...), exposure=... or trials=...."
            )
        if self.likelihood and not self.likelihood.as_gaussian():
            return (
                cast(Prediction, TracedMixture(self)) if is_traced(self) else Mixture.around(self)
            )
        return self._in_units_of_y(self.variance + self.noise)

    def given(self, f: NDArray, rng: np.random.Generator | None = None) -> NDArray:
        """At (k,) values of the latent function, the means of y; or with a generator, a draw."""
        likelihood, noise = self.likelihood, cast(Any, self.noise)
        if noise is None and (rng or likelihood):
            return self.observed.mean  # which says what is lacking
        if likelihood is None or likelihood.as_gaussian():
            if rng is None:
                return (
                    f if likelihood is None else np.asarray(likelihood.moments(f, noise + 0 * f)[0])
                )
            z = f + np.sqrt(noise) * rng.standard_normal(len(f))
            return z if likelihood is None else likelihood.inverse(z)
        if rng is None and type(likelihood).distribution is Likelihood.distribution:
            return np.asarray(likelihood.inverse(f))
        distribution = Distribution.of(likelihood.weighted().distribution(f))
        return distribution.rvs(rng) if rng else distribution.stats()[0]

    def expected(self) -> AnyArray:
        """The (k,) means of y."""
        if self.likelihood is None:
            return self.mean
        described = type(self.likelihood).distribution is not Likelihood.distribution
        return (self.observed if described or self.likelihood.as_gaussian() else self.response).mean

    def _in_units_of_y(self, variance: AnyArray) -> "Prediction":
        latent = Prediction(self.mean, variance, noise=0.0)
        if self.likelihood is None:
            return latent
        moments = self.likelihood.moments(self.mean, variance)
        return BackTransformed(*moments, likelihood=self.likelihood, latent=latent)


class BackTransformed(Prediction):
    """A prediction in the units of a transformed response. Its intervals are asymmetric."""

    latent: Prediction = eqx.field(kw_only=True)

    def quantile(self, probability: float) -> AnyArray:
        assert self.likelihood is not None
        return self.likelihood.inverse(self.latent.quantile(probability))

    def cdf(self, y: ArrayLike) -> AnyArray:
        # The link is known only by its inverse, so the latent threshold is found by bisection.
        assert self.likelihood is not None
        xp, y = namespace((self, y)), self.outcomes(y)
        z, step = 0 * self.latent.mean, 2 * _SATURATED
        for _ in range(_BISECTIONS):
            below = self.likelihood.inverse(self.latent.mean + z * self.latent.std) <= y
            z = z + xp.where(below, step := step / 2, -step)
        return Prediction(0 * z, 1 + 0 * z).cdf(z)

    def outcomes(self, y: ArrayLike) -> Any:
        y = super().outcomes(y)
        return self.likelihood.outcomes(y) if self.likelihood else y

    def log_density(self, y: ArrayLike) -> AnyArray:
        if self.likelihood is None or not (gaussian := self.likelihood.as_gaussian()):
            raise ValueError("Observations are scored against `.observed`, not `.response`.")
        z, log_jacobians = gaussian.transform(self.outcomes(y))
        return self.latent.log_density(z) + log_jacobians

    def crps(self, y: ArrayLike) -> Any:
        # It is twice the pinball loss of the quantiles, averaged over their levels.
        y, levels = self.outcomes(y), [(k + 0.5) / _LEVELS for k in range(_LEVELS)]
        errors = ((level, y - self._rough_quantile(level)) for level in levels)
        return 2 * sum((level - (error < 0)) * error for level, error in errors) / _LEVELS

    @property
    def observed(self) -> Prediction:
        return self

    def _rough_quantile(self, probability: float) -> AnyArray:
        return self.quantile(probability)

    def _in_units_of_y(self, variance: AnyArray) -> Prediction:
        return self


class _Part(NamedTuple):
    """One latent value's share of a mixture."""

    weight: float
    given: Distribution  # that of y there

    def log_term(self, y: NDArray) -> NDArray:
        """The log of the weight times the density, or probability, of y."""
        return math.log(self.weight) + self.given.log_density(y)


class Mixture(BackTransformed):
    """A new observation: the likelihood's distribution, averaged over the latent value.

    p(y) = ∫ p(y | f) N(f; mean, variance) df, by the trapezoid rule. It is computed on the host
    with the likelihood's `distribution`, except for the log density of traced values.
    """

    @classmethod
    def around(cls, latent: Prediction) -> "Mixture":
        """From a prediction of the latent function."""
        if is_traced(latent):
            raise TypeError(
                "Under jit or grad, `.observed` has only `log_density` with this likelihood. "
                "For means and intervals, use `.response`."
            )
        latent = jax.tree.map(lambda leaf: np.asarray(leaf, float), latent)
        draft = cls(latent.mean, latent.variance, likelihood=latent.likelihood, latent=latent)
        parts = [(part.weight, *part.given.stats()) for part in draft._parts()]
        mean = sum(weight * own for weight, own, _ in parts)
        variance = sum(weight * (spread + (own - mean) ** 2) for weight, own, spread in parts)
        return dataclasses.replace(draft, mean=mean, variance=variance)

    def cdf(self, y: ArrayLike) -> NDArray:
        """The (k,) probabilities of at most these values."""
        y = self.outcomes(y)
        return cast(NDArray, sum(part.weight * part.given.cdf(y) for part in self._parts()))

    def levels(self, y: ArrayLike) -> NDArray:
        """The (2, k) ends of the cdf's levels that these values stand for. Atoms have a range."""
        y = self.outcomes(y)
        return cast(NDArray, sum(part.weight * part.given.levels(y) for part in self._parts()))

    def quantile(self, probability: float, tolerance: float = QUANTILE_TOLERANCE) -> AnyArray:
        parts = self._parts()
        # One part or another holds the quantile's share of the tail on each side.
        reach = abs(statistics.NormalDist().inv_cdf(min(probability, 1 - probability) / 2))
        ends = self._given(-reach), self._given(reach)
        low = np.minimum(*(end.ppf(probability / 2) for end in ends))
        high = np.maximum(*(end.ppf((1 + probability) / 2) for end in ends))

        def cdf(y: NDArray) -> NDArray:
            return cast(NDArray, sum(part.weight * part.given.cdf(y) for part in parts))

        return least_reaching(cdf, probability, (low, high), ends[0].whole, tolerance)

    def log_density(self, y: ArrayLike) -> AnyArray:
        if is_traced((self, y)):
            return TracedMixture(self.latent).log_density(y)
        outcomes = self.outcomes(y)
        parts = self._parts(overlap=2)  # a density shows ripples sooner
        return functools.reduce(np.logaddexp, (part.log_term(outcomes) for part in parts))

    def crps(self, y: ArrayLike) -> AnyArray:
        if self._is_binary():
            return (self.outcomes(y) - self.mean) ** 2
        return super().crps(y)

    def _is_binary(self) -> bool:
        given = self._given(0.0)
        return bool(np.all(given.whole) and np.all(given.ppf(1.0) == 1))

    def _rough_quantile(self, probability: float) -> AnyArray:
        return self.quantile(probability, _ROUGH_TOLERANCE)

    def _given(self, z: float) -> Distribution:
        assert self.likelihood is not None
        f = self.latent.mean + z * self.latent.std
        return Distribution.of(self.likelihood.weighted().distribution(f))

    def _parts(self, overlap: int = 1) -> list[_Part]:
        """Weights and distributions, on a grid of latent values fine enough for them to overlap."""
        assert self.likelihood is not None
        given = self._given(0.0)
        deviations = np.nan_to_num(given.stats()[1], posinf=0) ** 0.5
        widths = np.fmax(deviations, given.ppf(0.75) - given.ppf(0.25))
        if type(self.likelihood).inverse is Likelihood.inverse:
            ratios = self.latent.std / widths
        else:  # a link also bends on a latent scale of about 1
            moves = abs(self._given(0.5).stats()[0] - self._given(-0.5).stats()[0])
            ratios = np.fmax(moves / np.maximum(widths, _LEAST_WIDTH), self.latent.std)
        step = max(min(1 / np.max(ratios, initial=1), _COARSEST_STEP) / overlap, _FINEST_STEP)
        return [_Part(w, self._given(z)) for z, w in zip(*_normal_grid(step), strict=True)]


class TracedMixture(eqx.Module):
    """A `Mixture` under `jit` or `grad`, where only the likelihood's own log density is at hand.

    Its other members raise there, and work once it has been returned to the host.
    """

    latent: Prediction

    def log_density(self, y: ArrayLike) -> Array:
        """The (k,) log densities of these values."""
        likelihood, mean, variance = self.latent.likelihood, self.latent.mean, self.latent.variance
        assert likelihood is not None
        mean = jnp.asarray(mean) * 1.0
        std = jnp.sqrt(jnp.maximum(variance, jnp.finfo(mean.dtype).tiny))  # for a finite slope
        y = jnp.broadcast_to(jnp.asarray(y, mean.dtype), mean.shape)
        nodes, weights = (jnp.asarray(part, mean.dtype) for part in _normal_grid(_FINEST_STEP))
        given = jax.vmap(lambda z: likelihood.each_row("log_density", y, mean + z * std))(nodes)
        return jax.nn.logsumexp(given + jnp.log(weights)[:, None], axis=0)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "latent":
            raise AttributeError(name)
        return getattr(Mixture.around(self.latent), name)


def _normal_grid(step: float) -> tuple[NDArray, NDArray]:
    """Evenly spaced nodes, and weights that average over a standard normal."""
    each_side = _FURTHEST_NODE // step
    nodes = step * np.arange(-each_side, each_side + 1)
    weights = np.exp(-(nodes**2) / 2)
    return nodes, weights / weights.sum()


def known_by_row(known: Mapping[str, ArrayLike | None], rows: int) -> dict[str, Any]:
    """What a caller knows of so many new rows, checked, under the likelihood's own names."""
    given = {name: as_per_row(v, rows, name) for name, v in known.items() if v is not None}
    weights = given.get("weights", 1.0)
    if not is_traced(weights) and np.min(weights, initial=1) <= 0:
        raise ValueError(f"A new row's weight must be positive, but one is {np.min(weights)}.")
    return {FIELD_NAMES.get(name, name): values for name, values in given.items()}


def refuse_fields(names: Collection[str], accepted: str) -> None:
    """Raise if `predict` was given any of these, which the likelihood does not have."""
    if names:
        raise TypeError(
            f"predict got {', '.join(names)}, but this likelihood takes {accepted or 'nothing'}."
        )
