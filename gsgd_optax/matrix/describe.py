"""A table of the parameter roles."""

import sys
from typing import Any

import jax
import jax.numpy as jnp

from gsgd_optax.core import trees
from gsgd_optax.core.trees import Tree
from gsgd_optax.matrix.roles import infer_roles


def describe_params(params: Tree, roles: Any = None) -> None:
    r"""Print the role, fan-in, fan-out and batch size that the matrix optimizers use for each $W$.

    Args:
        params: Any pytree of weights, or an NNX model.
        roles: Overrides, as the optimizers take them: a pytree with the structure of `params`, a
            prefix or a part of it, or a function of a path such as `"block/mlp/kernel"`. Each entry
            is a kind, a `ParamRole`, or None to keep the inferred role.

    Examples:
        >>> gx.describe_params({"embed": jnp.ones((100, 8)), "w": jnp.ones((8, 32))})
        path   shape     role       fan-in  fan-out  batch
        embed  (100, 8)  embedding  100     8        1
        w      (8, 32)   matrix     8       32       1
    """
    nnx = sys.modules.get("flax.nnx")
    if nnx is not None and isinstance(params, nnx.Module):
        params = nnx.state(params, nnx.Param)
    rows: list[tuple[str, ...]] = [("path", "shape", "role", "fan-in", "fan-out", "batch")]
    leaf_roles = jax.tree.leaves(infer_roles(params, roles))
    for (path, x), role in zip(trees.index_by_path(params).items(), leaf_roles, strict=True):
        if trees.is_float(x):
            batch_size, *fans = role.get_matrix_shape(jnp.shape(x))
            sizes = ("",) * 3 if role.kind == "vector" else (*map(str, fans), str(batch_size))
            rows.append((trees.format_path(path), str(jnp.shape(x)), role.kind, *sizes))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
