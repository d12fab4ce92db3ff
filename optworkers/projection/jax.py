"""`project` for JAX, under `jit`, `vmap` and both modes of differentiation. Needs the extra `jax`.

The projection and the products with its Jacobian are three primitives that call the kernels back.
The products are linear and each other's transpose, which gives derivatives of every order.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from optworkers._util.lazy import needs_extra

with needs_extra("jax", "The JAX layer"):
    import jax
    import jax.numpy as jnp
    from jax.experimental.buffer_callback import buffer_callback
    from jax.extend.core import Primitive
    from jax.interpreters import ad, batching, mlir

from optworkers.errors import InputError
from optworkers.io.frames import as_doubles
from optworkers.projection import operators
from optworkers.projection.limits import Library, gather_limits, gather_weights, with_weights
from optworkers.projection.projector import Method, OnInfeasible, projector_for
from optworkers.projection.row_order import RowOrder
from optworkers.projection.tree import Tree

Columns = list[tuple[int, Any]]  # the width and the type of each result


def project(
    y: Any,
    tree: Tree,
    total: Any = None,
    method: Method = "greedy",
    *,
    low: Any = None,
    high: Any = None,
    weights: Any = None,
    group_columns: bool = False,
    round: bool = False,
    on_infeasible: OnInfeasible = "raise",
) -> jax.Array:
    """The allocation of `optworkers.projection.project`, which takes the same arguments.

    It is differentiable by `y`, `total`, `low`, `high` and numeric `weights`. Under `jit` the
    others must be static. Proposals of less than single precision get float32 results.
    """
    projector = projector_for(tree, method, group_columns, round, on_infeasible)
    y, total, low, high, weights = RowOrder().of_call(y, total, low, high, weights)
    y = y if isinstance(y, jax.Array) else jnp.asarray(_as_floats(y, "y", projector.proposal_names))
    if jnp.iscomplexobj(y):
        raise InputError(f"`y` must be an array of real numbers: not {y.dtype}")
    y = y.astype(jnp.promote_types(y.dtype, jnp.float32))
    projector.check_shape(y.shape)
    limits, ranged = gather_limits(_JAX, tree, y.shape[:-1], total, low, high)
    limits = jnp.broadcast_to(limits, (*y.shape[:-1], limits.shape[-1]))
    if weights is not None:
        weights = gather_weights(_JAX, tree, y.shape[:-1], weights)
        limits = with_weights(jnp, _add_at, tree, tree.ancestry(), y, limits, weights)
    options = {"ranged": ranged, "proportional": isinstance(weights, str)}
    result, _ = _solve.bind(
        *_varying_alike(y, limits), text=operators.to_text(projector), **options
    )
    return result[..., -projector.leaves :]


def _varying_alike(*arrays: Any) -> list[Any]:
    """Under `shard_map`, a primitive's operands must differ along the same axes of the mesh."""
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    missing = [tuple(frozenset().union(*varying) - own) for own in varying]
    pairs = zip(arrays, missing, strict=True)
    return [jax.lax.pcast(array, axes, to="varying") if axes else array for array, axes in pairs]


def _add_at(values: Any, columns: Any, width: int) -> Any:
    return jnp.zeros((*values.shape[:-1], width), values.dtype).at[..., columns].add(values)


def _as_floats(values: Any, argument: str, names: Any = None) -> Any:
    """In JAX's widest type, which is float32 unless `jax_enable_x64` is set."""
    if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(values)):
        is_single = getattr(values, "dtype", None) == np.float32 and argument == "y"
        return as_doubles(values, argument, names).astype(np.float32 if is_single else _widest())
    return jnp.asarray(values, _widest())


def _widest() -> Any:
    return jax.dtypes.canonicalize_dtype(float)


_JAX = Library.of(jnp, jax.Array, _as_floats)


def _primitive(
    name: str, function: Callable[..., Any], columns: Callable[..., Columns]
) -> Primitive:
    """A primitive over arrays that share their leading axes, from a function on NumPy arrays."""
    primitive = Primitive(f"optworkers_{name}")
    primitive.multiple_results = True

    def on_host(*arrays: Any, **constants: Any) -> list[Any]:
        found = function(*map(np.asarray, arrays), **constants)
        return list(found) if isinstance(found, tuple) else [found]

    def abstract(*arrays: Any, **constants: Any) -> list[Any]:
        batch, results = arrays[0].shape[:-1], columns(*arrays, **constants)
        return [
            arrays[0].update(shape=(*batch, width), dtype=np.dtype(dtype), weak_type=False)
            for width, dtype in results
        ]

    def eagerly(*arrays: Any, **constants: Any) -> list[Any]:
        copies = map(np.array, arrays)  # for read-only views, numba would compile the kernels again
        return [jnp.array(result) for result in on_host(*copies, **constants)]

    def compiled(is_cpu: bool, *arrays: Any, **constants: Any) -> Any:
        def copied(*inputs: Any) -> list[Any]:
            pairs = zip(on_host(*inputs, **constants), shapes, strict=True)
            return [result.astype(shape.dtype, copy=False) for result, shape in pairs]

        def in_place(context: Any, outputs: list[Any], *inputs: Any) -> None:
            for output, result in zip(outputs, on_host(*inputs, **constants), strict=True):
                np.asarray(output)[...] = result

        shapes = abstract(*arrays, **constants)
        if is_cpu:
            return buffer_callback(in_place, shapes)(*arrays)
        return jax.pure_callback(copied, shapes, *arrays)

    def batched(arrays: Any, axes: Any, **constants: Any) -> tuple[Any, list[int]]:
        pairs = list(zip(arrays, axes, strict=True))
        size = next(array.shape[axis] for array, axis in pairs if axis is not None)
        results = primitive.bind(
            *(batching.bdim_at_front(*pair, size) for pair in pairs), **constants
        )
        return results, [0] * len(results)

    primitive.def_impl(eagerly)
    primitive.def_abstract_eval(abstract)
    mlir.register_lowering(primitive, mlir.lower_fun(partial(compiled, False)))
    mlir.register_lowering(primitive, mlir.lower_fun(partial(compiled, True)), "cpu")
    batching.primitive_batchers[primitive] = batched
    return primitive


def _solve_columns(y: Any, limits: Any, *, text: str, **_: bool) -> Columns:
    nodes = len(operators.from_text(text).tree.names)
    return [(operators.result_width(limits, text), y.dtype), (nodes, np.uint8)]


def _push_columns(codes: Any, y: Any, limits: Any, *weights: Any, text: str) -> Columns:
    return [(operators.result_width(limits, text), y.dtype)]


def _pull_columns(codes: Any, upstream: Any, *weights: Any, text: str, limit_count: int) -> Columns:
    return [(operators.from_text(text).width, upstream.dtype), (limit_count, _widest())]


# The products' last operand, the weights, is there only if there are any.
_solve = _primitive("project", operators.solve, _solve_columns)
_push = _primitive("jvp", operators.push_forward, _push_columns)
_pull = _primitive("vjp", operators.pull_back, _pull_columns)


def _solve_jvp(primals: Any, tangents: Any, *, text: str, **options: bool) -> tuple[Any, Any]:
    result, codes = _solve.bind(*primals, text=text, **options)
    (y, limits), weights = map(ad.instantiate_zeros, tangents), []
    if operators.is_weighted(limits, nodes := codes.shape[-1]):
        weights = [primals[1][..., -nodes:]]
        limits = operators.as_pushes(jnp.concatenate, codes, result, limits)
    (tangent,) = _push.bind(codes, y, limits, *weights, text=text)
    return [result, codes], [tangent, ad.Zero(jax.typeof(codes).to_tangent_aval())]


def _push_jvp(primals: Any, tangents: Any, *, text: str) -> Any:
    (result,), (codes, _, _, *weights) = _push.bind(*primals, text=text), primals
    y, limits, *change = map(ad.instantiate_zeros, tangents[1:])
    if weights:
        limits = operators.pushed_limits(jnp.concatenate, codes, limits, result, *change)
    return [result], _push.bind(codes, y, limits, *weights, text=text)


def _pull_jvp(primals: Any, tangents: Any, **constants: Any) -> Any:
    gradients, (codes, _, *weights) = _pull.bind(*primals, **constants), primals
    upstream, *change = map(ad.instantiate_zeros, tangents[1:])
    if weights:
        pushed = operators.pushed_upstream(jnp.concatenate, codes, upstream, gradients[1], *change)
        upstream = pushed.astype(upstream.dtype)
    return gradients, _pull.bind(codes, upstream, *weights, **constants)


def _push_transpose(
    cotangents: Any, codes: Any, y: Any, limits: Any, *weights: Any, text: str
) -> Any:
    count = (limits.aval if ad.is_undefined_primal(limits) else limits).shape[-1]
    count = count if weights or ad.is_undefined_primal(limits) else 1
    upstream = ad.instantiate_zeros(*cotangents)
    gradients = _pull.bind(codes, upstream, *weights, text=text, limit_count=count)
    pairs = zip(gradients, (y, limits), strict=True)
    found = (gradient if ad.is_undefined_primal(own) else None for gradient, own in pairs)
    return None, *found, *[None] * len(weights)


def _pull_transpose(
    cotangents: Any, codes: Any, _: Any, *weights: Any, text: str, limit_count: int
) -> Any:
    found = _push.bind(codes, *map(ad.instantiate_zeros, cotangents), *weights, text=text)
    return None, *found, *[None] * len(weights)


ad.primitive_jvps.update({_solve: _solve_jvp, _push: _push_jvp, _pull: _pull_jvp})
ad.primitive_transposes.update({_push: _push_transpose, _pull: _pull_transpose})
