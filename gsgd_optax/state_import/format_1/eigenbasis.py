"""Format 1's eigenbases, which were stored for each leaf, and the `auto` that was built on them.

Both passes take stages that already have the fields of a `StageState`.
"""

import math
from typing import Any

import numpy as np

from gsgd_optax.core import trees
from gsgd_optax.core.trees import Path
from gsgd_optax.matrix.stack_plan import decode_plans
from gsgd_optax.stages.eigenbasis import EigenbasisState
from gsgd_optax.stages.learning_rate import LearningRateState
from gsgd_optax.stages.relative_step import InitialRmsState
from gsgd_optax.state_import.arrays import copy_to_host, decode_array
from gsgd_optax.state_import.format_2 import UNIT_GRADIENT_SCALE, convert_basis
from gsgd_optax.state_import.restacking import MemberArrays, restack_eigenbasis, rotate_squares_out
from gsgd_optax.state_import.source_tree import SourceNode, normalize_path, read_source
from gsgd_optax.state_import.target_tree import iterate_values, iterate_with_auto

Bases = dict[Path, dict[str, np.ndarray]]  # By `_get_key`, each with one axis for its matrices.
_LINEAR_FIELDS = ("mu", "trace")


def convert_auto(source: SourceNode, target: Any) -> SourceNode:
    """Today's `auto` keeps m outside the basis, and measures its scales and its rate anew."""
    autos = (auto for _, auto in iterate_with_auto(target, EigenbasisState))

    def convert_chain(chain: SourceNode) -> SourceNode:
        stages = list(chain.fields.values())
        found = [next(autos, {}) for x in stages if "steps_to_refresh" in x["values"].fields]
        if not found or InitialRmsState not in found[0]:
            return chain
        eigenbasis, *others, schedule = stages
        values = eigenbasis["values"]
        *inner_stages, first_moment = values["inner_state"].fields.values()
        first_moment = _rotate_moments_out(first_moment, _read_bases(values))
        converted = [
            UNIT_GRADIENT_SCALE,
            first_moment.replace_children(scalars=None),
            eigenbasis.replace_children(values=values.replace_children(inner_state=inner_stages)),
            *others,
            schedule.replace_children(scalars=None, values=found[0][InitialRmsState]),
            schedule.replace_children(values=found[0][LearningRateState]),
        ]
        return read_source(converted, chain.path)

    return source.map_nodes(convert_chain)


def convert_eigenbases(source: SourceNode, target: Any) -> SourceNode:
    """Keep a leaf's basis where `target` rotates the same axis, and else rotate its moments out."""
    eigenbases = iterate_values(target, EigenbasisState)

    def convert_node(node: SourceNode) -> SourceNode:
        if "steps_to_refresh" not in node.fields or not (initial := next(eigenbases, None)):
            return node
        bases = _read_bases(node)
        kept = _select_bases(bases, initial)
        for member in kept:
            del bases[_get_key(member.path)]
        stages = [_rotate_moments_out(x, bases) for x in node["inner_state"].fields.values()]
        return restack_eigenbasis(node.replace_children(inner_state=stages), initial, kept)

    return source.map_nodes(convert_node)


def _get_key(path: Path) -> Path:
    """The key of a basis was its leaf's path, joined by slashes."""
    return normalize_path(tuple(trees.format_path(path).split("/")))


def _read_bases(values: SourceNode) -> Bases:
    bases, depth = {}, len(values["bases"].path)
    for node in values["bases"].iterate_nodes():
        if {"u", "sketch"} <= node.fields.keys():
            arrays = convert_basis(**node.to_dicts()).items()
            bases[_get_key(node.path[depth:])] = {
                k: x.reshape(-1, *x.shape[-2:]) for k, x in arrays
            }
    return bases


def _select_bases(bases: Bases, target: EigenbasisState) -> MemberArrays:
    """The bases that `target` has room for, with the same axis as their fan-in."""
    kept: MemberArrays = {}
    for index, plan in enumerate(decode_plans(target.layout)):
        count, initial = math.prod(plan.batch_shape), read_source(target.bases[index]).arrays
        shapes = {path: (count, *x.shape[1:]) for path, x in initial.items()}
        for member in plan.members:
            basis = {("fan_in", k): x for k, x in bases.get(_get_key(member.path), {}).items()}
            has_same_shapes = all(x.shape == shapes.get(path) for path, x in basis.items())
            # Format 1 reshaped a leaf to (*stack, fan-in, fan-out), and never transposed it.
            is_in_order = list(member.axis_order) == sorted(member.axis_order)
            if basis and has_same_shapes and is_in_order and member.role.split_axis is None:
                kept[member] = basis
    return kept


def _rotate_moments_out(stage: SourceNode, bases: Bases) -> SourceNode:
    """A stage with its buffers in the weights' own coordinates, at the leaves that have `bases`."""

    def rotate_buffer(name: str, buffer: SourceNode) -> SourceNode:
        rotate = _rotate_out if name in _LINEAR_FIELDS else rotate_squares_out

        def rotate_leaf(path: Path, stored: Any) -> Any:
            if (basis := bases.get(_get_key(path))) is None:
                return stored
            x = copy_to_host(decode_array(stored))
            count, fan_in, _ = next(iter(basis.values())).shape
            return rotate(basis, x.reshape(count, fan_in, -1)).reshape(x.shape)

        return buffer.map_arrays(rotate_leaf)

    values = stage["values"]
    return stage.replace_children(values=values.map_fields(rotate_buffer, values.fields))


def _rotate_out(basis: dict[str, Any], x: np.ndarray) -> np.ndarray:
    if "u" in basis:
        return basis["u"] @ x
    return x - basis["w"] @ (basis["v"].conj().swapaxes(-1, -2) @ x)
