import jax
import numpy as np
import pytest

import jaxgp as jg
from jaxgp.kernels import Constant, Cosine, Matern, OrnsteinUhlenbeck, Periodic, Wiener
from tests.support import assert_close, flat, gp

RNG = np.random.default_rng(0)
TIMES = RNG.permutation(np.r_[RNG.uniform(0, 3, 9), 1.0, 1.0, 1.0 + 1e-9])
VALUES, NEW = RNG.normal(size=12), np.array([2.0, 0.0, 1.0, 50.0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "parallel"),
    [
        (Matern(1.3, 0.4, 4.5), False),
        (
            Wiener(0.5, start=-1)
            + 2.0 * OrnsteinUhlenbeck(1.0, 0.3)
            + Constant(2.0)
            + Matern(1.0, 2.0, 2.5),
            False,
        ),
        (Wiener(0.5) + Matern(1.3, 0.4), True),
    ],
    ids=str,
)
def test_equals_the_exact_solver(kernel, parallel):
    @jax.jit
    def everything(plan):
        value, gradient = jax.value_and_grad(jg.log_likelihood, (0, 3))(
            gp(kernel), plan, TIMES, VALUES
        )
        posterior = jg.condition(gp(kernel), plan, TIMES, VALUES)
        return value, gradient, posterior.predict(NEW), posterior.combination(NEW, np.tri(4))

    results = (everything(solver.plan(TIMES)) for solver in (jg.Kalman(parallel), jg.Exact()))
    for actual, expected in zip(*results, strict=True):
        assert_close(flat(actual), flat(expected))


def test_times_may_move_past_each_other_after_planning():
    expected = jg.log_likelihood(gp(), jg.Exact().plan(TIMES), TIMES[::-1], VALUES)
    assert_close(jg.log_likelihood(gp(), jg.Kalman().plan(TIMES), TIMES[::-1], VALUES), expected)


@pytest.mark.slow
def test_draws_on_a_fine_grid_with_repeats_have_the_right_increments():
    t, model = np.repeat(np.linspace(0, 1, 10_001), 2), gp(Matern(1.0, 1.0, 2.5))
    draws = np.asarray(jg.sample_prior(jax.random.key(0), model, jg.Kalman().plan(t), t, 200))
    np.testing.assert_array_equal(draws[:, ::2], draws[:, 1::2])
    # The second derivative of Matern 5/2 has variance 25 / lengthscale^4.
    assert np.mean((np.diff(draws[:, ::2], 2) / 1e-8) ** 2) == pytest.approx(25, rel=0.2)


SEASONS = {
    "periodic": Periodic(1.3, 0.7, 0.8) + Cosine(0.4, 0.3),
    "drifting": Matern(0.5, 3.0) + 2.0 * (Periodic(1.3, 1.5, 0.8) * Matern(1.0, 2.0)),
    "growing": Wiener(0.5, start=-1) * Cosine(1.0, 0.7),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SEASONS)
def test_seasons_equal_the_exact_solver_to_the_tolerance(name):
    model = gp(SEASONS[name])

    @jax.jit
    def everything(plan):
        value, gradient = jax.value_and_grad(jg.log_likelihood)(model, plan, TIMES, VALUES)
        posterior = jg.condition(model, plan, TIMES, VALUES)
        slopes = posterior.predict(NEW, derivative=None if name == "growing" else 0)
        return value, gradient, posterior.predict(NEW), slopes

    plans = (own.plan(TIMES, model.kernel) for own in (jg.Kalman(tolerance=1e-10), jg.Exact()))
    for actual, expected in zip(*map(everything, plans), strict=True):
        assert_close(flat(actual), flat(expected), 1e-7)


def test_a_plan_with_too_few_harmonics_is_refused():
    with pytest.raises(ValueError, match="too coarse"):
        jg.log_likelihood(gp(Periodic(lengthscale=0.1)), jg.Kalman().plan(TIMES), TIMES, VALUES)
    with pytest.raises(ValueError, match="but not this"):
        jg.Kalman().plan(TIMES, Matern() * Matern())


@pytest.mark.slow
def test_a_long_seasonal_series_is_fitted_exactly_by_default_as_its_cycle_sharpens():
    t = np.sort(RNG.uniform(0, 40, 1200))
    y = 3 * np.exp(6 * (np.cos(2 * np.pi * t) - 1)) + np.sin(t / 3) + RNG.normal(0, 0.1, 1200)
    fit = jg.fit(t, y, model=gp(Matern() + Periodic()))
    assert (fit.solver, fit.converged) == (jg.Kalman(), True)
    assert fit.plan.harmonics > 8
    expected = jg.log_likelihood(fit.model, jg.Exact().plan(t), t, y)
    assert fit.log_likelihood == pytest.approx(float(expected), abs=0.01)
    draws = fit.sample(0, [41.0], 2000)
    assert draws.std() == pytest.approx(fit.predict([41.0]).std[0], rel=0.06)
