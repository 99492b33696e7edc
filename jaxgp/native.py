"""Compilation and threads for the loops that run outside XLA."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])
Result = TypeVar("Result")

# Numba counts the cores that the process may use, and honours NUMBA_NUM_THREADS.
CORES: int = numba.config.NUMBA_NUM_THREADS

# Numba's own fallback pool aborts when two threads call it at once.
_POOL = ThreadPoolExecutor(CORES, thread_name_prefix="jaxgp")


def compiled(function: Function) -> Function:
    """Compile with Numba on first use, cache on disk, and run without the GIL."""
    return cast(Function, numba.njit(cache=True, nogil=True, error_model="numpy")(function))


def in_parallel(work: Callable[[int, int], Result], count: int, grain: int) -> list[Result]:
    """Call `work(start, stop)` on even shares of `range(count)`, each at least `grain` long."""
    shares = max(1, min(CORES, count // grain))
    edges = [count * share // shares for share in range(shares + 1)]
    others = [_POOL.submit(work, *edges[share : share + 2]) for share in range(1, shares)]
    return [work(0, edges[1]), *(other.result() for other in others)]
