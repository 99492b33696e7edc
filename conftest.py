"""Settings shared by the tests and the docstring examples."""

import collections
import gc
import itertools
import os
from collections.abc import Iterator

# Test processes share the cores, where OpenBLAS's spinning threads only get in the way.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Tests patch what programs are made from. Those of the store, and the docs', turn it on again.
os.environ["JAXGP_CACHE"] = "0"

import jax
import pytest
from hypothesis import settings

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")

gc.set_threshold(50_000)  # tracing makes so many objects that collecting took a tenth of the time

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# These have no examples, and the kernels cannot be imported without the `cuda` extra.
collect_ignore = ["jaxgp/linalg/lowering/cuda"]

# Compiled programs hold memory mappings, and XLA crashes at Linux's usual limit of 65,530.
_SLOW_TESTS_PER_CACHE, _QUICK_TESTS_PER_CACHE = 30, 200
_tests_begun = itertools.count(1)

# A docstring's example can carry no mark.
_SLOW_EXAMPLES = {
    "jaxgp.models.averaging.averaged",
    "jaxgp.models.blind.fit_blind",
    "jaxgp.models.gplvm.fit_gplvm",
}


def pytest_addoption(parser: pytest.Parser) -> None:
    """Add `--half`."""
    parser.addoption("--half", type=int, help="run every other case of each test: the odd or even")


@pytest.hookimpl(wrapper=True)  # around `-m` selects
def pytest_collection_modifyitems(
    config: pytest.Config, items: list[pytest.Item]
) -> Iterator[None]:
    """Turn `slow_except` into `slow`, put the slow tests last, and keep any `--half`."""
    for item in items:
        marker, case = item.get_closest_marker("slow_except"), item.name.partition("[")[2]
        if (
            marker and not any(text in case for text in marker.args)
        ) or item.name in _SLOW_EXAMPLES:
            item.add_marker(pytest.mark.slow)
    items.sort(key=_is_slow)  # so that a run of both sets seldom changes how it compiles
    yield
    if (half := config.getoption("half")) is not None:
        items[:] = _half_of(items, half)


def _half_of(items: list[pytest.Item], half: int) -> list[pytest.Item]:
    """Two numbers in a row cover every case. A test with only one case is in both halves."""
    tests = collections.defaultdict(list)
    for item in items:
        whole = item.get_closest_marker("every_case")
        tests[item.nodeid if whole else item.nodeid.partition("[")[0]].append(item)
    return [item for cases in tests.values() for item in cases[half % 2 :: 2] or cases]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    """Optimise the slow tests as users' programs are. Compiling is most of the others' time."""
    quick = not _is_slow(item)
    if jax.config.read("jax_disable_most_optimizations") != quick:
        jax.config.update("jax_disable_most_optimizations", quick)
        jax.clear_caches()  # they do not know of this setting
    if next(_tests_begun) % (_QUICK_TESTS_PER_CACHE if quick else _SLOW_TESTS_PER_CACHE) == 0:
        jax.clear_caches()


def _is_slow(item: pytest.Item) -> bool:
    return item.get_closest_marker("slow") is not None
