"""Format 1's eigenbases, which were stored for each leaf, and the moments that were in them."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from gsgd_optax.core import trees
from gsgd_optax.core.trees import Path
from gsgd_optax.matrix.stack_plan import Member, StackPlan, decode_plans
from gsgd_optax.stages.eigenbasis import EigenbasisState
from gsgd_optax.state_import.arrays import copy_to_host
from gsgd_optax.state_import.format_2 import convert_basis
from gsgd_optax.state_import.restacking import restack_eigenbasis, rotate_squares_out
from gsgd_optax.state_import.source_tree import (
    SourceNode,
    decode_array,
    normalize_path,
    read_source,
)

_LINEAR_FIELDS = ("mu", "trace")


def _get_key(path: Path) -> Path:
    """The key of a basis was its leaf's path, joined by slashes."""
    return normalize_path(tuple(trees.format_path(path).split("/")))


def _read_bases(bases: SourceNode) -> dict[Path, dict[str, Any]]:
    nodes = (node for node in bases.iterate_nodes() if {"u", "sketch"} <= node.fields.keys())
    return {_get_key(x.path[len(bases.path) :]): convert_basis(**x.to_dicts()) for x in nodes}


def rotate_moments_out(
    stage: SourceNode, bases: SourceNode, kept: Collection[Path] = ()
) -> SourceNode:
    """A stage with its buffers in the weights' own coordinates, except at the keys `kept`."""
    rotations = {key: basis for key, basis in _read_bases(bases).items() if key not in kept}

    def convert_field(name: str, field: SourceNode) -> SourceNode:
        def convert_leaf(path: Path, stored: Any) -> Any:
            if (basis := rotations.get(_get_key(path))) is None:
                return stored
            x, rotate = (
                copy_to_host(decode_array(stored)),
                _rotate_out if name in _LINEAR_FIELDS else rotate_squares_out,
            )
            return rotate(basis, x.reshape(*next(iter(basis.values())).shape[:-1], -1)).reshape(
                x.shape
            )

        return field.map_arrays(convert_leaf)

    fields = stage["values"].fields.items()
    return stage.replace_children(values={name: convert_field(name, x) for name, x in fields})


def convert_eigenbasis(values: SourceNode, target: EigenbasisState) -> SourceNode:
    """Keep a leaf's basis where `target` rotates the same axis, and else rotate its moments out."""
    bases, found, plans = _read_bases(values["bases"]), {}, decode_plans(target.layout)
    for plan, pair in zip(plans, target.bases if plans else (), strict=True):
        initial = {
            path: copy_to_host(x[: math.prod(plan.batch_shape)])
            for path, x in read_source(pair).arrays.items()
        }
        for member in plan.members:
            basis = bases.get(_get_key(member.path), {})
            stored = {("fan_in", name): x.reshape(-1, *x.shape[-2:]) for name, x in basis.items()}
            fits = all(x.shape == np.shape(initial.get(path, 0)) for path, x in stored.items())
            # Format 1 reshaped a leaf to (*stack, fan-in, fan-out), and never transposed it.
            is_in_order = list(member.axis_order) == sorted(member.axis_order)
            if stored and fits and is_in_order and member.role.split_axis is None:
                found[_get_key(member.path)] = initial | stored

    def find_bases(_: StackPlan, member: Member) -> dict[Path, Any] | None:
        return found.get(_get_key(member.path))

    stages = values["inner_state"].fields.values()
    inner_state = [rotate_moments_out(stage, values["bases"], found) for stage in stages]
    return restack_eigenbasis(values.replace_children(inner_state=inner_state), target, find_bases)


def _rotate_out(basis: dict[str, Any], x: np.ndarray) -> np.ndarray:
    if "u" in basis:
        return basis["u"] @ x
    return x - basis["w"] @ (basis["v"].conj().swapaxes(-1, -2) @ x)
