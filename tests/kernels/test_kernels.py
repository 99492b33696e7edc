import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.interpolate import CubicSpline
from scipy.special import gammaln, kve
from sklearn.gaussian_process import kernels as sk

import jaxgp as jg
from jaxgp import kernels as k
from jaxgp import means
from tests.support import (
    assert_close,
    central_difference,
    dense_log_density,
    dense_posterior,
    flat,
    gp,
    random_direction,
)

GRID = np.linspace(0, 1, 21) ** 1.5
CURVES = np.cumsum(np.random.default_rng(0).normal(size=(8, 21)), axis=1) / 3
# Each kernel with its number of inputs. All are defined on the unit cube.
KERNELS = {
    "constant and white": (k.Constant(0.5) + k.White(0.3), 2),
    "grouped": (k.Grouped(1, 0.5) + k.Constant(0.3), 2),
    "rational quadratic": (k.RationalQuadratic(1.2, [0.3, 0.5], 0.7), 2),
    "gamma-exponential": (k.GammaExponential(1.2, 0.3, 1.4), 2),
    "ornstein-uhlenbeck": (2.0 * k.OrnsteinUhlenbeck(0.6, 0.3), 3),
    "matern": (k.Matern(1.2, 0.3, 3.5) + k.Matern(0.5, 0.2, 1.2), 2),
    "general matern": (k.GeneralMatern(1.2, [0.3, 0.4], 2.3), 2),
    "periodic": (k.Periodic(1.2, [0.8, 1.1], [0.3, 0.7]), 2),
    "rough periodic": (k.RoughPeriodic(1.2, 0.8, 0.37), 2),
    "cosine": (k.Cosine(1.2, [0.3, 0.7]) * k.SquaredExponential(1.0, 0.5), 2),
    "dot products": (k.Linear(0.5) + k.Polynomial(0.3, 0.5, 3), 2),
    "brownian": (k.Wiener(1.2, start=-0.1) + k.BrownianBridge(2.0), 1),
    "ito": (k.Ito(jnp.cos), 1),
    "select": (
        k.Select(k.Matern(1.0, [0.3, 0.2]), [2, 0]) * k.Select(k.Periodic(period=0.4), 1),
        3,
    ),
    "anisotropic": (k.Anisotropic(k.Matern(1.0, [0.2, 0.9, 0.5]), [0.3, -0.5, 1.0]), 3),
    "warped": (
        k.Warped(k.Matern(), jax.tree_util.Partial(lambda a, x: jnp.tanh(a @ x), np.eye(3, 2) + 1)),
        2,
    ),
    "varying variance": (k.VaryingVariance(k.Matern(1.0, 0.3), lambda x: 1 + x[0]), 2),
    "varying coefficient": (k.VaryingCoefficient(k.Matern(1.0, [0.3, 0.5]), 1), 3),
    "varying lengthscale": (k.VaryingLengthscale(k.Matern(1.0, 0.3), lambda x: 0.2 + 3 * x**2), 2),
    "blend": (k.Blend([k.Matern(1.0, 0.1), k.SquaredExponential(2.0, 0.5)], [[0, 0], [0.5, 1]]), 2),
    "wendland": (
        k.Wendland(1.2, [0.6, 0.9, 0.7], 2) + k.Wendland(0.5, 0.8) + k.Wendland(0.2, 0.7, 0),
        3,
    ),
    "spherical": (k.Spherical(1.2, 0.7), 3),
    "spectral mixture": (k.SpectralMixture([[0.3, 0.7], [1.1, 0.4]], [1.0, 0.5], 0.6), 2),
    "change point": (k.ChangePoint(k.Matern(1.0, 0.1), k.Matern(2.0, 0.5), 0.4, 0.1, 1), 2),
    "power": ((k.Matern(1.2, 0.5) + k.Linear(0.3)) ** 2, 2),
    "empirical": (k.Empirical.with_residual(GRID, CURVES, 3), 1),
}


@pytest.mark.parametrize("name", KERNELS)
@settings(max_examples=15)
@given(seed=st.integers(0, 2**32), decades=st.integers(0, 6))
def test_symmetric_and_positive_semidefinite(name, seed, decades):
    (kernel, d), rng = KERNELS[name], np.random.default_rng(seed)
    X = np.vstack(
        [rng.random((20, d)), 0.5 + rng.random((8, d)) * 0.5 * 10.0**-decades, np.zeros((2, d))]
    )
    matrix = np.asarray(kernel.matrix(X))
    assert_close(matrix, matrix.T, 1e-14)
    assert np.linalg.eigvalsh(matrix)[0] > -1e-13 * np.trace(matrix)


@pytest.mark.slow_except("rational", "select")
@pytest.mark.parametrize("name", KERNELS)
def test_works_in_exact_and_vecchia_with_a_repeated_site(name):
    (kernel, d), rng = KERNELS[name], np.random.default_rng(0)
    X, y, new = rng.random((12, d)), rng.normal(size=12), rng.random((3, d))
    X[5], model = X[2], gp(kernel)
    pairwise = jax.jit(jax.vmap(jax.vmap(lambda a, b: kernel(a, b), (None, 0)), (0, None)))
    whole = np.asarray(pairwise(*[np.vstack([X, new])] * 2))
    covariance = whole[:12, :12] + 0.1 * np.eye(12)

    both = jax.jit(jax.value_and_grad(jg.log_likelihood))
    exact, vecchia = jg.Exact().plan(X), jg.Vecchia(11).plan(X, kernel)
    value, gradient = both(model, exact, X, y)
    assert_close(value, dense_log_density(covariance, y))
    assert_close(flat(both(model, vecchia, X, y)), flat((value, gradient)), 1e-8)
    theta, rebuild = jg.unconstrain(model)
    direction = random_direction(theta)
    slope = flat(gradient) @ central_difference(rebuild, np.asarray(theta), direction)
    assert_close(
        slope,
        central_difference(
            lambda t: both(rebuild(t), exact, X, y)[0], np.asarray(theta), direction
        )[0],
        1e-6,
    )

    mean, joint = dense_posterior(covariance, whole[12:, :12], whole[12:, 12:], y)
    prediction = jg.condition(model, vecchia, X, y).predict(new)
    assert_close((prediction.mean, prediction.variance), (mean, np.diag(joint)), 1e-8)


@pytest.mark.slow_except("matern", "anisotropic", "warped")
@pytest.mark.parametrize("name", KERNELS)
def test_derivatives_at_zero_distance(name):
    kernel, d = KERNELS[name]
    x, step, h = np.full(d, 0.4), np.linspace(1, 2, d), 1e-5

    @jax.jit
    def derivatives(s, t):
        function = lambda s, t: kernel(x + s * step, x + t * step)  # noqa: E731
        return function(s, t), jax.grad(function)(s, t), jax.grad(jax.grad(function), 1)(s, t)

    def along(s, t):
        return np.array(derivatives(s, t))

    _, slope, curvature = along(0.0, 0.0)
    assert np.isfinite([slope, curvature]).all()
    if not any(part.is_rough() for part in kernel.components()):
        assert slope == pytest.approx((along(h, 0.0)[0] - along(-h, 0.0)[0]) / (2 * h), abs=1e-5)
        # The difference converges like h^(2 nu - 2) for the roughest Matern here.
        h = 1e-12 if name == "matern" else 1e-7
        assert curvature == pytest.approx(
            (along(0.0, h)[1] - along(0.0, -h)[1]) / (2 * h), rel=1e-3
        )


@pytest.mark.parametrize(
    ("ours", "theirs", "d"),
    [
        (k.Constant(2.0) + k.White(0.5), sk.ConstantKernel(2.0) + sk.WhiteKernel(0.5), 2),
        (k.RationalQuadratic(1.0, 0.3, 0.7), sk.RationalQuadratic(0.3, 0.7), 2),
        (k.Periodic(1.0, 0.8, 0.3), sk.ExpSineSquared(0.8, 0.3), 1),
        (k.Linear(), sk.DotProduct(0.0), 2),
        (k.Polynomial(1.0, 0.25, 3), sk.DotProduct(0.5) ** 3, 2),
        (k.Matern(1.0, 0.3, 0.8), sk.Matern(0.3, nu=0.8), 2),
        (k.Matern(1.0, 0.3, 4.5), sk.Matern(0.3, nu=4.5), 2),
        (k.GammaExponential(1.0, 0.3, 2.0), sk.RBF(0.3 / np.sqrt(2)), 2),
    ],
)
def test_equals_scikit_learn(ours, theirs, d):
    X = np.random.default_rng(0).random((15, d))
    assert_close(ours.matrix(X), theirs(X), 1e-12)


def test_closed_forms():
    t = np.random.default_rng(0).uniform(0, 3, 9)
    low, lag = np.minimum.outer(t, t), np.subtract.outer(t, t)
    assert_close(
        k.RoughPeriodic(2.0, 0.5, 0.7).matrix(t), 2 * np.exp(-abs(np.sin(np.pi * lag / 0.7)) / 0.5)
    )
    assert_close(k.Cosine(2.0, 0.7).matrix(t), 2 * np.cos(2 * np.pi * lag / 0.7))
    assert_close(k.BrownianBridge(end=3).matrix(t), low - np.outer(t, t) / 3)
    assert_close(k.Ito(lambda s: jnp.sin(9 * s)).matrix(t), low / 2 - np.sin(18 * low) / 36)
    assert_close(means.Ito(jnp.cos).vector(t[:, None]), np.sin(t))
    a, b = np.meshgrid(1 + t, 1 + t)
    gibbs = np.sqrt(2 * a * b / (a**2 + b**2)) * np.exp(-(lag**2) / (a**2 + b**2))
    assert_close(k.VaryingLengthscale(k.SquaredExponential(), lambda x: 1 + x).matrix(t), gibbs)


def bessel_matern(nu, x):
    return np.exp((1 - nu) * np.log(2) - gammaln(nu) + nu * np.log(x) + np.log(kve(nu, x)) - x)


@jax.jit
def general_matern(nu, x):
    def value(nu):
        return k.GeneralMatern(nu=nu).correlation(x**2 / (2 * nu))

    return jax.jvp(value, (nu,), (1.0,))


@given(st.floats(0.05, 25) | st.sampled_from([0.5, 1.0, 1.5, 2.0, 2.5]))
def test_general_matern_and_its_slope_in_nu_equal_scipy(nu):
    x, h = np.geomspace(1e-8, 600, 200), 1e-3 * min(nu, 1)
    value, slope = general_matern(nu, x)
    np.testing.assert_allclose(value, bessel_matern(nu, x), rtol=1e-10)
    stencil = zip((-2, -1, 1, 2), (1, -8, 8, -1), strict=True)
    expected = sum(weight * bessel_matern(nu + step * h, x) for step, weight in stencil) / (12 * h)
    np.testing.assert_allclose(slope, expected, atol=1e-8)


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5])
def test_general_matern_is_continuous_across_half_integers(nu):
    t = np.geomspace(1e-6, 10, 30)
    for near in (nu - 1e-12, nu, nu + 1e-12):
        assert_close(k.GeneralMatern(nu=near).matrix(t), k.Matern(nu=nu).matrix(t), 1e-11)


@pytest.mark.slow
def test_smoothness_and_a_rotation_are_recovered():
    truth = k.Anisotropic(k.GeneralMatern(1.0, [0.4, 0.08], 0.9), 0.6)
    X = np.random.default_rng(0).random((1500, 2))
    y = np.asarray((gp(truth + k.White(0.01)).at(X)).sample(jax.random.key(0))[0])
    fit = jg.fit(X, y, model=gp(k.Anisotropic(k.GeneralMatern(lengthscale=[1, 1]))))
    errors = flat(list(fit.standard_errors.values()))
    assert fit.converged
    assert np.all(np.abs(flat(fit.model) - [*flat(truth), 0.01]) < 3 * errors)


@pytest.mark.slow
def test_empirical_moments_on_and_between_grid_points():
    order = np.random.default_rng(0).permutation(len(GRID))
    prior = jg.GP(k.Empirical(GRID[order], CURVES[:, order]), means.Empirical(GRID, CURVES)).at(
        GRID
    )
    assert_close(prior.mean, CURVES.mean(axis=0))
    assert_close(prior.covariance, np.cov(CURVES.T))
    values, vectors = np.linalg.eigh(np.cov(CURVES.T))
    assert_close(
        k.Empirical(GRID, CURVES, 2).matrix(GRID), vectors[:, -2:] * values[-2:] @ vectors[:, -2:].T
    )
    assert_close(k.Empirical.with_residual(GRID, CURVES, 2).diagonal(GRID).sum(), values.sum())

    smooth, between = np.sin(np.outer([1, 2, 3], GRID)), np.linspace(0, 1, 50)
    expected = np.cov(CubicSpline(GRID, smooth.T)(between))
    assert_close(k.Empirical(GRID, smooth).matrix(between), expected, 0.01)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: k.Wiener().matrix([1.0, -1.0]), "Row 1 of X1.*t ≥ 0"),
        (lambda: k.Wiener()(1.0, -1.0), "from 0 to inf"),
        (lambda: k.Wiener().matrix(np.ones((2, 2))), "one input"),
        (lambda: (k.Matern() + k.BrownianBridge()).matrix([0.5], [2.0]), "Row 0 of X2.*≤ 1"),
        (lambda: k.Ito(jnp.cos)(-1.0, 1.0), "Ito needs t ≥ 0"),
        (lambda: k.Empirical(GRID, CURVES).matrix([1.5]), "Empirical needs"),
        (lambda: gp(mean=means.Empirical(GRID, CURVES)).at([1.5]), "Empirical needs"),
        (lambda: k.Empirical(GRID, CURVES.T), r"\(21, 8\)"),
        (lambda: k.Warped(k.Matern(), jnp.log).matrix([1.0, -1.0]), "Row 1.*finite warp"),
        (lambda: k.VaryingVariance(k.Matern(), lambda x: x).matrix([-1.0]), "at least zero"),
        (lambda: k.GammaExponential(gamma=2.5), r"in \(0, 2\]"),
        (lambda: k.Select(k.Matern(), 2).matrix(np.ones((2, 2))), r"\(2,\).*have 2"),
        (lambda: k.Anisotropic(k.Matern()).matrix(np.ones((2, 3))), "1 angles.*need 3"),
        (lambda: -1.0 * k.Matern(), "positive"),
    ],
)
def test_outside_the_domain_is_an_error(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()


def test_gradient_of_one_row_through_a_matrix_warp():
    kernel, X = KERNELS["warped"][0], np.random.default_rng(0).random((5, 2))

    def total(X):
        return kernel.matrix(X[:1], X[1:]).sum()

    direction = random_direction(X)
    slope = np.sum(jax.jit(jax.grad(total))(X) * direction)
    assert_close(slope, central_difference(total, X, direction)[0], 1e-6)


def test_a_matrix_in_many_inputs_has_the_pairwise_formulas_derivatives():
    sites = 1e3 + np.random.default_rng(0).random((7, 6))
    sites[1], kernel = sites[0], jg.kernels.Matern(2.0, np.linspace(0.5, 2.0, 6))
    weights = np.random.default_rng(1).standard_normal((7, 4))

    def pairwise(kernel, sites):
        return jax.vmap(jax.vmap(kernel, (None, 0)), (0, None))(sites, sites[:4])

    forms = pairwise, lambda kernel, sites: kernel.matrix(sites, sites[:4])
    expected, actual = (
        jax.jit(jax.grad(lambda *at, form=form: jnp.sum(weights * form(*at)), (0, 1)))(
            kernel, sites
        )
        for form in forms
    )
    assert_close(flat(actual), flat(expected))
