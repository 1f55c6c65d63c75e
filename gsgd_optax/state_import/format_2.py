"""The pass that rewrites a source of format 2 in today's layout: matrix stages and `auto`."""

import itertools
import math
from collections import defaultdict
from typing import Any

import numpy as np

from gsgd_optax.core.trees import Path
from gsgd_optax.matrix.stack_plan import Member, StackPlan, decode_plans
from gsgd_optax.matrix.stage import MatrixState
from gsgd_optax.stages.eigenbasis import EigenbasisState
from gsgd_optax.stages.gradient_scale import GradientScaleState
from gsgd_optax.stages.relative_step import InitialRmsState
from gsgd_optax.state_import.arrays import copy_to_host
from gsgd_optax.state_import.restacking import restack_eigenbasis, restack_states
from gsgd_optax.state_import.source_tree import SourceNode, is_chain, normalize_path, read_source
from gsgd_optax.state_import.stage_tree import iterate_values


def convert_format_2(source: SourceNode, target: Any) -> SourceNode:
    """Rewrite each format-2 matrix stage of `source`. `target` is the optimizer's initial state."""
    eigenbases, row_moments, rms_states = (
        iterate_values(target, values_type)
        for values_type in (EigenbasisState, MatrixState, InitialRmsState)
    )

    has_gradient_scale = any(iterate_values(target, GradientScaleState))
    have_roles_changed = False

    def convert_node(node: SourceNode) -> SourceNode:
        nonlocal have_roles_changed
        if "steps_to_refresh" in node.fields and (basis := next(eigenbases, None)):
            if not _is_unstacked(node):
                return node
            found = _find_bases(node["bases"], basis, has_gradient_scale)
            have_roles_changed = found is None
            return restack_eigenbasis(node, basis, lambda _, member: (found or {}).get(member))
        if node.has_only_fields("row_nu") and (rows := next(row_moments, None)):
            return _convert_row_moments(node, rows)
        if np.ndim(node["initial_rms"].array) == 2 and (rms := next(rms_states, None)):
            return read_source(rms) if have_roles_changed else _convert_initial_rms(node, rms)
        if has_gradient_scale and is_chain(node.children):
            return _add_gradient_scale(node)
        return node

    return source.map_nodes(convert_node)


def _add_gradient_scale(chain: SourceNode) -> SourceNode:
    """An earlier `auto` has no `rescale_gradient`, so its moments have a unit of 1."""
    names = {name for node in chain.iterate_nodes() for name in node.fields}
    if "initial_rms" not in names or "gradient_unit" in names:
        return chain
    scale = read_source(GradientScaleState(0.0, 1.0)._asdict(), chain.path)
    return chain.with_children([scale, *(chain[key] for key in sorted(chain.children, key=int))])


def convert_basis(u: Any, sketch: Any, p: Any = None) -> dict[str, Any]:
    """Today's fields of a basis that was U, C U and, unless it is full, Q = I − P (E − U)ᴴ."""
    u, sketch = copy_to_host(u), copy_to_host(sketch)
    if p is None:
        return {"u": u, "covariance": sketch @ u.conj().swapaxes(-1, -2)}
    return {"w": copy_to_host(p), "v": np.eye(*u.shape[-2:], dtype=u.dtype) - u, "sketch": sketch}


def _is_unstacked(values: SourceNode) -> bool:
    """A restore may drop today's `layout`, which has no array. The other fields differ too."""
    has_new_bases = any(
        {"w", "covariance"} & x.fields.keys() for x in values["bases"].iterate_nodes()
    )
    has_stacks = any(x.has_only_fields("stacks", "leaves") for x in values.iterate_nodes())
    return not ("layout" in values.children or has_new_bases or has_stacks)


def _find_bases(
    bases: SourceNode, target: EigenbasisState, is_auto: bool
) -> dict[Member, Any] | None:
    """Each member's bases, or None if they were stacked under other roles.

    Format 2 stacked the leaves of one matrix shape in their order, and did not record them.
    """
    plans, groups, found = decode_plans(target.layout), defaultdict(list), {}
    # Its `auto` rotated the wide matrices too.
    rotated = [x for i, x in enumerate(plans) if any(target.bases[i]) or (is_auto and x.fan_in > 1)]
    members = [(member, plan) for plan in rotated for member in plan.members]
    for member, plan in sorted(members, key=lambda pair: pair[0][:2]):
        groups[plan.fan_in, plan.fan_out, plan.dtype].append((member, math.prod(plan.batch_shape)))
    stacks = (bases[key] for key in sorted(bases.fields, key=int))
    for (fan_in, fan_out, _), group in groups.items():
        sizes = {"fan_in": fan_in, "fan_out": fan_out}
        while group:  # A long group had several stacks.
            arrays = {
                (side, name): x
                for side, basis in next(stacks, SourceNode(())).fields.items()
                for name, x in convert_basis(**basis.to_dicts()).items()
            }
            stops = [0, *itertools.accumulate(count for _, count in group)]
            count = len(next(iter(arrays.values()), ()))
            if count not in stops[1:] or any(
                x.shape[1] != sizes[key[0]] for key, x in arrays.items()
            ):
                return None
            for start, stop in itertools.pairwise(stops[: stops.index(count) + 1]):
                found[group.pop(0)[0]] = {path: x[start:stop] for path, x in arrays.items()}
    return None if next(stacks, None) else found


def _convert_row_moments(values: SourceNode, target: MatrixState) -> SourceNode:
    def find_rows(plan: StackPlan, member: Member) -> dict[Path, Any] | None:
        rows = values["row_nu"].arrays.get(normalize_path(member.path))
        shape = [1 if axis in member.role.fan_in_axes else n for axis, n in enumerate(member.shape)]
        if rows is None or list(rows.shape) != shape:
            return None
        return {(): member.to_matrices(copy_to_host(rows)).reshape(-1, 1, plan.fan_out)}

    stacks = restack_states(target.stacks, decode_plans(target.layout), find_rows)
    return values.with_children({"stacks": stacks, "layout": read_source(target.layout)})


def _convert_initial_rms(values: SourceNode, target: InitialRmsState) -> SourceNode:
    """It was a column with a row for each leaf."""
    column, entries = copy_to_host(values["initial_rms"].array), target.initial_rms
    if isinstance(entries, dict):
        if max(map(int, entries)) >= len(column):
            return values
        entries = {key: np.broadcast_to(column[int(key)], x.shape) for key, x in entries.items()}
    return read_source({"initial_rms": entries}, values.path)
