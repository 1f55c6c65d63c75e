"""Stacking the matrices of one shape, so that each product is batched and split over the mesh."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from gsgd_optax.core import sharding
from gsgd_optax.core.trees import Tree
from gsgd_optax.matrix.roles import ParamRole

MAX_STACK_SIZE = 2**26  # Elements on one device: 256 MiB in float32.
_MIN_SHARED_KERNEL_PARTS = 4


class StackPlan(NamedTuple):
    """The leaves that form one stack of shape (matrix count, fan-in, fan-out)."""

    indices: tuple[int, ...]  # Into the tree's leaves.
    roles: tuple[ParamRole, ...]
    matrix_counts: tuple[int, ...]
    fan_in: int
    fan_out: int
    dtype: Any

    def select_leaves(self, leaves: Sequence[Any]) -> list[Any]:
        return [leaves[index] for index in self.indices]


def _get_mesh_axes(x: jax.Array) -> tuple[Any, tuple[Any, ...], int]:
    """The mesh of `x`, its axes outside `shard_map`, and the number of devices along them."""
    mesh = jax.typeof(x).sharding.mesh
    axes = tuple(name for name in mesh.axis_names if name not in mesh.manual_axes)
    return mesh, axes, math.prod(mesh.shape[name] for name in axes)


def plan_stacks(
    tree: Tree, roles: Tree, kinds: Sequence[str], *, is_stored: bool = False
) -> list[StackPlan]:
    """Group the leaves of these `kinds` by matrix shape, up to `MAX_STACK_SIZE` a device.

    With `is_stored` the plans lay out state, so they do not depend on the number of devices.
    """
    leaves, groups = jax.tree.leaves(tree), defaultdict(list)
    for index, (x, role) in enumerate(zip(leaves, jax.tree.leaves(roles), strict=True)):
        if role.kind in kinds and x.size:
            matrix_count, fan_in, fan_out = role.get_matrix_shape(x.shape)
            groups[fan_in, fan_out, x.dtype].append((index, role, matrix_count))
    plans = []
    for (fan_in, fan_out, dtype), members in groups.items():
        device_count = 1 if is_stored else _get_mesh_axes(leaves[members[0][0]])[2]
        capacity = device_count * max(MAX_STACK_SIZE // (fan_in * fan_out), 1)
        stack_count = min(math.ceil(sum(member[2] for member in members) / capacity), len(members))
        for chunk in np.array_split(range(len(members)), stack_count):
            indices, chunk_roles, counts = zip(*(members[i] for i in chunk), strict=True)
            plans.append(StackPlan(indices, chunk_roles, counts, fan_in, fan_out, dtype))
    return plans


def _get_axis_order(role: ParamRole, ndim: int) -> tuple[int, ...]:
    return role.get_batch_axes(ndim) + role.fan_in_axes + role.fan_out_axes


def stack_matrices(plan: StackPlan, leaves: Sequence[jax.Array]) -> jax.Array:
    """The stack, from the leaves that `plan` selects."""
    return jax.lax.concatenate(
        [
            jax.lax.reshape(x, (count, plan.fan_in, plan.fan_out), _get_axis_order(role, x.ndim))
            for x, role, count in zip(leaves, plan.roles, plan.matrix_counts, strict=True)
        ],
        0,
    )


def split_stack(stack: jax.Array, matrix_counts: tuple[int, ...]) -> Sequence[jax.Array]:
    """`jax.lax.split`, in a form whose consumers compile to one kernel for all the parts."""
    if len(matrix_counts) < _MIN_SHARED_KERNEL_PARTS or _get_mesh_axes(stack)[2] > 1:
        return jax.lax.split(stack, matrix_counts)
    # XLA compiles a constant offset into its kernel, at 25 ms a part. So each offset is read from
    # a table, at an index that XLA cannot prove to be zero.
    zero = jax.lax.optimization_barrier((jnp.sin(stack[0, 0, 0].real) > 2).astype(jnp.int32))
    read_slice = functools.partial(jax.lax.dynamic_slice_in_dim, allow_negative_indices=False)
    offsets = np.cumsum((0, *matrix_counts[:-1])).tolist()
    return [
        read_slice(stack, read_slice(np.array([offset, -1], np.int32), zero, 1).reshape(()), count)
        for offset, count in zip(offsets, matrix_counts, strict=True)
    ]


def unstack_matrices(plan: StackPlan, stack: jax.Array, templates: Sequence[Any]) -> list[Any]:
    """The inverse of `stack_matrices`, with the shapes of `templates`."""
    leaves, parts = [], split_stack(stack, plan.matrix_counts)
    for part, role, template in zip(parts, plan.roles, templates, strict=True):
        order = _get_axis_order(role, template.ndim)
        part = jax.lax.reshape(part, [template.shape[axis] for axis in order])
        leaves.append(jax.lax.transpose(part, tuple(np.argsort(order))))
    return leaves


def map_stack(function: Callable[..., Any], stack: jax.Array, *others: Tree) -> Tree:
    """`function(stack, *others)`, with each device computing its own matrices.

    All arrays, in and out, have the stack's first axis, along which `function` is independent.
    """
    matrix_count = len(stack)
    mesh, axes, device_count = _get_mesh_axes(stack)

    def map_local(*arguments: Any) -> Tree:
        batch_size = max(MAX_STACK_SIZE // arguments[0][0].size, 1)
        if len(arguments[0]) <= batch_size:
            return function(*arguments)
        single = jax.tree.map(lambda x: x[:, None], arguments)
        outputs = jax.lax.map(lambda x: function(*x), single, batch_size=batch_size)
        return jax.tree.map(lambda x: x[:, 0], outputs)

    if device_count == 1:
        return map_local(stack, *others)

    def map_global(*arguments: Any) -> Tree:
        padding = [(0, -matrix_count % device_count)]
        padded = jax.tree.map(lambda x: jnp.pad(x, padding + [(0, 0)] * (x.ndim - 1)), arguments)
        spec = PartitionSpec(axes)
        mapped = jax.shard_map(
            map_local, mesh=mesh, in_specs=spec, out_specs=spec, axis_names=set(axes)
        )
        return jax.tree.map(lambda x: x[:matrix_count], mapped(*padded))

    return jax.jit(map_global)(stack, *others)


def shard_stack_like(stacks: Tree, weight: jax.Array) -> Tree:
    """Split stacked state along its first axis that divides evenly, if `weight` is sharded.

    Under `jit`, only explicit axes show that it is.
    """
    _, axes, device_count = _get_mesh_axes(weight)
    is_traced = isinstance(weight, jax.core.Tracer)
    weight_sharding: Any = jax.typeof(weight).sharding if is_traced else weight.sharding
    if device_count == 1 or not any(weight_sharding.spec):
        return stacks

    def shard_array(x: jax.Array) -> jax.Array:
        even_axes = [axis for axis, length in enumerate(x.shape) if length % device_count == 0]
        spec = PartitionSpec(*[None] * even_axes[0], axes) if even_axes else PartitionSpec()
        apply_sharding = jax.sharding.reshard if is_traced else jax.device_put
        return apply_sharding(x, NamedSharding(weight_sharding.mesh, spec))

    return jax.tree.map(shard_array, stacks)


def map_matrices(
    function: Callable[..., jax.Array],
    plans: Sequence[StackPlan],
    tree: Tree,
    *other_trees: Tree,
    cache: dict[Any, Any],
    stacked_args: Sequence[Tree] | None = None,
) -> Tree:
    """Replace each stack of `tree` by `function(stack, *other stacks)`. Other leaves pass through.

    `stacked_args` has one more argument for each plan, which is stacked already. `cache` is the
    step's `stack_cache`: leaves that an earlier call returned are not stacked again, so consecutive
    stages pass one stack along, and the compiler drops the leaves in between.
    """

    def get_stack(plan: StackPlan, leaves: Sequence[jax.Array]) -> jax.Array:
        entry = cache.get((plan, *map(id, leaves)))
        return stack_matrices(plan, leaves) if entry is None else entry[0]

    leaves, structure = jax.tree.flatten(tree)
    leaf_lists = [list(leaves), *map(jax.tree.leaves, other_trees)]
    for plan_index, plan in enumerate(plans):

        def map_plan(_: Any, inputs: Any, extra: Any, plan: StackPlan = plan) -> list[Any]:
            stack = map_stack(function, *(get_stack(plan, x) for x in inputs), *extra)
            parts = unstack_matrices(plan, stack, inputs[0])
            outputs = list(map(sharding.match_sharding, parts, inputs[0]))
            cache[plan, *map(id, outputs)] = stack, outputs  # The reference keeps each id unique.
            return outputs

        inputs = [plan.select_leaves(leaf_list) for leaf_list in leaf_lists]
        extra = () if stacked_args is None else (stacked_args[plan_index],)
        outputs = sharding.with_auto_axes(map_plan, like=inputs[0])(inputs[0][0], inputs, extra)
        for index, output in zip(plan.indices, outputs, strict=True):
            leaves[index] = output
    return jax.tree.unflatten(structure, leaves)
