"""The pass that adapts a source whose leaves had other roles than they have in the optimizer."""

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
from gsgd_optax.state_import.arrays import copy_to_host, decode_array
from gsgd_optax.state_import.records import MUON_LABELS
from gsgd_optax.state_import.restacking import restack_eigenbasis, restack_states
from gsgd_optax.state_import.source_tree import SourceNode, read_source
from gsgd_optax.state_import.target_tree import iterate_values, list_in_source_order

# E[g²] over E[m²], if the gradient is noise and m has Muon's default decay of 0.95.
_NOISE_RATIO = (1 + 0.95) / (1 - 0.95)


def convert_roles(source: SourceNode, target: Any) -> SourceNode:
    """Carry each leaf's moments to where `target`, the optimizer's initial state, keeps them."""
    eigenbases = iterate_values(target, EigenbasisState)
    matrix_states = iterate_values(target, MatrixState)
    rms_states = iterate_values(target, InitialRmsState)
    partitions = (x.inner_states for x in list_in_source_order(target, optax.PartitionState))
    muons = (groups for groups in partitions if groups.keys() == MUON_LABELS.keys())

    def convert_node(node: SourceNode) -> SourceNode:
        if "steps_to_refresh" in node.fields and (values := next(eigenbases, None)):
            return _convert_stacks(node, values)
        if {"stacks", "layout"} <= node.children.keys() and (values := next(matrix_states, None)):
            return _convert_stacks(node, values)
        if node.has_only_fields("initial_rms") and (values := next(rms_states, None)):
            initial = read_source(values, node.path)  # Its zeros have the next step measure it.
            shapes = [jax.tree.map(np.shape, x.arrays) for x in (node, initial)]
            return node if shapes[0] == shapes[1] else initial
        if node.children.keys() & MUON_LABELS.keys() and (groups := next(muons, None)):
            return _convert_muon(node, groups)
        return node

    return source.map_nodes(convert_node)


def _find_buffer(node: SourceNode, name: str) -> dict[Path, Any]:
    return next((x[name].arrays for x in node.iterate_nodes() if name in x.fields), {})


def _convert_muon(groups: SourceNode, target: dict[str, Any]) -> SourceNode:
    """Move m between Muon and AdamW. A leaf that AdamW gains gets a v that is estimated from m."""
    # The result is built from the target, since a restore may drop a buffer that has no leaves.
    chains = {label: list(iterate_values(group, tuple)) for label, group in target.items()}
    initial = read_source(chains, groups.path)
    old_muon, old_adam = (_find_buffer(groups[label], "mu") for label in MUON_LABELS)
    new_muon, new_adam = (_find_buffer(initial[label], "mu").keys() for label in MUON_LABELS)
    mu, nu = old_muon | old_adam, dict(_find_buffer(groups["auxiliary"], "nu"))
    if old_muon.keys() == new_muon or mu.keys() != new_muon | new_adam:
        return groups
    for path in new_adam - nu.keys():
        squares = abs(decode_array(mu[path])) ** 2
        nu[path] = squares + _NOISE_RATIO * squares.mean()
    buffers = {"mu": mu, "nu": nu}
    return initial.map_fields(
        lambda name, buffer: buffer.map_arrays(lambda path, _: buffers[name][path]), buffers
    )


def _index_members(plans: tuple[StackPlan, ...]) -> dict[Any, tuple[Member, str, slice]]:
    """Each member with its stack's key and its matrices there, by its path and part index."""
    return {
        (member.path, member.part_index): (member, str(key), slice(index, None, len(plan.members)))
        for key, plan in enumerate(plans)
        for index, member in enumerate(plan.members)
    }


def _convert_stacks(values: SourceNode, target: Any) -> SourceNode:
    """Restack a matrix stage's state. A matrix whose axes have changed starts with a new one."""
    plans, new_plans = decode_plans(values["layout"].children), decode_plans(target.layout)
    # A restore that drops empty nodes leaves no layout. `import_arrays` then checks the shapes.
    if plans == new_plans or not (plans or values["layout"].arrays):
        return values
    old_members, kept = _index_members(plans), {}
    states = values["bases" if isinstance(target, EigenbasisState) else "stacks"]
    for member in (x for plan in new_plans for x in plan.members):
        old, key, rows = old_members.get((member.path, member.part_index), (None, "", None))
        if old and (old.axis_order, old.shape) == (member.axis_order, member.shape):
            kept[member] = {path: x[rows] for path, x in states[key].arrays.items()}
    if not isinstance(target, EigenbasisState):
        stacks = restack_states(target.stacks, target.layout, kept)
        return values.replace_children(stacks=stacks, layout=target.layout)

    def unstack_buffer(buffer: SourceNode) -> SourceNode:
        if "stacks" not in buffer.fields or "layout" in buffer.children:
            return buffer
        stacks = buffer["stacks"].map_arrays(lambda _, x: copy_to_host(decode_array(x)))
        parts, axes = defaultdict(list), {}
        for (path, _), (member, key, rows) in sorted(old_members.items()):
            parts[path].append(member.from_matrices(stacks.arrays[key,][rows]))
            axes[path] = member.role.split_axis or 0
        leaves = {path: np.concatenate(arrays, axes[path]) for path, arrays in parts.items()}
        return SourceNode.from_arrays(buffer.path, buffer["leaves"].arrays | leaves)

    inner_state = values["inner_state"].map_nodes(unstack_buffer)
    return restack_eigenbasis(values.replace_children(inner_state=inner_state), target, kept)
