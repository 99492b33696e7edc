"""What every solver must do."""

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

N = 40
# For each solver: a setting that is exact on N points, and one that is not.
SOLVERS = {
    "exact": (jg.Exact(), jg.Exact()),
    "response": (jg.Vecchia(neighbors=N - 1), jg.Vecchia(neighbors=6, prediction_neighbors=9)),
}
X, Y = field(N)
X_NEW = np.random.default_rng(1).random((7, 2))
MODEL = gp(kernels.Matern(1.3, [0.3, 0.5]), mean=means.Linear([0.2, -0.1], 0.3))


@pytest.fixture(params=SOLVERS)
def in_the_limit(request):
    return SOLVERS[request.param][0]


@pytest.fixture(params=SOLVERS)
def solver(request):
    return SOLVERS[request.param][1]


def test_equals_dense_algebra_on_shuffled_rows_with_repeats_and_noise_per_row(in_the_limit):
    rng = np.random.default_rng(2)
    sites = np.vstack([X[:27], X[:1], X[1] + 1e-9 * rng.random((12, 2))])[rng.permutation(N)]
    noise = rng.uniform(0.05, 0.3, N)
    model, plan = gp(noise=noise, mean=means.Constant(0.4)), in_the_limit.plan(sites)
    covariance = matern32(sites, sites) + np.diag(noise)
    assert_close(jg.log_likelihood(model, plan, sites, Y), dense_log_density(covariance, Y - 0.4))

    new = np.vstack([X_NEW, sites[:2]])
    mean, joint = dense_posterior(covariance, matern32(new, sites), matern32(new, new), Y - 0.4)
    prediction = jg.condition(model, plan, sites, Y).predict(new, noise=0.2)
    assert_close(prediction.mean, mean + 0.4)
    assert_close(prediction.variance, np.diag(joint))
    assert_close(prediction.observed.variance, np.diag(joint) + 0.2)


@pytest.mark.parametrize("kernel", [MODEL.kernel, Cauchy(1.3, [0.3, 0.5])], ids=str)
def test_gradient_equals_autodiff_of_dense_algebra(in_the_limit, kernel):
    def dense(model, X, y):
        covariance = model.kernel.matrix(X) + model.likelihood.variance * jnp.eye(N)
        return jax.scipy.stats.multivariate_normal.logpdf(y, model.mean.vector(X), covariance)

    model = gp(kernel, mean=MODEL.mean)
    actual = jax.jit(jax.grad(jg.log_likelihood, (0, 2, 3)))(model, in_the_limit.plan(X), X, Y)
    assert_close(flat(actual), flat(jax.jit(jax.grad(dense, (0, 1, 2)))(model, X, Y)))


def test_first_and_second_derivatives_in_everything(solver):
    plan, point = solver.plan(X), (MODEL, X, Y)
    direction = random_direction(point)
    value = jax.jit(lambda p: jg.log_likelihood(p[0], plan, *p[1:]))
    gradient = jax.jit(jax.grad(value))
    slope = central_difference(value, point, direction)[0]
    assert_close(flat(gradient(point)) @ flat(direction), slope, 1e-6)
    assert_close(jax.jvp(value, (point,), (direction,))[1], slope, 1e-6)
    curvature = flat(jax.jvp(gradient, (point,), (direction,))[1])
    assert_close(curvature, central_difference(gradient, point, direction), 1e-6)


def test_vmap_equals_a_loop(solver):
    plan = solver.plan(X)
    both = jax.jit(jax.value_and_grad(lambda model, X, y: jg.log_likelihood(model, plan, X, y)))
    cases = [(MODEL, X, Y), jax.tree.map(lambda leaf: 1.1 * leaf, (MODEL, X, Y))]
    batched = jax.vmap(both)(*jax.tree.map(lambda *leaves: np.stack(leaves), *cases))
    for k, case in enumerate(cases):
        assert_close(flat(jax.tree.map(lambda leaf, k=k: leaf[k], batched)), flat(both(*case)))


def test_float32_stays_float32(solver):
    both, plan = jax.jit(jax.value_and_grad(jg.log_likelihood)), solver.plan(X)
    with jax.enable_x64(False):
        single = both(MODEL, plan, X, Y)
    assert {leaf.dtype for leaf in jax.tree.leaves(single)} == {np.dtype("float32")}
    assert_close(flat(single), flat(both(MODEL, plan, X, Y)), 1e-4)
    posterior = jg.condition(MODEL, plan, X.astype("float32"), Y.astype("float32"))
    assert posterior.predict(X_NEW).observed.std.dtype == "float32"


def test_lowers_for_cuda_without_a_host_callback(solver):
    traced = jax.jit(jax.value_and_grad(jg.log_likelihood, (0, 2, 3))).trace(
        MODEL, solver.plan(X), X, Y
    )
    assert "callback" not in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_prediction_is_differentiable_at_a_training_site(solver):
    plan = solver.plan(X)

    @jax.jit
    def summary(point):
        prediction = jg.condition(point[0], plan, X, Y).predict(point[1])
        return jnp.sum(prediction.mean + prediction.variance)

    point = MODEL, X[:3]
    direction = random_direction(point)
    slope = flat(jax.jit(jax.grad(summary))(point)) @ flat(direction)
    assert_close(slope, central_difference(summary, point, direction)[0], 1e-5)


def test_gradient_in_sites_with_equal_and_almost_equal_rows(solver):
    sites = np.vstack([X[:-2], X[0], X[1] + 1e-14])
    plan = solver.plan(sites)
    value = jax.jit(lambda sites: jg.log_likelihood(MODEL, plan, sites, Y))
    direction = random_direction(sites)
    slope = np.sum(jax.grad(value)(sites) * direction)
    assert_close(slope, central_difference(value, sites, direction, 1e-7)[0], 1e-5)


@pytest.mark.parametrize("noise", [0.0, 1e-14])
def test_noise_free_data_are_interpolated_with_no_negative_variance(solver, noise):
    posterior = jg.condition(gp(noise=noise), solver.plan(X), X, Y)
    prediction = posterior.predict(np.vstack([X, X + 1e-11]))
    assert_close(prediction.mean, np.tile(Y, 2), 1e-6)
    assert 0 <= prediction.variance.min() <= prediction.variance.max() < 1e-10


@pytest.mark.parametrize("rows", [1, 2])
def test_one_or_two_rows(solver, rows):
    sites, y = X[:rows], Y[:rows]
    expected = dense_log_density(matern32(sites, sites) + 0.1 * np.eye(rows), y)
    assert_close(jg.log_likelihood(gp(), solver.plan(sites), sites, y), expected)
    assert jg.condition(gp(), solver.plan(sites), sites, y).predict([]).std.shape == (0,)
