"""The names and type descriptions that a run's arrays have in a checkpoint, in both directions."""

import ast
import functools
import re
from typing import Any

import jax
import jax.numpy as jnp

from gsgd_optax.core.trees import Tree
from gsgd_optax.training.train_step import TrainState

_KEY_PATTERN = re.compile(r"""\.(\w+)|\[('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")\]|\[([^\]]*)\]""")
_KEY_IMPLEMENTATIONS = {"key<fry>": "threefry2x32", "key<rbg>": "rbg", "key<urbg>": "unsafe_rbg"}


def name_arrays(parts: dict[str, Tree]) -> dict[str, Any]:
    """Return each leaf under the name that it has in a checkpoint."""
    return {
        part + jax.tree_util.keystr(keys): leaf
        for part, tree in parts.items()
        for keys, leaf in jax.tree.leaves_with_path(tree)
    }


def name_state_arrays(state: TrainState) -> dict[str, Any]:
    """The order is that of `jax.tree.leaves(state)`."""
    names = "params", "model_state", "opt_state", "multi_steps_loss", "eval_model_state"
    return name_arrays(dict(zip(names, (*state.variables, *state[1:]), strict=True)))


def describe_arrays(arrays: dict[str, Any]) -> dict[str, str]:
    return {name: f"{x.dtype}{list(x.shape)}" for name, x in arrays.items()}


def parse_type(description: str, sharding: Any = None) -> jax.ShapeDtypeStruct:
    """Convert a description such as `float32[40, 3]`."""
    name, _, shape = description.partition("[")
    implementation = _KEY_IMPLEMENTATIONS.get(name)
    dtype = jax.random.key(0, impl=implementation).dtype if implementation else jnp.dtype(name)
    return jax.ShapeDtypeStruct(ast.literal_eval(f"[{shape}"), dtype, sharding=sharding)


def parse_path(name: str) -> tuple[str | int, ...]:
    """Convert a name such as `opt_state[0].kept['mu']` into `(0, "kept", "mu")`."""
    return tuple(
        ast.literal_eval(quoted or index) if quoted or index.isdigit() else field or index
        for field, quoted, index in _KEY_PATTERN.findall(name)
    )


def nest_arrays(arrays: dict[tuple[Any, ...], Any]) -> Tree:
    """Convert arrays by path into nested dicts."""
    root: dict[Any, Any] = {}
    for path, array in arrays.items():
        *parents, last = None, *path
        functools.reduce(lambda node, key: node.setdefault(key, {}), parents, root)[last] = array
    return root.get(None, {})
