"""The terms of a step with their matrices stacked, and the conversions between such layouts."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gsgd_optax.core import sharding, trees
from gsgd_optax.core.trees import Tree
from gsgd_optax.core.update_context import UpdateContext
from gsgd_optax.matrix.mesh_layout import init_stack_state, move_state, stack_leaves, unstack_parts
from gsgd_optax.matrix.roles import infer_roles
from gsgd_optax.matrix.stack_plan import StackPlan, encode_plans, plan_stacks

MIN_ROUNDED_SIZE = 2**16  # A smaller matrix takes no less time in 16 bits.


class StackedTree(NamedTuple):
    """A term, or a buffer, in a `StackLayout`. `leaves` is None at the weights that are stacked."""

    stacks: Any  # A tuple of arrays. Without any, a scalar, as in `trees.strip_metadata`.
    leaves: Tree


@dataclasses.dataclass(frozen=True)
class StackLayout:
    """How the matrices of `weights` are stacked. Without `plans`, terms are trees like `weights`.

    Examples:
        >>> weights = [jnp.ones((2, 3)), jnp.ones((2, 3)), jnp.ones(3)]
        >>> leaves = gx.extend.StackLayout(weights)
        >>> leaves.with_stacks(kinds=["matrix"]).convert_term(weights, leaves).stacks[0].shape
        (2, 2, 3)
    """

    weights: Tree
    skipped: Tree = None
    plans: tuple[StackPlan, ...] | None = None
    dtype: Any = None

    @staticmethod
    def from_context(context: UpdateContext) -> "StackLayout":
        """The layout of the terms of `context`: leaves, except for the stages in `eigenbasis`."""
        weights = context.g if context.params is None else context.params
        return context.layout or StackLayout(weights, context.skipped)

    def with_stacks(
        self, kinds: Sequence[str], roles: Any = None, dtype: Any = None
    ) -> "StackLayout":
        """The layout that stacks the roles `kinds`. `dtype` is as in `make_matrix_stage`."""
        plans = plan_stacks(self.weights, infer_roles(self.weights, roles), kinds)
        return dataclasses.replace(self, plans=plans, dtype=dtype)

    def merge_stacks(self, other: "StackLayout") -> "StackLayout":
        """This layout, followed by the other stacks of `other` unless they need the same leaves."""
        kept = tuple(plan for plan in other.plans or () if plan not in (self.plans or ()))
        if _get_leaf_indices(kept) & _get_leaf_indices(self.plans):
            return self
        dtype = self.dtype if not kept or self.dtype == other.dtype else None
        return dataclasses.replace(self, plans=(*(self.plans or ()), *kept), dtype=dtype)

    def get_dtype(self, index: int) -> Any:
        """The dtype of a float32 stack on an accelerator, or None for its own."""
        plan = (self.plans or ())[index]
        return self.dtype if plan.fan_in * plan.fan_out >= MIN_ROUNDED_SIZE else None

    def convert_term(self, term: Tree, source: "StackLayout") -> Tree:
        """`term` in this layout, from the layout `source`. Their common stacks do not move."""
        if self.plans == source.plans:
            return term
        weights, structure = trees.flatten(self.weights)
        stacks = dict(zip(source.plans, term.stacks, strict=True)) if source.plans else {}
        leaves = structure.flatten_up_to(term if source.plans is None else term.leaves)
        if stacks.keys() - set(self.plans or ()):
            parts: dict[int, dict[int, Any]] = defaultdict(dict)
            for index, (plan, x) in enumerate(stacks.items()):
                unstacked = unstack_parts(
                    plan, x, plan.select_leaves(weights), source.get_dtype(index)
                )
                for member, part in zip(plan.members, unstacked, strict=True):
                    parts[member.leaf_index][member.part_index] = part, member.role.split_axis
            for index, entries in parts.items():
                arrays, axes = zip(*(entries[i] for i in sorted(entries)), strict=True)
                leaf = jax.lax.concatenate(arrays, axes[0] or 0)
                leaves[index] = sharding.copy_sharding(leaf, weights[index])
        if self.plans is None:
            return structure.unflatten(leaves)
        for index, plan in enumerate(self.plans):
            if plan not in stacks:
                stacks[plan] = stack_leaves(plan, plan.select_leaves(leaves), self.get_dtype(index))
        return self._make_tree(
            [stacks[plan] for plan in self.plans], leaves, jnp.zeros([], "float32")
        )

    def map_stacks(self, function: Callable[[int, jax.Array], jax.Array], term: Tree) -> Tree:
        """Replace each stack of a term in this layout by `function(index, stack)`."""
        if not self.plans:
            return term
        return term._replace(stacks=tuple(map(function, range(len(self.plans)), term.stacks)))

    def init_states(self, init: Callable[[jax.Array], Tree]) -> Any:
        """`init(stack of weights)` for each stack, sharded with its matrices."""
        weights = jax.tree.leaves(self.weights)
        states = [init_stack_state(init, x, x.select_leaves(weights)) for x in self.plans or ()]
        return tuple(states) or trees.strip_metadata(())

    def stack_weights(self) -> Tree:
        """The weights in this layout, for the `init` of stages that run in it."""
        if self.plans is None:
            return self.weights
        stacks = self.init_states(lambda x: x) if self.plans else ()
        return self._make_tree(stacks, jax.tree.leaves(self.weights), trees.strip_metadata(()))

    def stack_skipped(self) -> Tree:
        """`skipped` in this layout. A stack has False, or a flag for each matrix."""
        if self.plans is None:
            return self.skipped
        flags = jax.tree.leaves(self.skipped)
        return self._make_tree([plan.expand_flags(flags) for plan in self.plans], flags, False)

    def update_state(self, index: int, update: Callable[[Tree], Any], state: Tree) -> Any:
        """`update(state) -> (result, state)` for one stack, on the devices that hold its matrices.

        A matrix whose gradient was None keeps its state.
        """
        plan = (self.plans or ())[index]
        old = move_state(plan, state, is_loading=True)
        flags = plan.expand_flags(jax.tree.leaves(self.skipped))
        result, new = update(old)
        if flags is not False:
            new = jax.tree.map(
                lambda x, y: jnp.where(flags.reshape(-1, *[1] * (x.ndim - 1)), y, x), new, old
            )
        return result, move_state(plan, new, is_loading=False)

    def move_buffers(self, state: Tree, *, is_loading: bool) -> Tree:
        """Move the buffers of the stages that run in this layout to their matrices, or back."""

        def move_node(node: Any) -> Any:
            if not isinstance(node, StackedTree):
                return node
            plans = self.plans or ()
            return self.map_stacks(
                lambda i, x: move_state(plans[i], x, is_loading=is_loading), node
            )

        return jax.tree.map(move_node, state, is_leaf=lambda x: isinstance(x, StackedTree))

    def encode_stacks(self) -> Any:
        """The field `layout`, which a state with stacks stores beside them."""
        return encode_plans(self.plans or ())

    def _make_tree(self, stacks: Sequence[Any], leaves: list[Any], scalar: Any) -> StackedTree:
        stacked = _get_leaf_indices(self.plans)
        others = [None if index in stacked else x for index, x in enumerate(leaves)]
        return StackedTree(
            tuple(stacks) or scalar, trees.flatten(self.weights)[1].unflatten(others)
        )


def _get_leaf_indices(plans: Sequence[StackPlan] | None) -> set[int]:
    return {member.leaf_index for plan in plans or () for member in plan.members}
