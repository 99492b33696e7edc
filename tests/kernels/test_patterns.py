"""Compact, spectral and change-point kernels: their formulas, and fits from default starts."""

import numpy as np
import pandas as pd
import pytest
from scipy import integrate

import jaxgp as jg
from jaxgp import kernels, means
from tests.support import assert_close, gp


@pytest.mark.parametrize("inputs", [1, 3, 4])
@pytest.mark.parametrize("smoothness", [1, 2])
def test_wendland_is_the_repeated_integral_of_a_truncated_power(inputs, smoothness):
    r = np.linspace(0, 1, 2001)
    expected = (1 - r) ** (inputs // 2 + smoothness + 1)
    for _ in range(smoothness):
        expected = integrate.cumulative_simpson((r * expected)[::-1], dx=1, initial=0)[::-1]
    kernel, line = kernels.Wendland(2.0, 3.0, smoothness), np.outer(3 * r, np.eye(inputs)[0])
    assert_close(kernel.matrix(line[:1], line)[0], 2 * expected / expected[0], 1e-9)
    slopes = kernels.WithDerivatives(kernel).diagonal(jg.with_output(line[:1], 1))
    assert_close(slopes, 2 * (2 - kernel(line[0], 0.01 * line[1])) / 1.5e-5**2, 1e-3)


def test_what_would_not_be_a_covariance_is_refused():
    with pytest.raises(ValueError, match="up to 3 inputs"):
        kernels.Spherical().matrix(np.eye(4))
    with pytest.raises(ValueError, match="whole number"):
        kernels.Matern() ** 0.5
    assert_close(
        (kernels.Matern(2.0) ** 3).matrix(np.eye(3)), kernels.Matern(2.0).matrix(np.eye(3)) ** 3
    )


@pytest.mark.slow
def test_a_spectral_mixture_finds_its_periods_and_carries_them_on():
    rng = np.random.default_rng(0)
    t = np.sort(rng.uniform(0, 300, 300))
    f = np.sin(2 * np.pi * t / 7.3) + 2 * np.cos(2 * np.pi * t / 31)
    y = f[:240] + rng.normal(0, 0.3, 240)
    fit = jg.fit(t[:240], y, model=gp(kernels.SpectralMixture.from_data(t[:240], y, 2)))
    assert_close(fit.model.kernel.period / [31, 7.3], [1, 1], 0.01)
    assert np.std(fit.predict(t[240:]).mean - f[240:]) < 0.15


@pytest.mark.slow
def test_a_change_point_is_found_among_dates():
    rng, days = np.random.default_rng(0), pd.date_range("2020-01-01", periods=250)
    t = np.arange(250)
    y = np.where(t < 160, np.sin(t / 25), 3 * np.sin(t / 2)) + rng.normal(0, 0.1, 250)
    kernel = kernels.ChangePoint(kernels.Matern(), kernels.Matern(), days[125])
    found = jg.fit(days, y, model=gp(kernel, mean=means.Constant())).model.kernel
    assert abs(found.location - days[160].timestamp()) < 8 * 86400
    assert found.before.lengthscale > 5 * found.after.lengthscale
