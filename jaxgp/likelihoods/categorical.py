"""Classes, whose probabilities are the softmax of one latent function each.

The softmax is the chance that a class has the largest *utility* fₖ + Gumbel noise. With
independent normal fₖ, whose utilities have densities dₖ and distribution functions Dₖ,

    P(y = c) = ∫ d_c(u) Π_{k ≠ c} Dₖ(u) du

which is one integral however many classes there are. The noise is a mixture of normals here, so
that dₖ and Dₖ have closed forms at any variance.
"""

import dataclasses
from collections.abc import Collection, Hashable, Iterable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import erfc
from numpy.typing import ArrayLike, NDArray

from jaxgp import means
from jaxgp.aliases import AnyArray, SameArray
from jaxgp.data.columns import is_missing
from jaxgp.kernels import Kernel
from jaxgp.likelihoods.base import Support
from jaxgp.likelihoods.proportions import Bernoulli
from jaxgp.likelihoods.several import Functions, SeveralLatents
from jaxgp.linalg.stored import stored_jit
from jaxgp.parameters import Parameter, is_traced, namespace, positive

# Weights, means and variances, by least squares on the Gumbel's log density from -3 to 18. The
# mixture's distribution function is within 0.001 of it, and softmax probabilities closer still.
_GUMBEL = np.array(
    [
        [0.1148846, 0.3561862, 0.3432573, 0.1518028, 0.031715, 0.0021541],
        [-0.8755624, -0.102843, 0.832112, 2.0158402, 3.5251598, 5.1299925],
        [0.1837129, 0.3113444, 0.5642933, 1.1018586, 2.3710203, 6.2577591],
    ]
)
_NODES = 32  # for the trapezoid rule in the largest utility
_BELOW, _ABOVE = 3.5, 5.0  # deviations of f, to which the noise adds its own reach:
_NOISE_BELOW, _NOISE_ABOVE = 2.5, 13.0
_MOST_CLASSES = 1000  # more are surely measurements or names


def _plain(labels: Iterable[Hashable] | None) -> tuple[Hashable, ...] | None:
    """As Python's own numbers and strings, which print and save plainly."""
    if labels is None:
        return None
    return tuple(label.item() if hasattr(label, "item") else label for label in labels)


class Categorical(SeveralLatents):
    """P(y = classes[k]) ∝ oddsₖ · exp(fₖ), with an independent GP fₖ for each class.

    The functions share the model's kernel. The `odds` of each later class against the first are
    learned, and take the place of its mean. A fit finds the `classes`, sorted, unless they are
    given; labels may be numbers or text.

    Example:
        >>> import numpy as np
        >>> from jaxgp import likelihoods
        >>> trees = likelihoods.Categorical(["ash", "elm", "oak"])
        >>> trees.read(["oak", "ash"])[1].tolist(), trees.inverse(np.log([1, 1, 2])).tolist()
        ([2.0, 0.0], [0.25, 0.25, 0.5])
    """

    scores_classes: ClassVar[bool] = True
    log_concave: ClassVar[bool] = True

    classes: tuple[Hashable, ...] | None = eqx.field(default=None, static=True, converter=_plain)
    odds: Parameter = positive(1.0)

    def __check_init__(self) -> None:
        if self.classes is None:
            return
        if not 2 <= len(set(self.classes)) == len(self.classes) <= _MOST_CLASSES:
            raise ValueError(
                f"Categorical needs 2 to {_MOST_CLASSES} distinct classes, "
                f"but has {len(self.classes)}: {str(self.classes)[:80]}."
            )
        if np.shape(self.odds) not in ((), (len(self.classes) - 1,)):
            raise ValueError(f"Give one odds, or {len(self.classes) - 1}: each against the first.")

    def methods(self) -> tuple[str, ...]:
        # EP's one integral is of the softmax itself, and not of a power of it.
        return ("ep", "variational") if self.row_weights is None else ("variational",)

    @property
    def codes(self) -> NDArray:
        """The number that stands for each class in y: itself, or for text its place."""
        if self.classes is None:
            raise ValueError("Outside jg.fit, name the classes, as in Categorical([0, 1, 2]).")
        numeric = all(isinstance(label, int | float) for label in self.classes)
        return np.array(self.classes if numeric else range(len(self.classes)), float)

    def read(self, y: Any) -> tuple[Self, ArrayLike]:
        if is_traced(y) or (self.classes and eqx.is_array(y) and y.dtype.kind in "fiub"):
            return self, y
        labels = _plain(np.ravel(np.ma.filled(np.ma.asarray(y, object), np.nan))) or ()
        if self.classes is None:
            found = {label for label in labels if not is_missing(label)}
            if len({isinstance(label, str) for label in found}) > 1:
                raise ValueError("y mixes text and numbers, so its classes are ambiguous.")
            return dataclasses.replace(self, classes=tuple(sorted(found))).read(y)  # type: ignore[type-var]
        codes = dict(zip(self.codes, self.codes, strict=True))
        codes |= dict(zip(self.classes, self.codes, strict=True))
        for row, label in enumerate(labels):
            if not is_missing(label) and label not in codes:
                raise ValueError(
                    f"y is {label!r} in row {row}, but the classes are {self.classes}."
                )
        numbers = [np.nan if is_missing(label) else codes[label] for label in labels]
        return self, np.reshape(numbers, np.shape(y))

    def check_response(self, y: AnyArray) -> None:
        self.require(f"one of {self.classes}", y, lambda y: ~np.isin(y, self.codes))

    def support(self) -> Support:
        return Support(self.codes.min(), self.codes.max(), not np.any(self.codes % 1), True)

    def is_class(self, y: SameArray) -> SameArray:
        """A mask with one more axis, of the class of each y."""
        xp = namespace(y)
        return xp.equal(*xp.broadcast_arrays(xp.asarray(y)[..., None], self.codes))

    def functions(self, kernel: Kernel) -> list[Functions]:
        xp = namespace(self)
        logs = xp.broadcast_to(xp.log(self.odds), (len(self.codes) - 1,))
        return [Functions(kernel, xp.pad(logs, (1, 0)))]

    def log_density(self, y: Array, f: Array) -> Array:
        return jnp.sum(self.is_class(y) * jax.nn.log_softmax(f))

    def log_average(self, y: Array, mean: Array, variance: Array) -> Array:
        chances = _largest_utility(mean, variance)[1].sum(axis=1)
        own = jnp.sum(self.is_class(y) * chances)
        return jnp.log(own / chances.sum() + jnp.finfo(own.dtype).tiny ** 0.5)

    def average_log(self, y: Array, mean: Array, variance: Array) -> Array:
        # The mean of the largest utility is that of log Σ exp(f), plus the noise's.
        utilities, chances = _largest_utility(mean, variance)
        largest = jnp.sum(utilities * chances.sum(axis=0)) / chances.sum()
        return jnp.sum(self.is_class(y) * mean) - largest + float(_GUMBEL[0] @ _GUMBEL[1])

    def first_precisions(self, y: Array, levels: Array) -> tuple[Array, Array]:
        # Not from the odds: beside a large variance, those may be too extreme to start from.
        own, even = self.is_class(y), jnp.full_like(levels, 1 / len(levels))
        return levels.mean() + own - even, jnp.where(own, 0.25, even * (1 - even))

    def inverse(self, f: SameArray) -> SameArray:
        xp = namespace(f)
        powers = xp.exp(f - f.max(axis=-1, keepdims=True))
        return powers / powers.sum(axis=-1, keepdims=True)

    def probabilities(self, mean: AnyArray, variance: AnyArray) -> Array:
        """The (k, L) means of the softmax, under independent normals with (k, L) moments."""
        return _probabilities(self, mean, variance)

    def for_response(self, y: NDArray, learned: Collection[str]) -> Self:
        if "odds" not in learned or np.ndim(self.odds):
            return self
        counts = self.is_class(y).sum(axis=0) + 0.5
        return self.replace(odds=counts[1:] / counts[0])

    def at_edge(self, y: NDArray) -> bool:
        return not np.ptp(y)

    def largest_variance(self) -> float:
        return Bernoulli().largest_variance() / 2  # that of a difference is twice a function's

    def checked_mean(self, mean: means.Mean, shifted: bool) -> means.Mean:
        if shifted or not isinstance(mean, means.Zero | means.Constant):
            raise ValueError(
                "A trend or an offset that all classes share would cancel. To give each class its "
                "own, put the covariates in X and add kernels.Linear() on those columns."
            )
        return means.Zero()

    def __str__(self) -> str:
        return f"Categorical ({', '.join(map(str, self.classes or ()))})"


@stored_jit
def _probabilities(likelihood: Categorical, mean: AnyArray, variance: AnyArray) -> Array:
    def one(_: Categorical, mean: Array, variance: Array) -> Array:
        chances = _largest_utility(mean, variance)[1].sum(axis=1)
        return chances / chances.sum()

    return likelihood.over_rows(one, mean, variance)


def _largest_utility(mean: Array, variance: Array) -> tuple[Array, Array]:
    """(u,) even nodes, and in proportion the (L, u) chances that each class is largest there."""
    weights, centres, spreads = _GUMBEL.astype(mean.dtype)[:, :, None, None]
    low = jnp.max(mean - jnp.sqrt(_BELOW**2 * variance + _NOISE_BELOW**2))
    high = jnp.max(mean + jnp.sqrt(_ABOVE**2 * variance + _NOISE_ABOVE**2))
    nodes = low + (high - low) * np.linspace(0, 1, _NODES, dtype=mean.dtype)
    scales = jax.lax.rsqrt(2 * (spreads + variance[None, :, None]))
    z = (nodes[None, None] - mean[None, :, None] - centres) * scales
    densities = jnp.sum(weights * scales * jnp.exp(-(z**2)), axis=0)
    below = jnp.sum(weights * erfc(-z), axis=0) / 2
    return nodes, densities / below * jnp.exp(jnp.log(below).sum(axis=0))[None]
