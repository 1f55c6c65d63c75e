"""The pass that rewrites a source of format 2 in today's layout: matrix stages and `auto`."""

import math
from collections import defaultdict, deque
from typing import Any

import numpy as np

from gsgd_optax.matrix.stack_plan import decode_plans
from gsgd_optax.matrix.stage import MatrixState
from gsgd_optax.stages.eigenbasis import EigenbasisState
from gsgd_optax.stages.relative_step import InitialRmsState
from gsgd_optax.state_import.arrays import copy_to_host
from gsgd_optax.state_import.restacking import MemberArrays, restack_eigenbasis, restack_states
from gsgd_optax.state_import.source_tree import SourceNode, is_chain, normalize_path, read_source
from gsgd_optax.state_import.target_tree import iterate_values, iterate_with_auto

# An earlier `auto` had no `rescale_gradient`, so its moments have a unit of 1.
UNIT_GRADIENT_SCALE = {"gradient_peak": 0.0, "gradient_unit": 1.0}


def convert_format_2(source: SourceNode, target: Any) -> SourceNode:
    """Rewrite each format-2 matrix stage of `source`. `target` is the optimizer's initial state."""
    eigenbases = iterate_with_auto(target, EigenbasisState)
    rms_states = iterate_with_auto(target, InitialRmsState)
    row_moments = iterate_values(target, MatrixState)
    have_roles_changed = needs_gradient_scale = False  # Set at a stage, for the nodes after it.

    def convert_node(node: SourceNode) -> SourceNode:
        nonlocal have_roles_changed, needs_gradient_scale
        if "steps_to_refresh" in node.fields and (match := next(eigenbases, None)):
            initial, auto = match
            if not _is_unstacked(node):
                return node
            bases = _find_bases(node["bases"], initial, is_auto=bool(auto))
            have_roles_changed = bases is None
            return restack_eigenbasis(node, initial, bases or {})
        if node.has_only_fields("row_nu") and (rows := next(row_moments, None)):
            return _convert_row_moments(node, rows)
        if node.has_only_fields("initial_rms") and (match := next(rms_states, None)):
            rms, auto = match
            if np.ndim(node["initial_rms"].to_dicts()) != 2:
                return node
            needs_gradient_scale = bool(auto)
            return read_source(rms) if have_roles_changed else _convert_initial_rms(node, rms)
        if needs_gradient_scale and is_chain(node.children):  # The chain around that stage.
            needs_gradient_scale = False
            return read_source([UNIT_GRADIENT_SCALE, *node.children.values()], node.path)
        return node

    return source.map_nodes(convert_node)


def convert_basis(u: Any, sketch: Any, p: Any = None) -> dict[str, Any]:
    """Today's fields of a basis that was U, C U and, unless it is full, Q = I − P (E − U)ᴴ."""
    u, sketch = copy_to_host(u), copy_to_host(sketch)
    if p is None:
        return {"u": u, "covariance": sketch @ u.conj().swapaxes(-1, -2)}
    return {"w": copy_to_host(p), "v": np.eye(*u.shape[-2:], dtype=u.dtype) - u, "sketch": sketch}


def _is_unstacked(values: SourceNode) -> bool:
    """A restore may drop today's `layout`, which has no array. The other fields differ too."""
    basis_fields = {name for node in values["bases"].iterate_nodes() for name in node.fields}
    has_stacks = any(x.has_only_fields("stacks", "leaves") for x in values.iterate_nodes())
    return not ("layout" in values.children or {"w", "covariance"} & basis_fields or has_stacks)


def _find_bases(bases: SourceNode, target: EigenbasisState, is_auto: bool) -> MemberArrays | None:
    """Each member's bases, or None if they were stacked under other roles.

    Format 2 stacked the leaves of one matrix shape in their order, and did not record them.
    """
    plans, found = decode_plans(target.layout), {}
    # Its `auto` rotated the wide matrices too.
    rotated = [x for i, x in enumerate(plans) if any(target.bases[i]) or (is_auto and x.fan_in > 1)]
    members = [(member, plan) for plan in rotated for member in plan.members]
    groups: dict[Any, deque[Any]] = defaultdict(deque)
    for member, plan in sorted(members, key=lambda pair: pair[0][:2]):
        groups[plan.fan_in, plan.fan_out, plan.dtype].append((member, math.prod(plan.batch_shape)))
    stacks = iter(bases.fields.values())
    for (fan_in, fan_out, _), group in groups.items():
        sizes = {"fan_in": fan_in, "fan_out": fan_out}
        while group:  # A long group had several stacks.
            arrays = {
                (side, name): x
                for side, basis in next(stacks, SourceNode()).fields.items()
                for name, x in convert_basis(**basis.to_dicts()).items()
            }
            if not arrays or any(x.shape[1] != sizes[side] for (side, _), x in arrays.items()):
                return None
            start, stack_size = 0, len(next(iter(arrays.values())))
            while group and start < stack_size:
                member, count = group.popleft()
                found[member] = {path: x[start : start + count] for path, x in arrays.items()}
                start += count
            if start != stack_size:
                return None
    return None if next(stacks, None) else found


def _convert_row_moments(values: SourceNode, target: MatrixState) -> SourceNode:
    """It was an array for each leaf, with length 1 on the fan-in axes."""
    stored: MemberArrays = {}
    for member in (x for plan in decode_plans(target.layout) for x in plan.members):
        rows = values["row_nu"].arrays.get(normalize_path(member.path))
        shape = [1 if axis in member.role.fan_in_axes else n for axis, n in enumerate(member.shape)]
        if rows is not None and list(rows.shape) == shape:
            matrices = member.to_matrices(copy_to_host(rows))
            stored[member] = {(): matrices.reshape(-1, *matrices.shape[-2:])}
    stacks = restack_states(target.stacks, target.layout, stored)
    return read_source({"stacks": stacks, "layout": target.layout}, values.path)


def _convert_initial_rms(values: SourceNode, target: InitialRmsState) -> SourceNode:
    """It was a column with a row for each leaf."""
    column, entries = copy_to_host(values["initial_rms"].to_dicts()), target.initial_rms
    if isinstance(entries, dict):
        if max(map(int, entries)) >= len(column):
            return values
        entries = {key: np.broadcast_to(column[int(key)], x.shape) for key, x in entries.items()}
    return values.replace_children(initial_rms=entries)
