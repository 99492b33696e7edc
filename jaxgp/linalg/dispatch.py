"""Choosing between a function's JAX definition and its lowerings.

The lowerings rest on experimental parts of JAX and on Numba's internals. Only this module
imports them, each when it is first needed, and the definition serves wherever one cannot load.
"""

import functools
import importlib
import os
import re
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, cast

import equinox as eqx
import jax

from jaxgp.linalg.varying import varying_alike, varying_like

# Its value is part of the key of every `jax.jit` cache.
_enabled = jax.make_user_context(os.environ.get("JAXGP_LOWERINGS") != "0")
_unloadable: set[str] = set()


def use_lowerings(enabled: bool) -> AbstractContextManager[None]:
    """A context in which the CPU loops and CUDA kernels are used, or else their JAX definitions.

    Results agree to rounding, and the definitions are several times slower. The choice holds in
    the calling thread, and functions already compiled by `jax.jit` follow it. To start a whole
    process with them off, set the environment variable `JAXGP_LOWERINGS=0`.

    Example:
        >>> import jaxgp as jg
        >>> X, y = [0.0, 1.0, 2.0], [0.3, -0.1, 0.4]
        >>> gp, plan = jg.GP(jg.kernels.Matern()), jg.Vecchia(neighbors=2).plan(X)
        >>> with jg.use_lowerings(False):
        ...     round(float(jg.log_likelihood(gp, plan, X, y)), 3)
        -2.879
    """
    if not isinstance(enabled, bool):
        raise TypeError(f"use_lowerings takes True or False, not {enabled!r}.")
    return _enabled(enabled)


def lowerings_are_on() -> bool:
    """What `use_lowerings` has chosen, in this thread."""
    return _enabled.value


def all_loaded() -> bool:
    """Whether every lowering that was asked for could be loaded."""
    return not _unloadable


@functools.cache
def load(name: str) -> ModuleType | None:
    """A module of `linalg.lowering`, or None if it cannot load. The first failure warns."""
    try:
        return importlib.import_module(f"jaxgp.linalg.lowering.{name}")
    except Exception as error:  # a changed internal can fail in any way
        first = not _unloadable
        _unloadable.add(name)
        if first:
            warnings.warn(
                f"jaxgp could not load its fast lowering {name!r} ({type(error).__name__}: "
                f"{error}), and is using plain JAX, which gives the same results more slowly. "
                "Upgrade jaxgp, or set JAXGP_LOWERINGS=0 to choose plain JAX.",
                RuntimeWarning,
                stacklevel=2,
            )
        return None


def with_lowerings[**Arguments, Result](
    defined: Callable[Arguments, Result],
    pullback: Callable[..., Any] | None = None,
    **lowerings: str,
) -> Callable[Arguments, Result]:
    """A function of pytrees that is `defined`, but may run as something faster.

    Args:
        defined: The function in plain JAX. It gives the shapes and the derivatives.
        pullback: If given, `pullback(active, frozen, cotangent)` serves reverse mode. It gets
            the arguments split by `eqx.partition`, and returns the gradient in `active`.
        **lowerings: For each platform, a function in its folder of `linalg.lowering` that takes
            the same arguments: `cpu="sets.forward"` is `lowering.cpu.sets.forward`.
    """
    forms = {
        platform: functools.partial(_lowered, f"{platform}.{name}", defined)
        for platform, name in lowerings.items()
    }

    def function(*arguments: Any) -> Result:
        arguments = varying_alike(arguments)
        primitive = load("primitive") if _enabled.value else None
        if primitive is None:
            return varying_like(defined(*arguments), arguments)  # type: ignore[call-arg]
        return primitive.call(defined, forms, pullback, arguments)

    # Jitted, so that repeated calls are traced and lowered once.
    return cast(Callable[Arguments, Result], eqx.filter_jit(function))


def cuda_kernels_in(function: Callable[..., Any], *arguments: object) -> set[str]:
    """The modules of `lowering.cuda` whose kernels a call would run on the default device."""
    program = eqx.filter_jit(function).lower(*arguments).as_text()  # type: ignore[attr-defined]
    return set(re.findall(r"\.entry jaxgp_([a-z]+)_", program))


def _lowered[Result](path: str, defined: Callable[..., Result], *arguments: object) -> Result:
    """This runs only when a program is being compiled for the lowering's platform."""
    module, _, name = path.rpartition(".")
    return getattr(loaded, name)(*arguments) if (loaded := load(module)) else defined(*arguments)
