"""The roles of a tree of parameters: the inferred ones, with the user's overrides."""

import functools
import sys
from collections.abc import Callable
from dataclasses import replace
from numbers import Integral
from typing import Any

import jax

from gsgd_optax.core import trees
from gsgd_optax.core.trees import Path, Tree
from gsgd_optax.matrix.param_role import KINDS, ParamRole, Shape
from gsgd_optax.matrix.role_inference import get_trained_shape, infer_leaf_roles

__all__ = ["ParamRole", "infer_roles", "split_model"]


def infer_roles(params: Tree, roles: Any = None) -> Tree:
    """A `ParamRole` at each leaf of `params`. `roles` overrides them, as in `describe_params`."""
    leaves = [(trees.get_path(keys), x) for keys, x in jax.tree.leaves_with_path(params)]
    overrides = _read_overrides(roles, params, [path for path, _ in leaves])
    entries = zip(leaves, infer_leaf_roles(params), overrides, strict=True)
    leaf_roles = [
        role if override is None else _apply_override(path, get_trained_shape(x), role, override)
        for (path, x), role, override in entries
    ]
    is_tied = all(role.kind != "head" for role in leaf_roles)
    leaf_roles = [replace(x, is_tied=is_tied) if x.is_tied is None else x for x in leaf_roles]
    return jax.tree.unflatten(jax.tree.structure(params), leaf_roles)


def split_model(model: Any) -> tuple[Tree, Tree, Callable[[Tree, Tree], Any]]:
    """The params, the other state, and a function that merges them. Only an NNX model has both."""
    nnx = sys.modules.get("flax.nnx")
    if nnx is None or not isinstance(model, nnx.Module):
        return model, None, lambda params, _: params
    graph, params, other_state = nnx.split(model, nnx.Param, ...)
    return params, other_state, functools.partial(nnx.merge, graph)


def _read_overrides(roles: Any, params: Tree, paths: list[Path]) -> list[Any]:
    """The entry of `roles` for each of `paths`, or None."""
    if trees.is_function(roles, params):
        return [roles(trees.format_path(path)) for path in paths]
    entries = trees.index_by_path(roles, trees.is_none)
    unknown_paths = entries.keys() - {path[:n] for path in paths for n in range(len(path) + 1)}
    if unknown_paths and paths and not _has_hidden_leaves(params):
        raise ValueError(
            f"roles names {trees.format_path(min(unknown_paths))}, which params lacks: give it the "
            "structure of params, or of a part of them."
        )
    return [next(iter(trees.look_up_prefix(entries, path)), None) for path in paths]


def _has_hidden_leaves(params: Tree) -> bool:
    """Whether a partition or a filter has removed leaves, which `roles` may still name."""

    def is_hidden(node: Any) -> bool:
        return node is None or trees.is_masked(node)

    return any(map(is_hidden, jax.tree.leaves(params, is_leaf=is_hidden)))


def _apply_override(path: Path, shape: Shape, inferred: ParamRole, override: Any) -> ParamRole:
    role = ParamRole(override) if isinstance(override, str) else override
    name, ndim = trees.format_path(path), len(shape)
    if not isinstance(role, ParamRole) or role.kind not in KINDS:
        raise ValueError(f"roles at {name} must be one of {KINDS} or a ParamRole, got {override!r}")
    if role.kind == "vector" or ndim < 2:  # A role for a whole module leaves its biases vectors.
        return ParamRole("vector", source=role.source)
    if role.is_tied and role.kind != "embedding":
        raise ValueError(f"roles at {name} sets is_tied, which needs kind='embedding', got {role}")
    axes_lists = role.fan_in_axes, role.fan_out_axes
    if not any(axes_lists):
        default = ParamRole("matrix", (-2,), (-1,)) if inferred.kind == "vector" else inferred
        axes_lists = default.fan_in_axes, default.fan_out_axes
    fan_in, fan_out = (tuple(a + ndim if a < 0 else a for a in axes) for axes in axes_lists)
    if len({*fan_in, *fan_out} & {*range(ndim)}) < len(fan_in + fan_out):
        raise ValueError(f"roles at {name} must name distinct axes of {shape}, got {role}")
    axis, sizes = role.split_axis, tuple(role.split_sizes)
    if axis is not None or sizes:
        axis = axis + ndim if axis is not None and axis < 0 else axis
        are_sizes_valid = all(isinstance(size, Integral) and size > 0 for size in sizes)
        if axis not in fan_in + fan_out or not are_sizes_valid or sum(sizes) != shape[axis]:
            raise ValueError(
                f"roles at {name} must have a split_axis among the fan-in and fan-out axes of "
                f"{shape}, and positive integer split_sizes that sum to its length, got {role}"
            )
    return ParamRole(role.kind, fan_in, fan_out, axis, sizes, role.is_tied, role.source)
