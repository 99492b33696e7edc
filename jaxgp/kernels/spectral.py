"""A kernel whose spectrum is a mixture of Gaussians (Wilson and Adams 2013)."""

import math
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike, NDArray

from jaxgp.data.arrays import as_points, as_response, check_count
from jaxgp.kernels.base import Kernel, as_point
from jaxgp.parameters import Parameter, positive

_OVERSAMPLING, _MOST_FREQUENCIES = 4, 2**13  # of a periodogram, whose peaks are 1 / span wide
_MOST_ROWS = 2000  # the earliest, which show the peaks well enough for a start


class SpectralMixture(Kernel):
    """k = Σ_q variance_q Π_d exp(-Δ_d² / 2ℓ_qd²) cos(2π Δ_d / period_qd): waves that drift.

    `period` has shape (q,), or (q, d) with several inputs. `variance` has shape (q,), and
    `lengthscale` that of `period`; one number stands for all. The likelihood has a peak at each
    plausible period, so give those closely, or use `from_data`.

    Example:
        >>> from jaxgp.kernels import SpectralMixture
        >>> round(float(SpectralMixture([2.0, 1.0], lengthscale=1e9)(0.0, 0.5)), 6)
        -1.0
    """

    period: Parameter = positive()
    variance: Parameter = positive(1.0)
    lengthscale: Parameter = positive(1.0)

    def __init__(self, period: Any, variance: Any = 1.0, lengthscale: Any = 1.0) -> None:
        def each(value: Any, shape: tuple[int, ...]) -> Any:
            return value if np.ndim(value) else np.full(shape, value).tolist()

        self.period, shape = period, np.shape(period)
        self.variance, self.lengthscale = each(variance, shape[:1]), each(lengthscale, shape)

    def __check_init__(self) -> None:
        shapes = tuple(map(np.shape, (self.period, self.variance, self.lengthscale)))
        if len(shapes[0]) not in (1, 2) or shapes[1:] != (shapes[0][:1], shapes[0]):
            raise ValueError(
                "SpectralMixture needs periods of shape (q,) or (q, d), a variance for each of the "
                f"q waves and a lengthscale for each period, but got shapes {shapes}."
            )

    @classmethod
    def from_data(cls, X: ArrayLike, y: ArrayLike, count: int = 3) -> "SpectralMixture":
        """For one input: the strongest waves, each found in what the others leave."""
        check_count("count", count, 1)
        t = np.asarray(as_points(X, width=1), float)[:, 0]
        left = np.asarray(as_response(y, len(t), allow_missing=True), float)
        rows = np.flatnonzero(~np.isnan(left))
        rows = rows[np.argsort(t[rows])][:_MOST_ROWS]
        t, left = t[rows] - t[rows].min(), left[rows] - left[rows].mean()
        cycles = np.arange(1, min(_OVERSAMPLING * len(np.unique(t)) // 2, _MOST_FREQUENCIES))
        waves = np.exp(2j * np.pi * np.outer(cycles / _OVERSAMPLING, t / t.max()))
        periods, variances = [], []
        for _ in range(count):
            best = np.argmax(np.abs(waves @ left))
            design = np.column_stack([waves[best].real, waves[best].imag])
            left = left - (wave := design @ np.linalg.lstsq(design, left)[0])
            periods.append(_OVERSAMPLING * t.max() / cycles[best])
            variances.append(wave.var())
        return cls(periods, variances, t.max() / 2)

    def __call__(self, x1: Array, x2: Array) -> Array:
        gap = (as_point(x1) - as_point(x2))[None]
        period, length = (own.reshape(len(own), -1) for own in (self.period, self.lengthscale))
        if period.shape[1] != gap.shape[1]:
            raise ValueError(
                f"The kernel has periods for {period.shape[1]} inputs, "
                f"but the points have {gap.shape[1]}."
            )
        waves = jnp.exp(-0.5 * (gap / length) ** 2) * jnp.cos(2 * math.pi * gap / period)
        return jnp.sum(self.variance * waves.prod(axis=1))

    def at_scale(self, X: NDArray, variance: Any, reach: float) -> Self:
        spread = np.where(np.ptp(X, axis=0) > 0, X.std(axis=0), 1.0)
        lengths = np.tile(reach * spread, len(self.period))
        return self.replace(
            variance=np.mean(variance) * np.asarray(self.variance) / np.sum(self.variance),
            lengthscale=np.resize(lengths, np.shape(self.period)),
        )
