"""Moving a source's arrays into the stacks of the optimizer's matrix stages."""

from typing import Any

import jax
import numpy as np

from gsgd_optax.core.trees import Path
from gsgd_optax.matrix.stack_layout import StackedTree
from gsgd_optax.matrix.stack_plan import Member, decode_plans
from gsgd_optax.stages.eigenbasis import EigenbasisState
from gsgd_optax.state_import.arrays import copy_to_host, decode_array, get_codes
from gsgd_optax.state_import.source_tree import (
    SourceNode,
    normalize_path,
    raise_mismatch,
    read_source,
)
from gsgd_optax.state_import.target_tree import get_fields, list_stages

# The stored state of each member of a stack: arrays by path, with its matrices on their first axis.
MemberArrays = dict[Member, dict[Any, Any]]


def restack_states(initial: Any, layout: Any, stored: MemberArrays) -> Any:
    """A state for each stack. A member keeps its `initial` arrays unless its `stored` ones fit."""
    stacks = jax.tree.map(copy_to_host, initial)
    for stack_index, plan in enumerate(decode_plans(layout)):
        arrays = read_source(stacks[stack_index]).arrays
        for index, member in enumerate(plan.members):
            views = {path: x[index :: len(plan.members)] for path, x in arrays.items()}
            found = stored.get(member, {})
            if all(np.shape(views.get(path, 0)) == x.shape for path, x in found.items()):
                for path, x in found.items():
                    views[path][...] = copy_to_host(x)
    return stacks


def restack_eigenbasis(
    values: SourceNode, target: EigenbasisState, bases: MemberArrays
) -> SourceNode:
    """The `values` of an `eigenbasis` with weight-shaped buffers, in the layout of `target`."""
    plans = decode_plans(target.layout)
    fields = (x for stage in list_stages(target.inner_state) for x in get_fields(stage).items())
    names = {name for name, x in fields if isinstance(get_codes(x), StackedTree)}
    names |= {"nu", "variance"} if names & {"nu", "variance"} else set()
    stacked_paths = {normalize_path(member.path) for plan in plans for member in plan.members}

    def stack_buffer(name: str, buffer: SourceNode) -> SourceNode:
        stacks = []
        for index, plan in enumerate(plans):
            matrices = {member: _read_matrices(buffer, member) for member in plan.members}
            if name == "nu" and target.bases[index].fan_in is None:
                matrices = {x: _drop_basis(bases.get(x, {}), v) for x, v in matrices.items()}
            stacks.append(np.stack(list(matrices.values()), 1).reshape(plan.shape))
        leaves = buffer.map_arrays(lambda path, x: None if path in stacked_paths else x)
        return read_source({"stacks": stacks or np.float32(0), "leaves": leaves}, buffer.path)

    return values.replace_children(
        bases=restack_states(target.bases, target.layout, bases),
        inner_state=values["inner_state"].map_fields(stack_buffer, names),
        layout=target.layout,
    )


def rotate_squares_out(basis: dict[str, Any], v: np.ndarray) -> np.ndarray:
    """|Q|² v: the second moments of Q g, if the coordinates of g are uncorrelated."""
    if "u" in basis:
        return abs(basis["u"]) ** 2 @ v
    # Q = I − P Yᴴ is too large to form, but |P Yᴴ|² factors over pairs of columns.
    p, y = basis["w"], basis["v"].conj()

    def multiply_column_pairs(x: Any) -> Any:
        return (x[..., :, None] * x[..., None, :].conj()).reshape(*x.shape[:-1], -1)

    diagonal = (p * y).sum(-1, keepdims=True).real
    products = multiply_column_pairs(p) @ (multiply_column_pairs(y).swapaxes(-1, -2) @ v)
    result = (1 - 2 * diagonal) * v + products.real
    return result.clip(v.min(-2, keepdims=True))  # It is a weighted mean, up to rounding error.


def _drop_basis(bases: dict[Path, Any], v: np.ndarray) -> np.ndarray:
    """A member's second moment outside the fan-in basis that the source may have for it."""
    basis = {name: copy_to_host(x) for (side, name), x in bases.items() if side == "fan_in"}
    return rotate_squares_out(basis, v) if basis else v


def _read_matrices(buffer: SourceNode, member: Member) -> np.ndarray:
    """A member's part of a weight-shaped buffer, as (count, fan-in, fan-out)."""
    leaf = buffer.arrays.get(normalize_path(member.path))
    if leaf is None or member.select_part(get_codes(leaf)).shape != member.shape:
        name = "/".join((buffer.name, *member.path))
        raise_mismatch(f"{name} is missing, or has another shape than its weight.")
    matrices = member.to_matrices(member.select_part(copy_to_host(decode_array(leaf))))
    return matrices.reshape(-1, *matrices.shape[-2:])
