"""A JAX primitive with one definition, and a faster lowering on a CPU.

`custom_jvp` would not do: JAX discards the rule inside a differentiated `scan`, and a
second derivative would then meet the lowering.
"""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_primitive = Primitive("jaxgp_lowered")
_primitive.multiple_results = True


def with_cpu_lowering(defined: Callable[..., Any], lowered: Callable[..., Any]) -> Any:
    """A function of pytrees that runs `lowered` on a CPU, and is `defined` in all else."""

    def function(*arguments: Any) -> Any:
        arrays, static = eqx.partition(arguments, eqx.is_array)
        flat, structure = jax.tree.flatten(arrays)

        def restored(implementation: Callable[..., Any], *flat: Any) -> Any:
            return implementation(*eqx.combine(jax.tree.unflatten(structure, flat), static))

        def flattened(implementation: Callable[..., Any]) -> Callable[..., Any]:
            # Without the barrier, XLA folds closed-over data at compile time, slowly.
            barrier = jax.lax.optimization_barrier
            return lambda *flat: jax.tree.leaves(restored(implementation, *barrier(flat)))

        shapes, results = jax.tree.flatten(
            jax.eval_shape(functools.partial(restored, defined), *flat)
        )
        avals = tuple(jax.core.ShapedArray(shape.shape, shape.dtype) for shape in shapes)
        forms = {"defined": flattened(defined), "lowered": flattened(lowered)}
        return jax.tree.unflatten(results, _primitive.bind(*flat, **forms, avals=avals))

    return function


def _defined(*flat: Any, defined: Any, **_: Any) -> Any:
    return defined(*flat)


def _lowered(*flat: Any, lowered: Any, **_: Any) -> Any:
    return lowered(*flat)


def _jvp(primals: Any, tangents: Any, *, defined: Any, **_: Any) -> Any:
    tangents = [None if isinstance(tangent, ad.Zero) else tangent for tangent in tangents]
    moving, still = eqx.partition(list(primals), [tangent is not None for tangent in tangents])
    return jax.jvp(lambda own: defined(*eqx.combine(own, still)), (moving,), (tangents,))


def _batch(flat: Any, axes: Any, *, avals: Any, **forms: Any) -> Any:
    size = next(x.shape[axis] for x, axis in zip(flat, axes, strict=True) if axis is not None)
    forms = {name: jax.vmap(form, tuple(axes)) for name, form in forms.items()}
    avals = tuple(aval.update(shape=(size, *aval.shape)) for aval in avals)
    return _primitive.bind(*flat, **forms, avals=avals), [0] * len(avals)


_primitive.def_impl(_defined)
_primitive.def_abstract_eval(lambda *_, avals, **__: avals)
mlir.register_lowering(_primitive, mlir.lower_fun(_defined, multiple_results=True))
mlir.register_lowering(_primitive, mlir.lower_fun(_lowered, multiple_results=True), platform="cpu")
ad.primitive_jvps[_primitive] = _jvp
batching.primitive_batchers[_primitive] = _batch
