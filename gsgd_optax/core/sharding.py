"""Preserving the sharding of state and updates."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.interpreters import ad, batching, mlir
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from gsgd_optax.core.trees import Tree, cast_to_context_mesh, format_path, index_by_path, is_key


@functools.partial(jax.jit, static_argnames="dtype")
def full_like(leaf: jax.Array, value: Any, dtype: Any) -> jax.Array:
    """A constant array sharded like `leaf`."""
    # jnp.full_like does not read its argument, so under jit the result would be replicated.
    return _share_sharding(jnp.asarray(value, dtype), jnp.real(leaf))


def zeros_like(tree: Tree) -> Tree:
    """Zeros with the sharding of each leaf, also under `jit`."""
    return jax.tree.map(lambda leaf: full_like(leaf, 0, leaf.dtype), tree)


def replicate_on_mesh(state: Tree, params: Tree) -> Tree:
    """Replicate what is not yet on the weights' mesh, as the first step would."""
    concrete = (x for x in jax.tree.leaves(params) if _is_concrete(x))
    meshes = (x.sharding.mesh for x in concrete if isinstance(x.sharding, NamedSharding))
    mesh = next(meshes, None)
    if mesh is None:
        return state
    replicated = NamedSharding(mesh, PartitionSpec())
    return jax.tree.map(
        lambda x: jax.device_put(x, replicated) if _is_concrete(x) and not x.committed else x, state
    )


def match_sharding(new: Any, old: Any) -> Any:
    """`new` with the sharding of `old`, whatever it was computed from."""
    if new is None or not isinstance(old, jax.Array) or old.ndim == 0 or is_key(old):
        return new
    sharding = jax.typeof(old).sharding
    if sharding.mesh.size <= 1:
        return new
    if _is_concrete(new) and _is_concrete(old):
        return jax.device_put(new, old.sharding)
    if sharding.mesh.explicit_axes:
        new = jax.sharding.reshard(new, sharding)
    if sharding.mesh.auto_axes:
        new = _share_sharding(_barrier.bind(new, direction="BACKWARD"), old)
    return new


def _share_sharding(x: jax.Array, template: jax.Array) -> jax.Array:
    """`x`, from a select that ties it to `template` until XLA has partitioned both.

    JAX's shard_alike would tie together all arrays of one shape, as its lowering is cached with the
    group's id. The barrier keeps the partitioner from folding the select before it propagates.
    """
    has_auto_axes = jax.typeof(template).sharding.mesh.auto_axes
    is_template = _barrier.bind(False, direction="NONE") if has_auto_axes else False
    return jnp.where(is_template, template.astype(x.dtype), x)


def fix_sharding(x: jax.Array) -> jax.Array:
    """Keep the consumers of `x` from changing its sharding, on automatic axes."""
    return _barrier.bind(x, direction="FORWARD")


def copy_sharding(x: jax.Array, template: jax.Array) -> jax.Array:
    """`match_sharding` on automatic axes, where neither array may take the other's sharding."""
    if jax.typeof(template).sharding.mesh.size <= 1 or _is_concrete(x):
        return match_sharding(x, template)
    return fix_sharding(_share_sharding(_barrier.bind(x, direction="NONE"), fix_sharding(template)))


def get_mesh(tree: Tree) -> Any:
    """The abstract mesh of the arrays of `tree`, which is empty on one device."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree))
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.AbstractMesh((), ()))


def make_axes_auto(mesh: Any) -> Any:
    types = tuple(AxisType.Auto if x == AxisType.Explicit else x for x in mesh.axis_types)
    return mesh.update(axis_types=types) if mesh.explicit_axes else mesh


def use_auto_axes(tree: Tree) -> Any:
    """A context with no explicit axes. Arrays enter it through `trees.cast_to_context_mesh`."""
    mesh = get_mesh(tree)
    if not mesh.explicit_axes:
        return contextlib.nullcontext()
    return jax.sharding.use_abstract_mesh(make_axes_auto(mesh))


def cast_to_mesh_of(tree: Tree, like: Tree, mesh: Any = None) -> Tree:
    """Leave `use_auto_axes`: give each array the explicit sharding that it has in `like`."""
    mesh = get_mesh(like) if mesh is None else mesh
    if not mesh.explicit_axes:
        return tree
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.tree.map(
            lambda x, y: jax.sharding.reshard(x, jax.typeof(y).sharding.spec), tree, like
        )


def with_auto_axes(function: Callable[..., Any], like: Tree) -> Callable[..., Any]:
    """Let the compiler partition a function that explicit sharding rules would find ambiguous.

    The result is sharded `like` the tree given, and the arguments tell the mesh.
    """

    def run_partitioned(*args: Any) -> Any:
        mesh = get_mesh(args)
        with use_auto_axes(args):
            result = function(*cast_to_context_mesh(args))
        return cast_to_mesh_of(result, like, mesh)

    return run_partitioned


def require_whole_arrays(name: str, tree: Tree) -> None:
    """Raise if `tree` holds the per-device shards of `shard_map`, which `name` cannot combine."""
    for path, leaf in index_by_path(tree).items():
        if axes := jax.typeof(leaf).manual_axis_type.varying:
            raise ValueError(
                f"{name} needs each array whole, but {format_path(path)} varies over the shard_map "
                f"axes {sorted(map(str, axes))}. Call update outside shard_map, under jit with "
                "sharded weights, or average the gradients with jax.lax.pmean first."
            )


def _is_concrete(x: Any) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)


def _lower_barrier(_: Any, x: Any, direction: str) -> list[Any]:
    if not jax.config.values["jax_use_shardy_partitioner"]:
        return [x]  # The GSPMD partitioner has no such operation.
    value = getattr(sdy.PropagationDirection, direction)
    return [sdy.propagation_barrier(x, ir.IntegerAttr.get(ir.IntegerType.get_signless(32), value))]


# The partitioner reads "replicated" as "no preference", so sharded state would spread its sharding
# to replicated weights. This identity lets a sharding flow only in `direction`.
_barrier = Primitive("gsgd_sharding_barrier")
_barrier.def_impl(lambda x, direction: x)
_barrier.def_abstract_eval(lambda x, direction: x)
ad.deflinear2(_barrier, lambda cotangent, _, direction: [cotangent])
batching.defvectorized(_barrier)
mlir.register_lowering(_barrier, _lower_barrier)
