"""The pass that adapts a source whose leaves had other roles than they have in the optimizer."""

import functools
from collections import defaultdict
from typing import Any

import jax
import numpy as np
import optax

from gsgd_optax.core.trees import Path
from gsgd_optax.matrix.stack_plan import Member, StackPlan, decode_plans
from gsgd_optax.matrix.stage import MatrixState
from gsgd_optax.stages.eigenbasis import EigenbasisState
from gsgd_optax.stages.relative_step import InitialRmsState
from gsgd_optax.state_import.arrays import copy_to_host
from gsgd_optax.state_import.optax_records import MUON_LABELS
from gsgd_optax.state_import.restacking import restack_eigenbasis, restack_states
from gsgd_optax.state_import.source_tree import SourceNode, decode_array, read_source
from gsgd_optax.state_import.stage_tree import iterate_values

# E[g²] over E[m²], if the gradient is noise and m has Muon's default decay of 0.95.
_NOISE_RATIO = (1 + 0.95) / (1 - 0.95)


def convert_roles(source: SourceNode, target: Any) -> SourceNode:
    """Carry each leaf's moments to where `target`, the optimizer's initial state, keeps them."""
    eigenbases = iterate_values(target, EigenbasisState)
    matrix_states = iterate_values(target, MatrixState)
    rms_states = iterate_values(target, InitialRmsState)
    muons = (x for x in _list_partitions(target) if x.inner_states.keys() == MUON_LABELS.keys())

    def convert_node(node: SourceNode) -> SourceNode:
        if "steps_to_refresh" in node.fields and (values := next(eigenbases, None)):
            return _convert_stacks(node, values)
        if {"stacks", "layout"} <= node.children.keys() and (values := next(matrix_states, None)):
            return _convert_stacks(node, values)
        if node.has_only_fields("initial_rms") and (values := next(rms_states, None)):
            initial = read_source(values, node.path)  # Its zeros have the next step measure it.
            shapes = [jax.tree.map(np.shape, x.arrays) for x in (node, initial)]
            return node if shapes[0] == shapes[1] else initial
        if node.children.keys() & MUON_LABELS.keys() and (values := next(muons, None)):
            return _convert_muon(node, read_source(values.inner_states))
        return node

    return source.map_nodes(convert_node)


def _list_partitions(state: Any) -> list[optax.PartitionState]:
    nodes = jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, optax.PartitionState))
    partitions = [x for x in nodes if isinstance(x, optax.PartitionState)]
    return [x for outer in partitions for x in (*_list_partitions(outer.inner_states), outer)]


def _convert_muon(groups: SourceNode, target: SourceNode) -> SourceNode:
    """Move m between Muon and AdamW. A leaf that AdamW gains gets a v that is estimated from m."""

    def get_buffer(node: SourceNode, label: str, name: str) -> SourceNode:
        return next(
            (x[name] for x in node[label].iterate_nodes() if name in x.fields), SourceNode(())
        )

    mu = get_buffer(groups, "matrices", "mu").arrays | get_buffer(groups, "auxiliary", "mu").arrays
    nu = get_buffer(groups, "auxiliary", "nu").arrays

    def convert_leaf(name: str, path: Path, _: Any) -> Any:
        if name == "nu" and path in mu and path not in nu:
            squares = abs(decode_array(mu[path])) ** 2
            return squares + _NOISE_RATIO * squares.mean()
        return (mu if name == "mu" else nu).get(path)

    def convert_group(group: SourceNode) -> SourceNode:
        """The target's buffers, since a restore may have dropped those that had no leaves."""
        buffers = {
            name: x.map_arrays(functools.partial(convert_leaf, name))
            for name, x in group.fields.items()
            if name in ("mu", "nu")
        }
        return (
            group.replace_children(**buffers)
            if buffers
            else group.replace_children(**{k: convert_group(x) for k, x in group.children.items()})
        )

    old, new = (get_buffer(x, "matrices", "mu").arrays.keys() for x in (groups, target))
    is_same_tree = mu.keys() == new | get_buffer(target, "auxiliary", "mu").arrays.keys()
    return convert_group(target) if old != new and is_same_tree else groups


def _convert_stacks(values: SourceNode, target: Any) -> SourceNode:
    """Restack a matrix stage's state. A matrix whose axes have changed starts with a new one."""
    plans, new_plans = decode_plans(values["layout"].children), decode_plans(target.layout)
    # A restore that drops empty nodes leaves no layout. `import_arrays` then checks the shapes.
    if plans == new_plans or not (plans or values["layout"].arrays):
        return values
    positions = {
        (member.path, member.part_index): (str(key), slice(index, None, len(plan.members)), member)
        for key, plan in enumerate(plans)
        for index, member in enumerate(plan.members)
    }
    field = values["bases" if isinstance(target, EigenbasisState) else "stacks"]

    def find_arrays(_: StackPlan, member: Member) -> dict[Path, Any] | None:
        key, rows, old = positions.get((member.path, member.part_index), ("", None, member))
        has_same_axes = (old.axis_order, old.shape) == (member.axis_order, member.shape)
        return {path: x[rows] for path, x in field[key].arrays.items()} if has_same_axes else None

    def unstack_buffer(buffer: SourceNode) -> SourceNode:
        if "stacks" not in buffer.fields or "layout" in buffer.children:
            return buffer
        stacks = {
            path: copy_to_host(decode_array(x)) for path, x in buffer["stacks"].arrays.items()
        }
        parts, axes = defaultdict(list), {}
        for (path, _), (key, rows, member) in sorted(positions.items()):
            parts[path].append(member.from_matrices(stacks[key,][rows]))
            axes[path] = member.role.split_axis or 0
        leaves = {path: np.concatenate(arrays, axes[path]) for path, arrays in parts.items()}
        return SourceNode.from_arrays(buffer.path, buffer["leaves"].arrays | leaves)

    if isinstance(target, EigenbasisState):
        inner_state = values["inner_state"].map_nodes(unstack_buffer)
        return restack_eigenbasis(
            values.replace_children(inner_state=inner_state), target, find_arrays
        )
    stacks = restack_states(target.stacks, new_plans, find_arrays)
    return values.replace_children(stacks=stacks, layout=read_source(target.layout))
