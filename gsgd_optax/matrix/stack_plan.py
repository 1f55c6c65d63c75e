"""Which matrices of a tree form each stack, and the reshapes between a leaf and its matrices."""

import dataclasses
import itertools
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from gsgd_optax.core import trees
from gsgd_optax.core.trees import Path, Tree
from gsgd_optax.matrix.param_role import ParamRole


class Member(NamedTuple):
    """A leaf, or one part of a fused leaf."""

    leaf_index: int
    part_index: int
    path: Path
    role: ParamRole
    shape: tuple[int, ...]  # That of the part.

    @property
    def axis_order(self) -> tuple[int, ...]:
        role = self.role
        return role.get_batch_axes(len(self.shape)) + role.fan_in_axes + role.fan_out_axes

    def select_part(self, leaf: Any) -> Any:
        if self.role.split_axis is None:
            return leaf
        bounds = [0, *itertools.accumulate(self.role.split_sizes)][self.part_index :]
        return leaf[*[slice(None)] * self.role.split_axis, slice(*bounds[:2])]

    def to_matrices(self, part: Any) -> Any:
        """The part, a JAX or a NumPy array, as (*batch, 1, fan-in, fan-out)."""
        batch_shape = [part.shape[axis] for axis in self.role.get_batch_axes(part.ndim)]
        matrix_shape = self.role.get_matrix_shape(part.shape)[1:]
        return part.transpose(self.axis_order).reshape(*batch_shape, 1, *matrix_shape)

    def from_matrices(self, matrices: Any) -> Any:
        part = matrices.reshape([self.shape[axis] for axis in self.axis_order])
        return part.transpose(np.argsort(self.axis_order).tolist())


class StackPlan(NamedTuple):
    """The members of one stack. Its first axis is their batch axes, and then the members."""

    kind: str
    fan_in: int
    fan_out: int
    batch_shape: tuple[int, ...]
    dtype: str
    members: tuple[Member, ...]

    @property
    def shape(self) -> tuple[int, int, int]:
        return math.prod(self.batch_shape) * len(self.members), self.fan_in, self.fan_out

    def select_leaves(self, leaves: Sequence[Any]) -> list[Any]:
        return [leaves[member.leaf_index] for member in self.members]

    def expand_flags(self, flags: Sequence[bool]) -> Any:
        """A flag for each matrix, of shape (count, 1, 1), or False if no leaf's flag is set."""
        selected = self.select_leaves(flags)
        return any(selected) and np.tile(selected, math.prod(self.batch_shape))[:, None, None]


def _group_members(members: Iterable[tuple[Member, str]]) -> tuple[StackPlan, ...]:
    groups = defaultdict(list)
    for member, dtype in members:
        role, shape = member.role, member.shape
        batch_shape = tuple(shape[axis] for axis in role.get_batch_axes(len(shape)))
        groups[role.kind, *role.get_matrix_shape(shape)[1:], batch_shape, dtype].append(member)
    return tuple(StackPlan._make((*key, tuple(groups[key]))) for key in sorted(groups))


def plan_stacks(weights: Tree, roles: Tree, kinds: Sequence[str]) -> tuple[StackPlan, ...]:
    """Group the leaves of these `kinds` by kind, shape and dtype. No plan depends on the mesh."""
    leaves = zip(jax.tree.leaves_with_path(weights), jax.tree.leaves(roles), strict=True)
    return _group_members(
        (
            Member(
                index,
                part_index,
                trees.get_path(keys),
                dataclasses.replace(role, is_tied=False),
                shape,
            ),
            x.dtype.name,
        )
        for index, ((keys, x), role) in enumerate(leaves)
        if role.kind in kinds and role.kind != "vector" and x.size
        for part_index, shape in enumerate(role.get_part_shapes(x.shape))
    )


def encode_plans(plans: Sequence[StackPlan]) -> Any:
    """A field of state with no array, whose keys describe the members of the stacks.

    State that was stacked under other roles then has another structure, and can be converted.
    """
    rows = (
        (*member[:3], member.shape, plan.dtype, *dataclasses.astuple(member.role)[:5])
        for plan in plans
        for member in plan.members
    )
    return dict.fromkeys(map(json.dumps, rows)) or trees.strip_metadata(())


def decode_plans(field: Any) -> tuple[StackPlan, ...]:
    """The inverse of `encode_plans`."""
    members = []
    for row in sorted(map(json.loads, field if isinstance(field, Mapping) else ())):
        values: Any = (tuple(x) if isinstance(x, list) else x for x in row)
        index, part_index, path, shape, dtype, *role = values
        role = dataclasses.replace(ParamRole(*role), is_tied=False)
        members.append((Member(index, part_index, path, role, shape), dtype))
    return _group_members(members)
