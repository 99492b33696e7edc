"""Compilation, threads and signals for the loops that run outside XLA."""

import contextlib
import functools
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, cast

# The cores that the process may use, unless Numba is told of fewer.
_usable_cores = getattr(os, "process_cpu_count", os.cpu_count)
CORES = int(os.environ.get("NUMBA_NUM_THREADS") or _usable_cores() or 1)
_SMALL_FOR_BLAS = 1024  # rows; threads gain little here, and spin against each other on busy cores


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """The threads of one process: a forked child has none of its parent's.

    Numba's own fallback pool aborts when two threads call it at once.
    """
    return ThreadPoolExecutor(CORES, thread_name_prefix="jaxgp")


def _start[Result](work: Callable[..., Result], *arguments: int) -> Callable[[], Result]:
    """Begin work on another thread, and return a function that gives its result."""
    try:
        return _pool(os.getpid()).submit(work, *arguments).result
    except RuntimeError:  # pools take no work once the main thread has ended
        return functools.partial(work, *arguments)


class _Loop:
    """A Numba function that imports Numba only when it is called, or compiled into another."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.py_func = function
        functools.update_wrapper(self, function)

    @functools.cached_property
    def dispatcher(self) -> Any:
        import numba

        jit = functools.partial(numba.njit, nogil=True, error_model="numpy")
        try:
            return jit(cache=True)(self.py_func)
        except RuntimeError:  # there is no folder that Numba may write in
            return jit()(self.py_func)

    @property
    def _numba_type_(self) -> Any:
        return self.dispatcher._numba_type_

    def __call__(self, *arguments: Any) -> Any:
        return self.dispatcher(*arguments)

    def __reduce__(self) -> str:
        return self.py_func.__qualname__


def compiled[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile with Numba on first use, cache on disk if possible, and run without the GIL."""
    return cast(Function, _Loop(function))


def blas_threads_for(rows: int) -> AbstractContextManager[object]:
    """A context with one BLAS thread, if matrices of this order are too small for more."""
    return _blas().limit(limits=1) if rows <= _SMALL_FOR_BLAS else contextlib.nullcontext()


@functools.cache
def _blas() -> Any:
    import scipy.linalg  # noqa: F401  (whose BLAS JAX calls, and must be loaded to be found)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def in_background(work: Callable[[], object]) -> None:
    """Start work whose only effect is to fill a cache."""
    _start(work)


def in_parallel[Result](work: Callable[[int, int], Result], count: int, grain: int) -> list[Result]:
    """Call `work(start, stop)` on even shares of `range(count)`, each at least `grain` long."""
    shares = max(1, min(CORES, count // grain))
    edges = [count * share // shares for share in range(shares + 1)]
    others = [_start(work, *edges[share : share + 2]) for share in range(1, shares)]
    return [work(0, edges[1]), *(other() for other in others)]


@contextlib.contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Hold Ctrl-C until the block ends. Inside a callback, XLA would turn it into another error."""
    handler, received = signal.getsignal(signal.SIGINT), []
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    signal.signal(signal.SIGINT, lambda *arguments: received.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            handler(*received[0])
