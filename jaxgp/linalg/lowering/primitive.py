"""A JAX primitive with one definition, and a faster lowering on some platforms.

`custom_jvp` would not do: JAX discards the rule inside a differentiated `scan`, and a
second derivative would then meet the lowering. `custom_vjp` would forbid forward mode.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.interpreters.ad import Zero, instantiate_zeros, is_undefined_primal

from jaxgp.linalg.varying import varying_like
from jaxgp.runtime.platforms import lowering_for

Function = Callable[..., Any]
Arrays = Sequence[Array]
Mask = Sequence[bool]  # which arguments have tangents
Axes = Sequence[int | None]
Forms = tuple[tuple[str, Function], ...]  # each platform's lowering

_PLATFORMS = "cpu", "cuda"

_call = Primitive("jaxgp_lowered")
_tangent = Primitive("jaxgp_tangent")  # the derivative of a call that has its own pullback


def call(
    defined: Function,
    lowerings: Mapping[str, Function],
    pullback: Function | None,
    arguments: tuple[object, ...],
) -> Any:
    """`defined(*arguments)`, as `linalg.dispatch.with_lowerings` describes it."""
    arrays, static = eqx.partition(arguments, eqx.is_array)
    flat, structure = jax.tree.flatten(arrays)

    def restored(flat: Arrays) -> tuple[object, ...]:
        return eqx.combine(jax.tree.unflatten(structure, flat), static)

    def on_leaves(form: Function, *flat: Array) -> Any:
        # Without the barrier, XLA folds closed-over data at compile time, slowly.
        return varying_like(form(*restored(jax.lax.optimization_barrier(flat))), flat)

    def flattened(form: Function) -> Function:
        return lambda *flat: jax.tree.leaves(on_leaves(form, *flat))

    program, shapes = jax.make_jaxpr(lambda: on_leaves(defined, *flat), return_shape=True)()
    results = jax.tree.structure(shapes)

    def flat_pullback(moving: Mask, flat: Arrays, cotangents: Arrays) -> Arrays:
        assert pullback is not None
        active, frozen = eqx.partition(list(flat), list(moving))
        split = jax.tree.unflatten(structure, active), restored(frozen)
        return jax.tree.leaves(pullback(*split, jax.tree.unflatten(results, cotangents)))

    outputs = _call.bind(
        *flat,
        defined=flattened(defined),
        lowerings=tuple((platform, flattened(form)) for platform, form in lowerings.items()),
        pullback=pullback and flat_pullback,
        avals=tuple(aval.update(weak_type=False) for aval in program.out_avals),
    )
    return jax.tree.unflatten(results, outputs)


def _defined(*flat: Array, defined: Function, **_: object) -> Arrays:
    return defined(*flat)


def _lowered(
    platform: str, *flat: Array, defined: Function, lowerings: Forms, **_: object
) -> Arrays:
    with lowering_for(platform):
        return dict(lowerings).get(platform, defined)(*flat)


def _rule(platform: str, context: Any, *operands: Any, **params: Any) -> Any:
    # An exported program may run where neither Python nor this package is.
    exported = context.module_context.lowering_parameters.for_export
    form = _defined if exported else functools.partial(_lowered, platform)
    return mlir.lower_fun(form, multiple_results=True)(context, *operands, **params)


def _jvp_of(
    defined: Function, moving: Mask, primals: Arrays, tangents: Arrays
) -> tuple[Arrays, Arrays]:
    """Forward mode in the `moving` arguments, whose tangents alone are given."""
    active, frozen = eqx.partition(list(primals), list(moving))
    direction = jax.tree.unflatten(jax.tree.structure(active), tangents)
    return jax.jvp(lambda own: defined(*eqx.combine(own, frozen)), (active,), (direction,))


def _jvp(
    primitive: Primitive, primals: Arrays, tangents: Arrays, **params: Any
) -> tuple[Arrays, Arrays]:
    moving = tuple(not isinstance(tangent, Zero) for tangent in tangents)
    tangents = list(itertools.compress(tangents, moving))
    if primitive is _tangent or params["pullback"] is None:
        return _jvp_of(params["defined"], moving, primals, tangents)

    def linear(*flat: Array) -> Arrays:
        return _jvp_of(params["defined"], moving, flat[: len(moving)], flat[len(moving) :])[1]

    pullback = functools.partial(params["pullback"], moving)
    changes = _tangent.bind(
        *primals,
        *tangents,
        defined=linear,
        pullback=pullback,
        avals=params["avals"],
        arguments=len(moving),
    )
    return _call.bind(*primals, **params), changes


def _transpose(
    cotangents: Arrays, *flat: Array, pullback: Function, arguments: int, **_: object
) -> list[Array | None]:
    gradients = pullback(flat[:arguments], [instantiate_zeros(part) for part in cotangents])
    pairs = zip(gradients, flat[arguments:], strict=True)
    return [*[None] * arguments, *(g if is_undefined_primal(x) else None for g, x in pairs)]


def _transpose_linear(
    cotangents: Arrays, *flat: Any, defined: Function, **_: object
) -> list[Array | None]:
    """For a call that is itself linear in some arguments, and was applied to tangents."""
    unknown = [is_undefined_primal(x) for x in flat]
    cotangents = [instantiate_zeros(part) for part in cotangents]
    zeros = [jnp.zeros(x.aval.shape, x.aval.dtype) for x in itertools.compress(flat, unknown)]

    def linear(*own: Array) -> Arrays:
        values = iter(own)
        return defined(
            *(next(values) if gone else x for x, gone in zip(flat, unknown, strict=True))
        )

    gradients = iter(jax.vjp(linear, *varying_like(zeros, cotangents))[1](cotangents))
    return [next(gradients) if gone else None for gone in unknown]


def _stacked(aval: ShapedArray, size: int) -> ShapedArray:
    spec = jax.P(None, *aval.sharding.spec)
    return aval.update(shape=(size, *aval.shape), sharding=aval.sharding.update(spec=spec))


def _batch_call(
    flat: Arrays,
    axes: Axes,
    *,
    defined: Function,
    lowerings: Forms,
    pullback: Function | None,
    avals: Sequence[ShapedArray],
) -> tuple[Arrays, Axes]:
    size = next(x.shape[axis] for x, axis in zip(flat, axes, strict=True) if axis is not None)

    def batched_pullback(moving: Mask, flat: Arrays, cotangents: Arrays) -> Arrays:
        assert pullback is not None
        gradients = jax.vmap(functools.partial(pullback, moving), (list(axes), 0))(
            list(flat), cotangents
        )
        return [
            gradient.sum(axis=0) if axis is None else jnp.moveaxis(gradient, 0, axis)
            for gradient, axis in zip(gradients, itertools.compress(axes, moving), strict=True)
        ]

    outputs = _call.bind(
        *flat,
        defined=jax.vmap(defined, tuple(axes)),
        lowerings=tuple((platform, jax.vmap(form, tuple(axes))) for platform, form in lowerings),
        pullback=pullback and batched_pullback,
        avals=tuple(_stacked(aval, size) for aval in avals),
    )
    return outputs, [0] * len(avals)


def _batch_tangent(
    flat: Arrays, axes: Axes, *, defined: Function, avals: Sequence[ShapedArray], **_: object
) -> tuple[Arrays, Axes]:
    return jax.vmap(defined, tuple(axes))(*flat), [0] * len(avals)


for _primitive, _batch in ((_call, _batch_call), (_tangent, _batch_tangent)):
    _primitive.multiple_results = True
    _primitive.def_impl(_defined)
    _primitive.def_abstract_eval(lambda *_, avals, **__: avals)
    mlir.register_lowering(_primitive, mlir.lower_fun(_defined, multiple_results=True))
    ad.primitive_jvps[_primitive] = functools.partial(_jvp, _primitive)
    batching.primitive_batchers[_primitive] = _batch
for _platform in _PLATFORMS:
    mlir.register_lowering(_call, functools.partial(_rule, _platform), platform=_platform)
ad.primitive_transposes[_tangent] = _transpose
ad.primitive_transposes[_call] = _transpose_linear
