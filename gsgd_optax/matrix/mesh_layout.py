"""Where each device's matrices are, and the moves between the weights' sharding and that layout.

XLA replicates an array whose sharding changes along several mesh axes at once. So a stack moves one
mesh axis at a time, which is one all-to-all wherever that axis was.
"""

import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec

from gsgd_optax.core import sharding, trees
from gsgd_optax.core.trees import Tree
from gsgd_optax.matrix.stack_plan import StackPlan

_ANY = PartitionSpec.UNCONSTRAINED
_TENSOR_AXIS_NAME = re.compile(r"tensor|model|tp|mp")
_BATCH_AXIS_NAME = re.compile(r"experts?|ep|stages?|pipe(line)?|pp|layers?")


class MeshLayout(NamedTuple):
    """The mesh axes that split a stack's matrices among them, and those that split each matrix."""

    mesh: Any
    batch_axes: tuple[Any, ...]  # The first `count_axes`, which may split the leaves' batch axes.
    count_axes: tuple[Any, ...]
    side_axes: tuple[Any, ...]

    def count_devices(self, axes: Sequence[Any]) -> int:
        return math.prod(self.mesh.shape[name] for name in axes)

    def constrain_array(self, x: jax.Array, *spec: Any) -> jax.Array:
        return jax.lax.with_sharding_constraint(x, NamedSharding(self.mesh, PartitionSpec(*spec)))

    def get_spec(self, shape: tuple[int, ...], moved_count: int | None = None) -> PartitionSpec:
        """The spec of a stack, or of its state, once that many `count_axes` split its first axis.

        Each other mesh axis splits the longest side that it divides.
        """
        moved = self.count_axes[:moved_count]
        sides: dict[int, list[Any]] = {axis: [] for axis in range(1, len(shape))}
        for name in self.side_axes + self.count_axes[::-1]:
            for axis in sorted(sides, key=lambda axis: -shape[axis]):
                if (
                    name not in moved
                    and shape[axis] % self.count_devices([*sides[axis], name]) == 0
                ):
                    sides[axis].append(name)
                    break
        return PartitionSpec(moved, *map(tuple, sides.values()))

    def constrain_stack(self, x: jax.Array) -> jax.Array:
        return sharding.fix_sharding(self.constrain_array(x, *self.get_spec(x.shape)))

    def get_padded_count(self, count: int) -> int:
        """Only equal shares move without being replicated, or can be stored."""
        return count + -count % self.count_devices(self.count_axes)

    def get_stored_spec(self, shape: tuple[int, ...]) -> PartitionSpec:
        return self.get_spec(shape, None if self.get_padded_count(shape[0]) == shape[0] else 0)


def choose_layout(plan: StackPlan, arrays: Tree) -> MeshLayout | None:
    """The layout with the least work for the busiest device, or None on one device."""
    mesh = sharding.make_axes_auto(sharding.get_mesh(arrays))
    # Minor axes first, since only the last of the axes that share a dimension can leave it.
    axes = [name for name in reversed(mesh.auto_axes) if mesh.shape[name] > 1]
    if not axes:
        return None
    batch_axes = tuple(x for x in axes if plan.batch_shape and _BATCH_AXIS_NAME.fullmatch(str(x)))
    axes = [name for name in axes if name not in batch_axes]
    count, short_side, long_side = plan.shape[0], *sorted(plan.shape[1:])

    def estimate_work(layout: MeshLayout) -> float:
        # The devices that share a matrix each hold its whole Gram matrix, and add theirs up.
        share_count = layout.count_devices(layout.side_axes)
        work = long_side / share_count + short_side * (1.5 if share_count == 1 else 3)
        return math.ceil(count / layout.count_devices(layout.count_axes)) * work

    # An axis can stay behind only if no later one shares its dimension, as with tensor parallelism.
    orders = axes, [name for name in axes if not _TENSOR_AXIS_NAME.fullmatch(str(name))]
    subsets = (tuple(order[:n]) for order in orders for n in range(len(order), -1, -1))
    layouts = (
        MeshLayout(mesh, batch_axes, batch_axes + x, tuple(name for name in axes if name not in x))
        for x in subsets
    )
    return min(layouts, key=estimate_work)


def call_rounded(function: Callable[..., Any], dtype: Any, *operands: Any) -> Any:
    """Call `function(*operands)`. A GPU or TPU first rounds float32 operands to `dtype`, if set."""
    if dtype is None or any(x.dtype != jnp.float32 for x in jax.tree.leaves(operands)):
        return function(*operands)

    def call_in_dtype(*operands: Any) -> Any:
        return optax.tree.cast(function(*optax.tree.cast(operands, dtype)), jnp.float32)

    return jax.lax.platform_dependent(*operands, cpu=function, default=call_in_dtype)


def _resize_stack(x: jax.Array, count: int) -> jax.Array:
    """Drop the last matrices, or add ones of zeros."""
    padding = [(0, count - len(x))] + [(0, 0)] * (x.ndim - 1)
    return x[:count] if count <= len(x) else jnp.pad(x, padding)


def _move_array(layout: MeshLayout, plan: StackPlan, x: jax.Array, is_loading: bool) -> jax.Array:
    count, padded_count = len(x), layout.get_padded_count(len(x))
    steps = [None] if count == padded_count else range(len(layout.count_axes) + 1)
    specs = [layout.get_spec(x.shape, step) for step in steps]
    if x.shape != plan.shape and all(layout.get_spec(plan.shape)[1:]):
        specs.append(PartitionSpec(layout.count_axes))  # No split fits both of a matrix's.
    specs = specs if is_loading else specs[::-1]
    x = _resize_stack(layout.constrain_array(x, *specs[0]), padded_count)
    for spec in specs:
        x = layout.constrain_array(x, *spec)
    return sharding.fix_sharding(layout.constrain_array(_resize_stack(x, count), *specs[-1]))


def move_state(plan: StackPlan, state: Tree, *, is_loading: bool) -> Tree:
    """Move a stack's state from where it is stored to where its matrices are, or back.

    The two differ only if the matrices, or their long sides, do not divide among the devices.
    """
    leaves = jax.tree.leaves(state)
    layout = choose_layout(plan, state)
    if layout is None or not isinstance(leaves[0], jax.core.Tracer):
        return state
    return jax.tree.map(lambda x: _move_array(layout, plan, x, is_loading), state)


def _iterate_moves(layout: MeshLayout, parts: Sequence[jax.Array]) -> Iterator[jax.Array]:
    """The concatenation of `parts`, and then its stack after each move."""
    # Parts of one shape may be sharded differently, as attention's input and output are.
    axis = parts[0].ndim - 3
    x = jax.lax.concatenate([sharding.copy_sharding(part, parts[0]) for part in parts], axis)
    yield x
    batch_spec = [layout.batch_axes or _ANY, *[None] * axis] if axis else [None]
    x = layout.constrain_array(sharding.fix_sharding(x), *batch_spec, _ANY, _ANY)
    yield x
    x = x.reshape(-1, *x.shape[-2:])
    x = _resize_stack(x, layout.get_padded_count(len(x)))
    for length in range(len(layout.batch_axes) + 1, len(layout.count_axes) + 1):
        x = layout.constrain_array(sharding.fix_sharding(x), layout.count_axes[:length], _ANY, _ANY)
        yield x
    yield layout.constrain_stack(sharding.fix_sharding(x))


def _get_parts(plan: StackPlan, leaves: Sequence[jax.Array]) -> list[jax.Array]:
    return [m.to_matrices(m.select_part(x)) for m, x in zip(plan.members, leaves, strict=True)]


@functools.partial(jax.jit, static_argnums=(0, 2), inline=True)
def stack_leaves(plan: StackPlan, leaves: Sequence[jax.Array], dtype: Any = None) -> jax.Array:
    """The stack of shape (count, fan-in, fan-out), from the leaf of each member."""
    layout = choose_layout(plan, leaves[0])

    def move_stack(parts: Sequence[jax.Array]) -> jax.Array:
        if layout is None:
            return jax.lax.concatenate(parts, len(plan.batch_shape)).reshape(plan.shape)
        *_, padded = _iterate_moves(layout, parts)
        return layout.constrain_stack(_resize_stack(padded, plan.shape[0]))

    return call_rounded(move_stack, dtype, _get_parts(plan, leaves))


@functools.partial(jax.jit, static_argnums=(0, 3), inline=True)
def unstack_parts(
    plan: StackPlan, stack: jax.Array, weights: Sequence[jax.Array], dtype: Any = None
) -> list[jax.Array]:
    """Each member's part of `stack`, by the reverse of the moves that would stack `weights`."""
    layout, member_count = choose_layout(plan, weights[0]), len(plan.members)
    templates = [] if layout is None else list(_iterate_moves(layout, _get_parts(plan, weights)))

    def move_stack(x: jax.Array) -> jax.Array:
        for template in reversed(templates):
            count = math.prod(template.shape[:-2])
            x = _resize_stack(x.reshape(-1, *x.shape[-2:]), count).reshape(template.shape)
            x = sharding.copy_sharding(x, template)
        return x

    stack = call_rounded(move_stack, dtype, layout.constrain_stack(stack)) if layout else stack
    stack = stack.reshape(*plan.batch_shape, member_count, *plan.shape[1:])
    # XLA would compile each constant index into a kernel of its own, at 25 ms for each leaf.
    indices = jax.lax.optimization_barrier(list(map(np.uint32, range(member_count))))
    return [
        member.from_matrices(jax.lax.dynamic_slice_in_dim(stack, index, 1, stack.ndim - 3))
        for member, index in zip(plan.members, indices, strict=True)
    ]


def init_stack_state(
    init: Callable[[jax.Array], Tree], plan: StackPlan, weights: Sequence[jax.Array]
) -> Tree:
    """`init(stack of weights)`, sharded like the stack unless the weights are seen replicated."""
    layout, is_traced = choose_layout(plan, weights[0]), isinstance(weights[0], jax.core.Tracer)

    def compute_state(weights: Sequence[jax.Array]) -> Tree:
        state = init(stack_leaves(plan, weights))
        shapes = [jnp.shape(x) for x in jax.tree.leaves(state)]
        if any(shape[:1] != plan.shape[:1] for shape in shapes):
            raise ValueError(
                f"init must return arrays with the first axis of its stack {plan.shape}, got "
                f"{shapes}: give each matrix its own entry."
            )
        return state

    if layout is None:
        return compute_state(weights)
    mesh = sharding.get_mesh(weights)
    shardings: Any = [jax.typeof(x).sharding if is_traced else x.sharding for x in weights]
    is_sharded = any(any(x.spec) for x in shardings) or (is_traced and mesh.auto_axes)

    def shard_array(x: jax.Array) -> jax.Array:
        spec = layout.get_stored_spec(x.shape) if is_sharded else PartitionSpec()
        entries = [(entry,) if isinstance(entry, str) else entry or () for entry in spec]
        with jax.sharding.use_abstract_mesh(mesh):
            for axes, apply_spec in (
                (mesh.explicit_axes, jax.sharding.reshard),
                (mesh.auto_axes, jax.lax.with_sharding_constraint),
            ):
                if axes:
                    x = apply_spec(
                        x, PartitionSpec(*(tuple(a for a in e if a in axes) for e in entries))
                    )
        return x

    def compute_sharded_state(weights: Sequence[jax.Array]) -> Tree:
        with jax.sharding.use_abstract_mesh(layout.mesh):
            state = compute_state(trees.cast_to_context_mesh(weights))
            state = jax.tree.map(lambda x: _move_array(layout, plan, x, False), state)
        return jax.tree.map(shard_array, state)

    return jax.jit(compute_sharded_state, keep_unused=True)(weights)
