"""A table of the parameter roles."""

from typing import Any

import jax
import jax.numpy as jnp

from gsgd_optax.core import trees
from gsgd_optax.core.trees import Tree
from gsgd_optax.matrix.param_role import ParamRole, Shape
from gsgd_optax.matrix.roles import infer_roles, split_model


def describe_params(params: Tree, roles: Any = None) -> None:
    r"""Print the role, fan-in, fan-out and batch size that the matrix optimizers use for each $W$.

    Use it to check the roles of a new model. The last column shows whether a role was inferred
    from names and shapes, traced by `trace_roles`, or given as an override.

    Args:
        params: Any pytree of weights, or an NNX model.
        roles: Overrides, as the optimizers take them. This is a pytree with the structure of
            `params` or of a part of it, or a function of a path such as `"block/mlp/kernel"`. An
            entry is a name such as `"head"`, a `ParamRole`, or None to keep the inferred role. An
            entry in place of a subtree applies to all its leaves.

    Examples:
        >>> gx.describe_params({"embed": jnp.ones((100, 8)), "w": jnp.ones((8, 32))})
        path   shape     role              fan-in  fan-out  batch  source
        embed  (100, 8)  embedding (tied)  100     8        1      inferred
        w      (8, 32)   matrix            8       32       1      inferred
    """
    params = split_model(params)[0]
    rows = [("path", "shape", "role", "fan-in", "fan-out", "batch", "source")]
    leaf_roles = jax.tree.leaves(infer_roles(params, roles))
    for (path, x), role in zip(trees.index_by_path(params).items(), leaf_roles, strict=True):
        if trees.is_float(x):
            shape, kind = jnp.shape(x), role.kind + " (tied)" * role.is_tied
            sizes = _format_sizes(role, shape)
            rows.append((trees.format_path(path), str(shape), kind, *sizes, role.source))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _format_sizes(role: ParamRole, shape: Shape) -> tuple[str, str, str]:
    """Fan-in, fan-out and batch size. Equal parts count as a batch, and unequal ones as a sum."""
    if role.kind == "vector":
        return "", "", ""
    batch_sizes, *fans = zip(*map(role.get_matrix_shape, role.get_part_shapes(shape)), strict=True)
    fan_in, fan_out = ("+".join(map(str, x if len(set(x)) > 1 else x[:1])) for x in fans)
    return fan_in, fan_out, str(batch_sizes[0] if "+" in fan_in + fan_out else sum(batch_sizes))
