"""Format 1's eigenbases, which were stored for each leaf, and the moments that were in them."""

import math
from itertools import pairwise
from typing import Any

import jax
import numpy as np

from gsgd_optax.core import trees
from gsgd_optax.core.trees import Path, Tree
from gsgd_optax.matrix import stacking
from gsgd_optax.matrix.basis import Basis
from gsgd_optax.matrix.roles import ParamRole, infer_roles
from gsgd_optax.stages.eigenbasis import BasisPair, EigenbasisState
from gsgd_optax.state_import.source_tree import SourceNode, decode_array, normalize_path
from gsgd_optax.state_import.stage_fields import get_buffer_shapes

_LINEAR_FIELDS = ("mu", "trace")
# The state does not record `kinds`. These are the default of `eigenbasis`, and that of `auto`.
_ROTATED_KINDS = (("matrix", "head", "embedding"), ("matrix", "head"))


class BasisConverter:
    """Keeps a leaf's basis where the new stage rotates the same axis, and else rotates it out."""

    def __init__(self, stored: SourceNode, params: Tree) -> None:
        self._params = params
        self._bases: dict[Path, Basis] = {}
        self._kept_keys: set[Path] = set()
        for node in stored.iterate_nodes():
            if {"u", "sketch"} <= node.fields.keys():
                # The key is the leaf's path, joined by slashes.
                name = "/".join(node.path[len(stored.path) :])
                arrays = (node[field].arrays.get(()) for field in Basis._fields)
                basis = Basis(*(None if x is None else np.asarray(x) for x in arrays))  # type: ignore[arg-type]
                self._bases[_normalize_name(name)] = basis

    def import_bases(self, state: EigenbasisState) -> Any:
        """The initial `state`'s stacks, with the stored basis wherever one fits."""
        if not isinstance(state.bases, tuple):
            return state.bases
        # Inside a partition, the stage has only some of the leaves.
        paths = get_buffer_shapes(state.inner_state)
        weights = jax.tree.map_with_path(
            lambda keys, x: x if not paths or trees.get_path(keys) in paths else None,
            trees.get_weights(self._params),
        )
        roles, leaves = infer_roles(weights), list(trees.index_by_path(weights).items())
        for kinds in _ROTATED_KINDS:
            plans = stacking.plan_stacks(weights, roles, kinds, is_stored=True)
            if len(plans) == len(state.bases) and all(map(_has_plan, state.bases, plans)):
                return tuple(
                    pair._replace(fan_in=self._import_stack(pair.fan_in, plan, leaves))
                    for pair, plan in zip(state.bases, plans, strict=True)
                )
        return state.bases

    def convert_moment(self, name: str, field: SourceNode) -> SourceNode:
        """A buffer of an inner stage, in the bases that `import_bases` returned."""

        def convert_leaf(path: Path, stored: Any) -> Any:
            key = _get_key(path)
            if key not in self._bases or key in self._kept_keys:
                return stored
            x, basis = np.asarray(decode_array(stored)), self._bases[key]
            rotate = _rotate_out if name in _LINEAR_FIELDS else _rotate_squares_out
            return rotate(basis, x.reshape(*basis.u.shape[:-1], -1)).reshape(x.shape)

        return field.map_arrays(convert_leaf)

    def _import_stack(self, initial: Basis | None, plan: stacking.StackPlan, leaves: Any) -> Any:
        if initial is None:
            return None
        stack, ranges = (
            jax.tree.map(np.array, initial),
            pairwise(np.cumsum((0, *plan.matrix_counts))),
        )
        for (path, leaf), role, (start, stop) in zip(
            plan.select_leaves(leaves), plan.roles, ranges, strict=True
        ):
            basis = self._bases.get(_get_key(path))
            if basis is None or basis.u.shape[-1] != stack.u.shape[-1]:
                continue
            if _has_same_axes(basis, role, leaf.shape):
                self._kept_keys.add(_get_key(path))
                for stacked, array in zip(*map(jax.tree.leaves, (stack, basis)), strict=True):
                    stacked[start:stop] = array.reshape(-1, *array.shape[-2:])
        return stack


def _has_plan(pair: BasisPair, plan: stacking.StackPlan) -> bool:
    return pair.fan_in is None or pair.fan_in.u.shape[:2] == (sum(plan.matrix_counts), plan.fan_in)


def _get_key(path: Path) -> Path:
    return _normalize_name(trees.format_path(path))


def _normalize_name(name: str) -> Path:
    return normalize_path(tuple(name.split("/")))


def _has_same_axes(basis: Basis, role: ParamRole, shape: tuple[int, ...]) -> bool:
    """Format 1 reshaped a leaf to (*stack, fan-in, fan-out), and never transposed it."""
    order = role.get_batch_axes(len(shape)) + role.fan_in_axes + role.fan_out_axes
    stored_shape = math.prod(basis.u.shape[:-2]), basis.u.shape[-2]
    return list(order) == sorted(order) and role.get_matrix_shape(shape)[:2] == stored_shape


def _rotate_out(basis: Basis, x: np.ndarray) -> np.ndarray:
    return np.asarray(basis.rotate_out(x, "highest"))  # type: ignore[arg-type]


def _rotate_squares_out(basis: Any, v: np.ndarray) -> np.ndarray:
    """|Q|² v: the second moments of Q g, if the coordinates of g are uncorrelated."""
    if basis.p is None:
        return abs(basis.u) ** 2 @ v
    # Q = I − P Yᴴ is too large to form, but |P Yᴴ|² factors over pairs of columns.
    p, y = basis.p, (np.eye(*basis.u.shape[-2:], dtype=basis.u.dtype) - basis.u).conj()

    def multiply_column_pairs(x: Any) -> Any:
        return (x[..., :, None] * x[..., None, :].conj()).reshape(*x.shape[:-1], -1)

    diagonal = (p * y).sum(-1, keepdims=True).real
    products = multiply_column_pairs(p) @ (multiply_column_pairs(y).swapaxes(-1, -2) @ v)
    result = (1 - 2 * diagonal) * v + products.real
    return result.clip(v.min(-2, keepdims=True))  # It is a weighted mean, up to rounding error.
