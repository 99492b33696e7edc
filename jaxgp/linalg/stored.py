"""Compiled programs that outlast the process, so that a built-in model is traced only once.

A program is known by its function, the structure and shapes of its arguments, JAX's settings and
the processor. Arguments that hold anyone else's classes or functions have no such name, since their
code may change, and are compiled as usual.
"""

import contextlib
import functools
import io
import os
import pickle
import platform
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import equinox as eqx
import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jaxgp.linalg import dispatch
from jaxgp.parameters import is_traced
from jaxgp.runtime import store
from jaxgp.runtime.native import CORES

_KEPT_IN_MEMORY = 256  # programs
_UNCHANGING = "builtins", "equinox", "jax", "jaxgp", "jaxlib", "numpy"  # whose code `store` watches
# Debugging needs JAX's own dispatch, and a program from JAX's own cache may not be saved again.
_RULING_OUT = "jax_disable_jit", "jax_debug_nans", "jax_debug_infs", "jax_compilation_cache_dir"

with jax.core.eval_context():
    _UNTRACED = get_opaque_trace_state()


class _Shape(NamedTuple):
    """What a program depends on in an array."""

    shape: tuple[int, ...]
    dtype: str
    weak: bool
    committed: bool


def stored_jit[Function: Callable[..., Any]](function: Function) -> Function:
    """`eqx.filter_jit`, whose programs for a lone CPU are kept on disk."""
    jitted = eqx.filter_jit(function)

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        if (
            store.is_enabled()
            and get_opaque_trace_state() == _UNTRACED
            and (settings := _settings())
        ):
            leaves, structure = jax.tree.flatten((arguments, options))
            described = tuple(map(_described, leaves))
            if None not in described:
                program = _program(function, structure, described, settings)
                if program.key is not None:
                    return program([leaf for leaf in leaves if eqx.is_array(leaf)])
        return jitted(*arguments, **options)

    return cast(Function, call)


def _settings() -> tuple | None:
    """Those of this thread; or None, if they rule a stored program out."""
    values, devices = jax.config.values, jax.devices()
    plain = (
        len(devices) == 1 and devices[0].platform == "cpu" and not any(map(values.get, _RULING_OUT))
    )
    if not (plain and jax.sharding.get_abstract_mesh().empty and dispatch.all_loaded()):
        return None
    return dispatch.lowerings_are_on(), repr(values)


def _described(leaf: Any) -> tuple | None:
    if not eqx.is_array(leaf):
        return type(leaf), leaf
    on_device = isinstance(leaf, jax.Array)
    if is_traced(leaf) or (on_device and isinstance(leaf.sharding, jax.NamedSharding)):
        return None
    weak, committed = (jax.typeof(leaf).weak_type, leaf.committed) if on_device else (False, False)
    return _Shape(leaf.shape, str(leaf.dtype), weak, committed)


class _Program:
    """One function for one kind of arguments. It is found or made at the first call."""

    def __init__(
        self, function: Callable, structure: Any, described: tuple, settings: tuple
    ) -> None:
        self.function, self.structure, self.described = function, structure, described
        name = function.__module__, function.__qualname__
        self.key = _as_key((name, structure, described, settings, _machine()))
        self.lock, self.parts = threading.Lock(), cast(Any, None)

    def __call__(self, arrays: list[Any]) -> Any:
        with self.lock:
            if self.parts is None:
                compiled, outline = self._found() or self._made(arrays)
                self.parts = compiled, *jax.tree.flatten(outline)
        compiled, static, structure = self.parts
        results = iter(compiled(*arrays))
        return structure.unflatten([next(results) if own is ... else own for own in static])

    def _found(self) -> Any:
        with contextlib.suppress(Exception):  # it rests on JAX's internals, and only saves time
            if (data := store.read(self.key or b"")) and (
                programs := dispatch.load("cpu.programs")
            ):
                return programs.loads(data)
        return None

    def _made(self, arrays: list[Any]) -> Any:
        outlines = []

        def on_arrays(*arrays: Any) -> list[Any]:
            own = iter(arrays)
            leaves = [next(own) if isinstance(x, _Shape) else x[1] for x in self.described]
            arguments, options = self.structure.unflatten(leaves)
            results, structure = jax.tree.flatten(self.function(*arguments, **options))
            # Equinox's structures do not survive pickling, though its modules do.
            outlines.append(
                jax.tree.unflatten(structure, [... if eqx.is_array(x) else x for x in results])
            )
            return [result for result in results if eqx.is_array(result)]

        on_arrays.__name__ = self.function.__name__
        compiled = jax.jit(on_arrays).lower(*arrays).compile()
        with contextlib.suppress(Exception):  # likewise
            if (programs := dispatch.load("cpu.programs")) and dispatch.all_loaded():
                store.write(self.key or b"", programs.dumps(compiled, outlines[0]))
        return compiled, outlines[0]


_program = functools.lru_cache(_KEPT_IN_MEMORY)(_Program)


class _KeyWriter(pickle.Pickler):
    def reducer_override(self, part: Any) -> Any:
        home = getattr(part, "__module__", None) or type(part).__module__
        if home.partition(".")[0] not in _UNCHANGING:
            raise pickle.PicklingError(home)
        return NotImplemented


def _as_key(description: object) -> bytes | None:
    with io.BytesIO() as file, contextlib.suppress(Exception):  # closures fail in several ways
        writer = _KeyWriter(file)
        writer.fast = True  # so that equal parts give equal bytes, whichever are the same object
        writer.dump(description)
        return file.getvalue()
    return None


@functools.cache
def _machine() -> tuple:
    """What else compilers and lowerings look at. A home folder may serve many kinds of machine."""
    variables = sorted(
        pair for pair in os.environ.items() if pair[0].startswith(("XLA_", "NUMBA_"))
    )
    features = sorted(np._core._multiarray_umath.__cpu_features__.items())  # type: ignore[attr-defined]
    return platform.machine(), features, CORES, variables
