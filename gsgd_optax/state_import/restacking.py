"""Moving a source's arrays into the stacks of the optimizer's matrix stages."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from gsgd_optax.core.trees import Path
from gsgd_optax.matrix.stack_layout import StackedTree
from gsgd_optax.matrix.stack_plan import Member, StackPlan, decode_plans
from gsgd_optax.stages.eigenbasis import BasisPair, EigenbasisState
from gsgd_optax.state_import.arrays import copy_to_host, get_codes
from gsgd_optax.state_import.source_tree import (
    SourceNode,
    decode_array,
    normalize_path,
    raise_mismatch,
    read_source,
)
from gsgd_optax.state_import.stage_tree import list_stages

# A member's arrays, each with the member's matrices along its first axis, or None if it has none.
FindArrays = Callable[[StackPlan, Member], dict[Path, Any] | None]


def restack_states(
    initial: Any, plans: tuple[StackPlan, ...], find_arrays: FindArrays
) -> SourceNode:
    """A state for each stack. A member keeps its `initial` arrays unless others fit it."""
    stacks = []
    for plan, state in zip(plans, initial if plans else (), strict=True):
        arrays = {path: copy_to_host(x) for path, x in read_source(state).arrays.items()}
        for index, member in enumerate(plan.members):
            views = {path: x[index :: len(plan.members)] for path, x in arrays.items()}
            found = find_arrays(plan, member) or {}
            if jax.tree.map(np.shape, found) == jax.tree.map(np.shape, views):
                for path, view in views.items():
                    view[...] = copy_to_host(found[path])
        stacks.append(SourceNode.from_arrays((), arrays))
    return SourceNode(()).with_children(stacks) if plans else read_source(initial)


def restack_eigenbasis(
    values: SourceNode, target: EigenbasisState, find_bases: FindArrays
) -> SourceNode:
    """The `values` of an `eigenbasis` with weight-shaped buffers, in the layout of `target`."""
    plans = decode_plans(target.layout)
    fields = (
        x for stage in list_stages(target.inner_state) for x in stage.values._asdict().items()
    )
    names = {name for name, x in fields if isinstance(get_codes(x), StackedTree)}
    names |= {"nu", "variance"} if names & {"nu", "variance"} else set()

    def stack_buffer(buffer: SourceNode) -> SourceNode:
        def get_matrices(plan: StackPlan, pair: BasisPair, member: Member) -> Any:
            leaf = buffer.arrays.get(normalize_path(member.path))
            if leaf is None or member.select_part(get_codes(leaf)).shape != member.shape:
                name = "/".join((buffer.name, *member.path))
                raise_mismatch(f"{name} is missing, or has another shape than its weight.")
            x = member.to_matrices(member.select_part(copy_to_host(decode_array(leaf))))
            if pair.fan_in is not None or buffer.path[-1] != "nu":
                return x
            arrays = (find_bases(plan, member) or {}).items()  # Of a basis that the target lacks.
            basis = {path[1]: copy_to_host(y) for path, y in arrays if path[0] == "fan_in"}
            if not basis:
                return x
            return rotate_squares_out(basis, x.reshape(-1, *x.shape[-2:])).reshape(x.shape)

        stacks = [
            np.concatenate([get_matrices(plan, pair, x) for x in plan.members], -3).reshape(
                plan.shape
            )
            for plan, pair in zip(plans, target.bases if plans else (), strict=True)
        ]
        stacked = {normalize_path(member.path) for plan in plans for member in plan.members}
        leaves = buffer.map_arrays(lambda path, x: None if path in stacked else x)
        return buffer.with_children(
            {"stacks": read_source(stacks or np.float32(0)), "leaves": leaves}
        )

    return values.replace_children(
        bases=restack_states(target.bases, plans, find_bases),
        inner_state=_map_fields(stack_buffer, names, values["inner_state"]),
        layout=read_source(target.layout),
    )


def rotate_squares_out(basis: Any, v: np.ndarray) -> np.ndarray:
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


def _map_fields(
    function: Callable[[SourceNode], SourceNode], names: set[str], node: SourceNode
) -> SourceNode:
    children = node.children.items()
    return node.replace_children(
        **{
            key: function(x) if key in names else _map_fields(function, names, x)
            for key, x in children
        }
    )
