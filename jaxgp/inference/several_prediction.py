"""Predictions from several latent functions: of classes, and with noise that varies."""

from collections.abc import Hashable, Sequence
from typing import Any, cast

import equinox as eqx
import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxgp.aliases import AnyArray
from jaxgp.inference.prediction import Prediction
from jaxgp.likelihoods import Categorical, Likelihood
from jaxgp.parameters import is_traced, namespace
from jaxgp.runtime.host import host_float64

_DRAWS = 500  # for the spread of a probability, which is then within about 3%
_ROWS_AT_ONCE = 1024


def prediction_from(likelihood: Likelihood, functions: Sequence[Prediction]) -> Prediction:
    """The record for a likelihood of several functions, from a prediction of each."""
    several: Any = likelihood.as_several()
    latents = tuple(Prediction(own.mean, own.variance) for own in functions)
    if several.scores_classes:
        xp = namespace(latents)
        mean, variance = (xp.stack(a, -1) for a in zip(*map(_moments, latents), strict=True))
        plain = likelihood.replace(row_weights=None)
        return ClassScores(mean, variance, 0.0, plain, latents=latents)
    first, second = latents
    of_second = several.weighted().given_first(first.mean, first.variance)
    noise = of_second.moments(second.mean, second.variance)[0]
    return WithVaryingNoise(first.mean, first.variance, noise, of_second, latents=latents)


def _moments(prediction: Prediction) -> tuple[AnyArray, AnyArray]:
    return prediction.mean, prediction.variance


class WithVaryingNoise(Prediction):
    """A prediction of f, whose `noise` is the expected variance at each point.

    Attributes:
        latents: The predictions of f and of g.
    """

    latents: tuple[Prediction, ...] = eqx.field(kw_only=True)

    @property
    def response(self) -> Prediction:
        return Prediction(self.mean, self.variance, noise=0.0)

    @property
    def observed(self) -> Prediction:
        return Prediction(*_moments(self.latents[1]), 0.0, self.likelihood).observed

    def given(self, f: NDArray, rng: np.random.Generator | None = None) -> NDArray:
        return Prediction(self.mean, self.variance, self.noise).given(f, rng)

    def expected(self) -> AnyArray:
        return self.mean


class ClassScores(Prediction):
    """The latent functions of L classes, with `mean` and `variance` of shape (k, L).

    Attributes:
        latents: The same, as a prediction for each class.
    """

    latents: tuple[Prediction, ...] = eqx.field(kw_only=True)

    @property
    def response(self) -> "ClassProbabilities":
        """The probabilities, whose `mean` is that of each class for a new row."""
        categorical, (mean, variance) = cast(Categorical, self.likelihood), _moments(self)
        if is_traced(self):
            chances: AnyArray = categorical.probabilities(mean, variance)
        else:
            with host_float64():
                chances = np.asarray(categorical.probabilities(mean, variance))
        spread = self.over_draws(lambda draws: draws.var(axis=0))
        return ClassProbabilities(chances, spread, 0.0, categorical, scores=self)

    @property
    def observed(self) -> "ClassProbabilities":
        """The same record, which also scores labels."""
        return self.response

    def given(self, f: NDArray, rng: np.random.Generator | None = None) -> NDArray:
        chances = cast(Categorical, self.likelihood).inverse(f)
        return chances if rng is None else rng.multinomial(1, chances)

    def expected(self) -> AnyArray:
        return self.response.mean

    def outcomes(self, y: ArrayLike) -> Any:
        raise ValueError("Labels are scored against `.observed`, not the latent functions.")

    def over_draws(self, summary: Any) -> Any:
        """A summary along the first axis of fixed draws of the (k, L) probabilities."""
        assert self.likelihood is not None
        white = np.random.default_rng(0).standard_normal((_DRAWS // 2, 1, self.mean.shape[1]))
        white = np.concatenate([white, -white]) / np.sqrt(np.mean(white**2, axis=0))
        starts = range(0, max(len(self.mean), 1), _ROWS_AT_ONCE)
        batches = (slice(start, start + _ROWS_AT_ONCE) for start in starts)
        draws = (self.mean[None, rows] + self.std[None, rows] * white for rows in batches)
        return namespace(self).concatenate([summary(self.likelihood.inverse(f)) for f in draws])


class ClassProbabilities(Prediction):
    """Each class's probability, of shape (k, L), with its uncertainty. It scores (k,) labels."""

    scores: ClassScores = eqx.field(kw_only=True)

    @property
    def classes(self) -> tuple[Hashable, ...]:
        """The labels, in the order of the last axis."""
        return self._categorical.classes or ()

    @property
    def mode(self) -> NDArray:
        """The (k,) most probable labels."""
        return np.array(self.classes)[np.argmax(self.mean, axis=1)]

    @property
    def response(self) -> Prediction:
        return self

    @property
    def observed(self) -> Prediction:
        return self

    def cdf(self, y: ArrayLike) -> AnyArray:
        """The (k, classes) chances that each probability is at most this number."""
        return self.scores.over_draws(lambda draws: (draws <= y).mean(axis=0))

    def quantile(self, probability: float) -> AnyArray:
        return self.scores.over_draws(
            lambda draws: namespace(draws).quantile(draws, probability, 0)
        )

    def outcomes(self, y: ArrayLike) -> Any:
        numbers = namespace(y).asarray(self._categorical.read(y)[1])
        self._categorical.check_response(numbers)
        return numbers

    def log_density(self, y: ArrayLike) -> AnyArray:
        return namespace((self, y)).log(self._chance_of(y))

    def errors(self, y: ArrayLike) -> AnyArray:
        """The probability that was given to other classes."""
        return 1 - self._chance_of(y)

    def crps(self, y: ArrayLike) -> AnyArray:
        """Half the Brier score, which for two classes is `Bernoulli`'s."""
        return ((self.mean - self._is_class(y)) ** 2).sum(axis=1) / 2

    def widths_and_misses(self, y: ArrayLike, level: float) -> tuple[AnyArray, AnyArray]:
        """For the fewest classes that reach the level: their number less one, and 1 if y is not."""
        xp = namespace((self, y))
        ranked = -xp.sort(-self.mean, axis=1)
        needed = xp.cumsum(ranked, axis=1) - ranked < level
        least = xp.where(needed, ranked, 1).min(axis=1)
        return needed.sum(axis=1) - 1.0, 1.0 * (self._chance_of(y) < least)

    def levels(self, y: ArrayLike) -> NDArray:
        """As for a count, with the classes in their order."""
        high = (np.cumsum(self.mean, axis=1) * self._is_class(y)).sum(axis=1)
        return np.stack([high - self._chance_of(y), high])

    @property
    def _categorical(self) -> Categorical:
        return cast(Categorical, self.likelihood)

    def _is_class(self, y: ArrayLike) -> AnyArray:
        return self._categorical.is_class(self.outcomes(y))

    def _chance_of(self, y: ArrayLike) -> AnyArray:
        return (self.mean * self._is_class(y)).sum(axis=1)
