"""What every solver must do, on both sides of the sizes at which it changes its method.

On many points, no small set is exact for one connected field. So the large cases are islands too
far apart to be correlated: a set that holds a point's island is exact, and a smaller one is not.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgp as jg
from jaxgp import kernels, means
from tests.support import (
    Cauchy,
    assert_close,
    central_difference,
    dense_log_density,
    dense_posterior,
    field,
    flat,
    gp,
    matern32,
    random_direction,
)

SLOW = pytest.mark.slow
N = 40
# Beyond a complete posterior factor (500), and exact variances and padding by `Exact` (1,024).
ISLAND, ISLANDS = 17, 64
SKETCH_ERROR = 0.02  # in a standard deviation, as documented
SEA = 12.0  # between islands; over twenty lengthscales


def exact_within(rows, regions):
    """For each solver, a setting that is exact on so many separate regions of so many rows."""
    return {
        "exact": jg.Exact(),
        "kalman": jg.Kalman(),
        "response": jg.Vecchia(rows - 1),
        "blocks": jg.Vecchia(rows - 1, block_size=6)
        if regions == 1
        else jg.Vecchia(2 * rows, block_size=2),
        "inducing": jg.Vecchia(rows - 1, inducing=7),
        "sgv": jg.Vecchia(rows - 1, conditioning="sgv"),
        "latent": jg.Vecchia(rows - 1, conditioning="latent"),
        "mra": jg.MRA(levels=0) if regions == 1 else jg.MRA.independent_blocks(regions),
    }


APPROXIMATE = {
    "exact": jg.Exact(),
    "kalman": jg.Kalman(),
    "response": jg.Vecchia(6, prediction_neighbors=9),
    "blocks": jg.Vecchia(8, block_size=3, prediction="local"),
    "inducing": jg.Vecchia(6, block_size=3, inducing=7, prediction_neighbors=9),
    "sgv": jg.Vecchia(6, conditioning="sgv"),
    "latent": jg.Vecchia(6, conditioning="latent", prediction_neighbors=9),
    "mra": jg.MRA(knots=3, splits=2),
}


class Case(NamedTuple):
    name: str
    limit: object
    solver: object
    X: np.ndarray
    Y: np.ndarray
    new: np.ndarray
    model: jg.GP


def islands(count, d):
    """A field on each of a line or a square of islands, one after another."""
    side = round(count ** (1 / d))
    corners = SEA * np.array(list(np.ndindex((side,) * d)))
    X, Y = zip(*(field(ISLAND, d, seed) for seed in range(count)), strict=True)
    return np.concatenate(np.array(X) + corners[:, None]), np.concatenate(Y)


def make_case(name, count=1):
    d = 1 if name == "kalman" else 2
    X, Y = field(N, d) if count == 1 else islands(count, d)
    weights = np.array([0.2, -0.1][:d]) / np.ceil(X.max())
    return Case(
        name=name,
        limit=exact_within(len(X) // count, count)[name],
        solver=APPROXIMATE[name],
        X=X,
        Y=Y,
        new=np.random.default_rng(1).random((7, d)),
        model=gp(kernels.Matern(1.3, [0.3, 0.5][:d]), mean=means.Linear(weights, 0.3)),
    )


ALL = tuple(APPROXIMATE)
# Which of SGV's neighbours are latent depends on other islands, so it is not exact on them.
# Inducing points share the sets' switches.
EXACT_ON_ISLANDS = tuple(name for name in ALL if name not in ("sgv", "inducing"))


def cases(quick=("exact", "response"), large=("response", "blocks", "sgv", "latent", "mra")):
    """Every solver's small case, optimised, and for some also a quick one and a large one."""
    chosen = [
        *(pytest.param((name, 1), id=name) for name in quick),
        *(pytest.param((name, 1), id=f"{name}-optimised", marks=SLOW) for name in ALL),
        *(pytest.param((name, ISLANDS), id=f"{name}-large", marks=SLOW) for name in large),
    ]
    return pytest.mark.parametrize("case", chosen, indirect=True)


@pytest.fixture
def case(request):
    return make_case(*request.param)


@cases(quick=[name for name in ALL if name != "inducing"], large=EXACT_ON_ISLANDS)
def test_equals_dense_algebra_on_shuffled_rows_with_repeats_and_noise_per_row(case):
    rng, X = np.random.default_rng(2), case.X
    sites = np.vstack([X[:-13], X[-14], X[-15] + 1e-9 * rng.random(X[:12].shape)])
    sites, noise = rng.permutation(sites), rng.uniform(0.05, 0.3, len(X))
    model, plan = gp(noise=noise, mean=means.Constant(0.4)), case.limit.plan(sites)
    covariance, residual = matern32(sites, sites) + np.diag(noise), case.Y - 0.4
    assert_close(
        jg.log_likelihood(model, plan, sites, case.Y), dense_log_density(covariance, residual)
    )

    new, posterior = np.vstack([case.new, sites]), jg.condition(model, plan, sites, case.Y)
    mean, joint = dense_posterior(covariance, matern32(new, sites), matern32(new, new), residual)
    prediction, at_sites = posterior.predict(new, noise=0.2), posterior.at_sites()
    assert_close(prediction.mean, mean + 0.4, 1e-8)
    tolerance = 1e-8 if len(X) == N else SKETCH_ERROR
    assert_close(prediction.observed.variance, np.diag(joint) + 0.2, tolerance)
    assert_close(at_sites.mean, mean[7:] + 0.4)
    assert_close(at_sites.variance, np.diag(joint)[7:])
    weights = rng.normal(size=(2, 12))
    combined = posterior.combination(new[:12], weights)
    assert_close(combined.mean, weights @ (mean[:12] + 0.4))
    # New points' correlations are exact only where they share all their training points.
    tolerance = 1e-9 if len(X) == N else 1e-4
    assert_close(combined.covariance, weights @ joint[:12, :12] @ weights.T, tolerance)


@cases(quick=("exact", "response", "latent"), large=EXACT_ON_ISLANDS)
def test_gradient_equals_autodiff_of_dense_algebra(case):
    def dense(model, X, y):
        covariance = model.kernel.matrix(X) + model.likelihood.variance * jnp.eye(len(X))
        return jax.scipy.stats.multivariate_normal.logpdf(y, model.mean.vector(X), covariance)

    X, Y, model = case.X, case.Y, case.model
    if X.shape[1] > 1:
        own = Cauchy(0.3, [0.3, 0.5])
        own = own if len(X) == N else own * kernels.Matern(1.0, 0.4)  # alone, it spans the sea
        model = model.replace(kernel=model.kernel + own)
    actual = jax.jit(jax.grad(jg.log_likelihood, (0, 2, 3)))(model, case.limit.plan(X), X, Y)
    assert_close(flat(actual), flat(jax.jit(jax.grad(dense, (0, 1, 2)))(model, X, Y)))


@cases(large=("response", "latent"))
def test_derivatives_in_everything_with_equal_and_almost_equal_rows(case):
    plan, point = case.solver.plan(case.X), (case.model, case.X, case.Y)
    direction = random_direction(point)
    both = jax.jit(jax.value_and_grad(lambda p, plan: jg.log_likelihood(p[0], plan, *p[1:])))
    slopes = central_difference(lambda p: both(p, plan), point, direction)
    assert_close(flat(both(point, plan)[1]) @ flat(direction), slopes[0], 1e-6)
    assert_close(flat(jax.jvp(lambda p: both(p, plan), (point,), (direction,))[1]), slopes, 1e-6)

    point = case.model, np.vstack([case.X[:-2], case.X[-3], case.X[-4] + 1e-14]), case.Y
    plan = case.limit.plan(point[1])

    def with_replicates_moving_together(plan):
        value, (in_model, in_X, in_y) = both(point, plan)
        return flat([value, in_model, in_X[:-3], in_X[-3] + in_X[-2], in_X[-1], in_y])

    assert_close(*map(with_replicates_moving_together, (plan, jg.Exact().plan(point[1]))), 1e-6)


@cases(large=("blocks", "latent"))
def test_vmap_equals_a_loop_and_float32_stays_float32(case):
    plan, point = case.solver.plan(case.X), (case.model, case.X, case.Y)
    both = jax.jit(jax.value_and_grad(lambda model, X, y: jg.log_likelihood(model, plan, X, y)))
    points = [point, jax.tree.map(lambda leaf: 1.1 * leaf, point)]
    with jax.enable_x64(False):
        batched = jax.vmap(both)(*jax.tree.map(lambda *leaves: np.stack(leaves), *points))
    assert {leaf.dtype for leaf in jax.tree.leaves(batched)} == {np.dtype("float32")}
    for k, one in enumerate(points):
        assert_close(flat(jax.tree.map(lambda leaf, k=k: leaf[k], batched)), flat(both(*one)), 2e-3)
    posterior = jg.condition(case.model, plan, case.X.astype("float32"), case.Y.astype("float32"))
    assert posterior.predict(case.new).observed.std.dtype == "float32"


@cases(large=("response", "latent"))
def test_lowers_for_cuda_without_a_host_callback(case):
    def everything(model, plan, X, y, new):
        key, posterior = jax.random.key(0), jg.condition(model, plan, X, y)
        counts = model.replace(likelihood=jg.likelihoods.Poisson())
        return (
            jax.value_and_grad(jg.log_likelihood, (0, 2, 3))(model, plan, X, y),
            jax.value_and_grad(jg.log_likelihood)(counts, plan, X, y) if incomplete else None,
            jg.sample_prior(key, model, plan, X, 2),
            posterior.predict(new).variance,
            posterior.sample(key, new, 2),
        )

    arguments = case.model, case.solver.plan(case.X), case.X, case.Y
    incomplete = case.name == "response"  # under Laplace, it takes every sparse step
    traced = jax.jit(everything).trace(*arguments, jg.condition(*arguments).plan(case.new))
    assert "callback" not in traced.lower(lowering_platforms=("cuda",)).as_text()


@cases(large=("response", "latent"))
def test_prediction_is_differentiable_at_a_training_site(case):
    plan = case.solver.plan(case.X)

    @jax.jit
    @jax.value_and_grad
    def both(point):
        prediction = jg.condition(point[0], plan, case.X, case.Y).predict(point[1])
        return jnp.sum(prediction.mean + prediction.variance)

    point = case.model, case.X[:1]
    direction = random_direction(point)
    slope = flat(both(point)[1]) @ flat(direction)
    assert_close(slope, central_difference(both, point, direction, 1e-5)[0], 1e-4)


def assert_moments(draws, mean, covariance):
    """Within five standard errors."""
    scale = np.sqrt(np.diag(covariance))
    assert np.all(np.abs(draws.mean(axis=0) - mean) < 5 * scale / np.sqrt(len(draws)))
    assert np.all(
        np.abs(np.cov(draws.T) - covariance) < 5 * np.outer(scale, scale) * np.sqrt(2 / len(draws))
    )


@cases()
def test_draws_have_the_predicted_moments(case):
    key, X = jax.random.key(0), case.X
    count = 20_000 if len(X) == N else 4000
    prior = np.asarray(jg.sample_prior(key, gp(), case.limit.plan(X), X, count))
    assert_moments(prior[:, :N], np.zeros(N), matern32(X[:N], X[:N]))
    posterior = jg.condition(case.model, case.solver.plan(X), X, case.Y)
    joint, prediction = posterior.combination(case.new, np.eye(7)), posterior.predict(case.new)
    assert_moments(np.asarray(posterior.sample(key, case.new, count)), joint.mean, joint.covariance)
    assert_close(joint.mean, prediction.mean, 1e-6)
    assert_close(joint.variance, prediction.variance, 1e-6 if len(X) == N else SKETCH_ERROR)


# With many regions, MRA may put a new point that lies on a knot in the next region.
@cases(large=("response", "blocks", "sgv", "latent"))
def test_noise_free_data_are_interpolated_with_no_negative_variance(case):
    X, y = case.X, np.sin(5 * case.X[:, 0])
    model = gp(kernels.Matern(1.0, 0.02 if X.shape[1] == 1 else 0.3), noise=0.0)
    prediction = jg.condition(model, case.solver.plan(X), X, y).predict(
        np.vstack([X, X + 1e-11])[::2]
    )
    assert_close(prediction.mean, np.tile(y, 2)[::2], 1e-6)
    assert 0 <= prediction.variance.min() <= prediction.variance.max() < 1e-10
    exact = jg.log_likelihood(model, jg.Exact().plan(X), X, y)
    assert_close(jg.log_likelihood(model, case.limit.plan(X), X, y), exact, 1e-7)


@pytest.mark.parametrize("rows", [1, 2])
@cases(large=())
def test_one_or_two_rows(case, rows):
    sites, y = case.X[:rows], case.Y[:rows]
    expected = dense_log_density(matern32(sites, sites) + 0.1 * np.eye(rows), y)
    assert_close(jg.log_likelihood(gp(), case.solver.plan(sites), sites, y), expected)
    assert jg.condition(gp(), case.solver.plan(sites), sites, y).predict([]).std.shape == (0,)


@cases(large=("blocks", "latent"))
def test_fit_agrees_with_the_exact_one_in_the_limit(case):
    options = {"model": gp(mean=means.Constant()), "max_steps": 50}
    fit, exact = (jg.fit(case.X, case.Y, solver=s, **options) for s in (case.limit, jg.Exact()))
    assert fit.converged
    assert_close(flat(fit.model), flat(exact.model), 1e-5)


@SLOW
@pytest.mark.parametrize("name", [name for name in EXACT_ON_ISLANDS if name != "exact"])
def test_many_chunks_of_sets_and_of_new_points_equal_each_island_alone(name):
    case = make_case(name, count=1024)  # two chunks of 8,192 sets and a part, which a fit pads
    X, Y, d = case.X, case.Y, case.X.shape[1]
    new = X[::3] + 0.01
    owners, moments, density = np.arange(len(X))[::3] // ISLAND, [], 0.0
    for k, (x, y) in enumerate(zip(X.reshape(-1, ISLAND, d), Y.reshape(-1, ISLAND), strict=True)):
        covariance, own = matern32(x, x) + 0.1 * np.eye(ISLAND), new[owners == k]
        mean, joint = dense_posterior(covariance, matern32(own, x), matern32(own, own), y)
        moments.append([mean, np.diag(joint)])
        density += dense_log_density(covariance, y)
    mean, variance = np.concatenate(moments, axis=1)

    fit = jg.fit(X, Y, model=gp(), solver=case.limit, fixed=("kernel", "likelihood"))
    both = jax.jit(jax.value_and_grad(lambda model, plan: jg.log_likelihood(model, plan, X, Y)))
    (value, gradient), direction = both(gp(), fit.plan), random_direction(gp())
    assert_close([fit.log_likelihood, value], [density, density])
    slope = central_difference(lambda model: both(model, fit.plan)[0], gp(), direction)[0]
    assert_close(flat(gradient) @ flat(direction), slope, 1e-6)
    prediction = fit.predict(new)
    assert_close(prediction.mean, mean, 1e-6)
    np.testing.assert_allclose(prediction.std, np.sqrt(variance), rtol=SKETCH_ERROR)


@SLOW
@pytest.mark.parametrize(
    ("name", "rows"),
    [
        *(("latent", rows) for rows in (500, 501, 1025)),
        *(("exact", rows) for rows in (1000, 1025)),
        ("response", 1025),
        ("sgv", 1025),
    ],
)
def test_a_connected_field_stays_near_dense_algebra_across_each_switch(name, rows):
    (X, y), new = field(rows, lengthscale=0.1), np.random.default_rng(1).random((5000, 2))
    solver = jg.Exact() if name == "exact" else jg.Vecchia(30, conditioning=name)
    model = gp(kernels.Matern(1.0, 0.1))
    fit = jg.fit(X, y, model=model, solver=solver, fixed=("kernel", "likelihood"))
    covariance, cross = matern32(X, X, 1, 0.1) + 0.1 * np.eye(rows), matern32(new, X, 1, 0.1)
    weights = np.linalg.solve(covariance, cross.T).T
    mean, std = weights @ y, np.sqrt(1 - np.sum(weights * cross, axis=1))

    prediction, slack = fit.predict(new), 1e-8 if name == "exact" else 1.0
    assert_close(fit.log_likelihood, jg.log_likelihood(model, fit.plan, X, y))
    allowed = 4 if name == "sgv" else 2 * slack  # SGV's own error is about 3 on such fields
    assert abs(fit.log_likelihood - dense_log_density(covariance, y)) < allowed
    assert np.sqrt(np.mean(((prediction.mean - mean) / std) ** 2)) < 0.1 * slack
    assert np.sqrt(np.mean((prediction.std / std - 1) ** 2)) < SKETCH_ERROR * slack
