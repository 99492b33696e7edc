"""The folder of things kept between processes, and the programs in it."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jaxgp as jg
from jaxgp.linalg import stored
from jaxgp.runtime import store
from tests.support import Cauchy, assert_close, field, flat, gp, matern32

X, Y = field(30)
JOB = """
import json, sys, jax, numpy as np, jaxgp as jg
compiled = []
jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: compiled.append(name))
before, rng = dict(jax.config.values), np.random.default_rng(0)
X = rng.random((int(sys.argv[1]), 2))
y, results = np.sin(6 * X[:, 0]) + 0.1 * rng.standard_normal(len(X)), []
for solver in jg.Exact(), jg.Vecchia(10):
    fit = jg.fit(X, y, model=jg.GP(jg.kernels.Matern(), jg.means.Constant()), solver=solver)
    results += [fit.log_likelihood, *fit.predict(X[:3] + 0.01).mean]
assert before == {name: jax.config.values[name] for name in before}
print(json.dumps([sum("mlir" in name or "backend" in name for name in compiled), results]))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("JAXGP_CACHE", "1")
    stored._program.cache_clear()
    return tmp_path / "jaxgp"


def test_a_damaged_entry_or_one_that_others_could_write_is_not_read(folder):
    store.write(b"key", b"value")
    assert store.read(b"key") == b"value"
    (entry,) = folder.iterdir()
    whole = entry.read_bytes()
    for damaged in (b"", whole[:-3], whole[:12] + b"?" + whole[13:], b"\xff" * 40):
        entry.write_bytes(damaged)
        assert store.read(b"key") is None
    store.write(b"key", b"value")
    entry.chmod(0o666)
    assert store.read(b"key") is None


def test_another_release_shares_nothing_and_the_switch_stops_both_ways(folder, monkeypatch):
    store.write(b"key", b"value")
    monkeypatch.setenv("JAXGP_CACHE", "0")
    store.write(b"other", b"value")
    assert store.read(b"key") is None
    assert len(list(folder.iterdir())) == 1
    monkeypatch.setenv("JAXGP_CACHE", "1")
    monkeypatch.setattr(store, "_release", lambda: b"2")
    assert store.read(b"key") is None


def test_the_folder_is_bounded_and_need_not_be_writable(folder, monkeypatch):
    monkeypatch.setattr(store, "_MOST_BYTES", 3500)
    for key in range(6):
        store.write(bytes(key), np.random.default_rng(key).bytes(1000))
    assert len(list(folder.iterdir())) == 3
    monkeypatch.setenv("XDG_CACHE_HOME", str(next(folder.iterdir())))  # a file
    store.write(b"key", b"value")
    assert store.read(b"key") is None


def test_structure_and_precision_tell_programs_apart_and_own_code_is_never_kept(folder):
    for _ in range(2):  # the second time from disk
        assert_close(jg.kernels.Matern(1.0, 0.3).matrix(X), matern32(X, X))
        assert_close(jg.kernels.Matern(1.0, 1.0, 0.5).matrix([0.0, 1.0])[0, 1], np.exp(-1))
        with jax.enable_x64(False):
            assert jg.kernels.Matern(1.0, 0.3).matrix(X).dtype == np.float32
        stored._program.cache_clear()
    kept = set(folder.iterdir())
    assert len(kept) == 3
    for kernel in Cauchy(), jg.kernels.Warped(jg.kernels.Matern(), lambda x: 2 * x):
        kernel.matrix(X)
    assert set(folder.iterdir()) == kept


def test_a_key_is_an_argument_like_any_other(monkeypatch):
    def draw():
        stored._program.cache_clear()
        return jg.sample_prior(jax.random.key(0), gp(), jg.Exact().plan(X), X)

    made, found = draw(), draw()
    monkeypatch.setenv("JAXGP_CACHE", "0")
    assert_close([made, found], [draw()] * 2)


def test_a_program_that_will_not_load_is_compiled_again(monkeypatch):
    monkeypatch.setattr(store, "read", lambda key: b"no program")
    assert_close(jg.kernels.Matern(1.0, 0.3).matrix(X), matern32(X, X))


@pytest.mark.slow
def test_a_later_process_compiles_nothing_for_a_nearby_size():
    def run(rows, **environment):
        command = [sys.executable, "-c", JOB, str(rows)]
        output = subprocess.run(
            command, env=os.environ | environment, capture_output=True, check=True
        )
        return json.loads(output.stdout)

    with ThreadPoolExecutor(2) as pool:  # both write the same entries at once
        (first, expected), _ = pool.map(run, (150, 170))
    later, results = run(150)
    assert first > 0 == later
    assert_close(results, expected, 1e-12)


def test_a_likelihood_and_its_gradient_can_be_exported():
    (theta, rebuild), plan = jg.unconstrain(gp()), jg.Vecchia(5).plan(X)
    both = jax.jit(jax.value_and_grad(lambda theta: jg.log_likelihood(rebuild(theta), plan, X, Y)))
    exported = jax.export.export(both)(theta)
    assert_close(flat(exported.call(theta)), flat(both(theta)))
