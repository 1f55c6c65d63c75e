"""Switching NNX and Equinox models between training and evaluation mode."""

import enum
import sys
from typing import Any

import jax

from gsgd_optax.core.trees import Tree
from gsgd_optax.training.data.conversion import is_instance_of


class ModeFlag(enum.IntEnum):
    """A true flag that training resets. A layer whose flag the user set to `True` keeps it."""

    EVALUATION = 1


def enter_evaluation_mode(params: Tree) -> Tree:
    return _replace_flags(params, False, ModeFlag.EVALUATION)


def leave_evaluation_mode(params: Tree) -> Tree:
    return _replace_flags(params, ModeFlag.EVALUATION, False)


def _replace_flags(params: Tree, old: Any, new: Any) -> Tree:
    """Return `params` with `new` for `old` in the flags of `Module.eval` and `inference_mode`."""

    def is_nnx_module(node: Any) -> bool:
        return is_instance_of(node, "flax.nnx", "Module")

    def replace_in_node(keys: Any, node: Any) -> Any:
        if not is_nnx_module(node):
            is_flag = keys[-1:] == (jax.tree_util.GetAttrKey("inference"),)
            return new if is_flag and node is old else node
        nnx = sys.modules["flax.nnx"]
        node = nnx.clone(node)
        for _, module in nnx.iter_modules(node):
            for name in ("deterministic", "use_running_average"):
                if vars(module).get(name) is old:
                    setattr(module, name, new)
        return node

    return jax.tree.map_with_path(replace_in_node, params, is_leaf=is_nnx_module)
