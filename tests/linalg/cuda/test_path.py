"""The branches that only an accelerator takes, run here beside the CPU's."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxgp as jg
from jaxgp.linalg.prefixes import prefixes
from jaxgp.parameters import cast
from jaxgp.runtime.platforms import for_cpu, lowering_for
from tests.support import assert_close, field, flat, gp


@contextlib.contextmanager
def as_on_a_gpu():
    with lowering_for("cuda"), jg.use_lowerings(False):
        yield


def problem(name, rows):
    X, y = field(rows, d=1 if name == "Kalman" else 2)
    if name == "binary":
        model = gp().replace(likelihood=jg.likelihoods.Bernoulli())
        return model, jg.Vecchia(6, conditioning="latent"), X, 1.0 * (y > np.median(y))
    solvers = {
        "blocks": jg.Vecchia(12, block_size=4),
        "inducing": jg.Vecchia(6, inducing=8),
        "Kalman": jg.Kalman(),
        "Exact": jg.Exact(),
    }
    return gp(), solvers[name], X, y


@pytest.mark.slow
@pytest.mark.parametrize("name", ["blocks", "binary", "Kalman"])
def test_a_whole_fit_with_its_predictions_and_draws(name):
    # A CPU pads other sizes, and its draws then take other random numbers.
    model, solver, X, y = problem(name, 512 if name == "binary" else 150)

    def job():
        fit, new = jg.fit(X, y, model=model, solver=solver), X[:40] + 0.01
        results = fit.model, fit.predict(new).variance, fit.sample(jax.random.key(0), new, 2)
        return fit, flat(results)

    with as_on_a_gpu():
        fit, found = job()
        assert "with plain JAX" in fit.summary()
    assert fit.converged
    assert_close(found, job()[1], 1e-3)


@pytest.mark.slow
def test_other_new_points_compile_nothing_more(caplog):
    model, solver, X, y = problem("blocks", 300)
    with as_on_a_gpu():
        posterior, key = jg.condition(model, solver.plan(X), X, y), jax.random.key(0)
        posterior.sample(key, X[:100] + 0.01), posterior.predict(X[:100] + 0.01)
        with jax.log_compiles():
            line = np.linspace(0, 1, 200).reshape(100, 2)
            posterior.sample(key, line), posterior.predict(line)
    assert not [record.message for record in caplog.records if "Compiling" in record.message]


@pytest.mark.slow_except("blocks")
@pytest.mark.parametrize("name", ["blocks", "inducing", "binary", "Kalman", "Exact"])
def test_no_float32_product_is_left_to_the_ten_bits_of_tf32(name):
    model, solver, X, y = problem(name, 60)

    def everything(model, plan, X, y):
        posterior = jg.condition(model, plan, X, y)
        response = posterior.predict(X[:5]).response
        slopes = jax.grad(jg.log_likelihood)(model, plan, X, y)
        return slopes, response.mean, response.variance, posterior.sample(jax.random.key(0), X[:5])

    with as_on_a_gpu(), jax.enable_x64(False):
        arguments = cast(model, "float32"), solver.plan(X), X.astype("f4"), y.astype("f4")
        text = jax.jit(everything).lower(*arguments).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products
    assert not [line for line in products if "HIGHEST" not in line]


def test_the_default_device_decides_until_a_program_is_lowered():
    with jax.default_device(jax.devices("cpu")[0]):
        assert for_cpu()
        with lowering_for("cuda"):
            assert not for_cpu()
            assert jg.Kalman().plan([0.0, 1.0]).parallel


@settings(max_examples=6)
@given(st.integers(1, 150), st.booleans())
def test_prefixes_are_running_products(count, reverse):
    matrices = np.linalg.qr(np.random.default_rng(count).standard_normal((count, 2, 2)))[0]
    order, running, expected = slice(None, None, -1 if reverse else 1), np.eye(2), []
    for matrix in matrices[order]:
        expected.append(running := running @ matrix)
    found = jax.jit(prefixes, static_argnums=(0, 2))(jnp.matmul, matrices, reverse)
    assert_close(found, np.array(expected)[order])


def test_no_chunk_of_sets_asks_the_host_whether_to_run():
    model, solver, X, y = problem("blocks", 60)
    with as_on_a_gpu():
        lowered = jax.jit(jax.grad(jg.log_likelihood)).lower(model, solver.plan(X), X, y)
    assert "stablehlo.while" in lowered.as_text()
    assert "stablehlo.case" not in lowered.as_text()
