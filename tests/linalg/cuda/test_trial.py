"""A kernel is used only if it agrees and is faster, and what is remembered can do no harm."""

import time
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jaxgp.linalg.callbacks import on_host
from jaxgp.linalg.lowering.cuda import samples, store, trial
from tests.linalg.cuda.emulator import emulated

FLOAT = np.dtype("float64")


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXGP_CACHE", "1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "jaxgp"


@pytest.fixture
def verdict(monkeypatch):
    """`trial.passed`, as if the extra were installed and the CPU were a GPU."""
    gpu = SimpleNamespace(
        platform="gpu", device_kind="A1", client=SimpleNamespace(platform_version=1)
    )
    hold, cpu = trial.hold, jax.devices("cpu")[0]
    monkeypatch.setattr(trial, "_gpu", lambda: gpu)
    monkeypatch.setattr(trial, "hold", lambda contest, dtype, _: hold(contest, dtype, cpu))
    return lambda contest: trial.passed.__wrapped__(contest, FLOAT)


def quickly(x):
    return 2 * x


def slowly(x):
    return on_host(lambda x: time.sleep(0.1) or 2 * x, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def between(ours, defined):
    return lambda dtype: (ours, defined, (np.arange(3, dtype=dtype),))


def test_a_win_is_remembered_even_from_inside_a_trace(verdict):
    assert jax.jit(lambda: verdict(between(quickly, slowly)))()
    assert verdict(between(None, None))


@pytest.mark.parametrize(
    ("ours", "defined", "reason"),
    [
        (slowly, quickly, "they took"),
        (lambda x: 2.00001 * x, slowly, "disagree"),
        (lambda x: x * np.nan, slowly, "disagree"),
        (lambda x: 1 / 0, slowly, "ZeroDivisionError"),
    ],
)
def test_a_loss_is_reported_and_not_remembered(verdict, folder, ours, defined, reason):
    with pytest.warns(RuntimeWarning, match=reason):
        assert not verdict(between(ours, defined))
    assert not folder.exists()


def test_without_the_extra_or_a_gpu_nothing_is_tried_or_said(monkeypatch):
    monkeypatch.setattr(trial, "_gpu", lambda: None)
    assert not trial.passed.__wrapped__(between(None, None), FLOAT)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("contest", [samples.on_sets, samples.on_graphs])
def test_the_real_samples_agree_so_that_only_the_emulator_is_too_slow(contest, dtype):
    with emulated(), pytest.raises(Exception, match="they took"):
        trial.hold(lambda own: contest(own, 14), np.dtype(dtype), jax.devices("cpu")[0])


def test_a_verdict_is_kept():
    assert store.remembered("key", lambda: "first") == "first"
    assert store.remembered("key", lambda: "second") == "first"
