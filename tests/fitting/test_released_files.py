"""Files that earlier releases saved open whole, and mean what they meant."""

import json
from pathlib import Path

import numpy as np
import pytest

import jaxgp as jg
from tests.fixtures.write import FUNCTIONS
from tests.support import assert_close, flat

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASED = {
    f"{table.parent.name}/{name}": expected
    for table in sorted(FIXTURES.glob("*/expected.json"))
    for name, expected in json.loads(table.read_text()).items()
}
# Each of the others compiles programs of its own.
QUICK = ("default", "exact-reml", "vecchia", "bernoulli")


def opened(name):
    return jg.load(FIXTURES / f"{name}.npz", functions=FUNCTIONS)


def assert_holds(value, node, arrays):
    """Whatever the JSON node and its arrays record is there in the value."""
    match node:
        case {"array": key}:
            np.testing.assert_array_equal(value, arrays[key], strict=True)
        case {"tuple": parts} | {"list": parts}:
            for own, part in zip(value, parts, strict=True):
                assert_holds(own, part, arrays)
        case {"dict": pairs}:
            for key, part in pairs:
                own = value[key] if isinstance(value, dict) else getattr(value, key)
                assert_holds(own, part, arrays)
        case {"class": name, "fields": fields}:
            assert type(value).__name__ == name.split(".")[-1]
            assert_holds(value, {"dict": fields.items()}, arrays)
        case {"function": _}:
            assert callable(value)
        case _:
            assert (value.name if isinstance(value, jg.Status) else value) == node


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_file_opens_whole(name):
    fit = opened(name)
    with np.load(FIXTURES / f"{name}.npz") as arrays:
        assert_holds(fit, {"dict": json.loads(str(arrays["jaxgp"]))["fit"].items()}, arrays)
    assert fit.log_likelihood == RELEASED[name]["reported"]


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if Path(n).name in QUICK else pytest.mark.slow) for n in RELEASED],
)
@pytest.mark.every_case
def test_a_released_file_keeps_its_meaning(name):
    fit, expected = opened(name), RELEASED[name]
    data, prediction = fit.data, fit.predict(**expected["new"])
    offset = data.covariates @ fit.coefficients
    recomputed = jg.log_likelihood(
        fit.model, fit.plan, data.X, data.y, offset=offset, inference=fit.inference
    )
    assert_close(recomputed, expected["recomputed"], 1e-7)
    assert_close(prediction.mean, expected["mean"], 1e-6)
    assert_close(prediction.variance, expected["variance"], 1e-6)
    assert f"{expected['reported']:.3f}" in fit.summary()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["format-1-gaussian", "format-1-counts"])
def test_a_released_file_resumes(name):
    fit, expected = opened(name), json.loads((FIXTURES / f"{name}.json").read_text())
    prediction = fit.predict(expected["X_new"], covariates=expected["covariates"])
    # The release predicted from other neighbours.
    mean, variance = expected["moments"]
    np.testing.assert_allclose((prediction.mean - np.array(mean)) / prediction.std, 0, atol=0.2)
    np.testing.assert_allclose(prediction.variance, variance, rtol=0.02)
    assert_close(flat(fit.model), expected["parameters"], 0)
    assert fit.resume().log_likelihood == pytest.approx(expected["log_likelihood"], abs=1e-3)
