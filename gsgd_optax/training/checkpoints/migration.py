"""Reading a training state whose optimizer state may have the layout of an earlier format."""

import ast
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from gsgd_optax.core import trees
from gsgd_optax.precision.master_weights import master_weights
from gsgd_optax.state_import import import_state
from gsgd_optax.training import optimizer_state, run_state, sharding
from gsgd_optax.training.train_step import TrainState

_KEY_PATTERN = re.compile(r"""\.(\w+)|\[('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")\]|\[([^\]]*)\]""")


def read_train_state(
    read_arrays: Callable[[dict[str, Any]], dict[str, Any]],
    settings: dict[str, Any],
    state_type: TrainState,
    optimizer: Any,
    mesh: Any,
) -> TrainState:
    """`read_arrays` fills targets by name, and the stored `settings` describe the stored arrays."""
    all_targets = targets = run_state.name_state_arrays(state_type)
    stored_types = {name: x for name, x in settings.items() if name.startswith("opt_state")}
    opt_targets = run_state.name_arrays({"opt_state": state_type.opt_state})
    needs_import = stored_types != run_state.describe_arrays(opt_targets)
    if needs_import:
        targets = {name: x for name, x in targets.items() if name not in opt_targets}
        targets |= {name: _make_host_target(text) for name, text in stored_types.items()}
    arrays = read_arrays(targets)
    leaves = [arrays.get(name, x) for name, x in all_targets.items()]
    state = jax.tree.unflatten(jax.tree.structure(state_type), leaves)
    if not needs_import:
        return state
    source = _nest_arrays({name: arrays[name] for name in stored_types})
    imported = import_state(master_weights(optimizer), state.variables.weights, source)
    opt_state = optimizer_state.adopt_state(imported, state_type.opt_state, "The stored state")
    return state._replace(opt_state=sharding.place_like(mesh, opt_state, state_type.opt_state))


def _make_host_target(description: str) -> np.ndarray:
    """Return a placeholder array for a description such as `float32[40, 3]`."""
    dtype, shape = description.removesuffix("]").split("[")
    dtype = "uint32" if dtype.startswith("key") else dtype
    return np.broadcast_to(np.zeros((), jax.numpy.dtype(dtype)), ast.literal_eval(f"[{shape}]"))


def _nest_arrays(arrays: dict[str, np.ndarray]) -> trees.Tree:
    """Convert names such as `opt_state[0].kept['mu']` into nested dicts with string keys."""
    root: dict[str, Any] = {}
    for name, array in arrays.items():
        matches = _KEY_PATTERN.findall(name.removeprefix("opt_state"))
        keys = [field or index or ast.literal_eval(quoted) for field, quoted, index in matches]
        *parents, last = ["opt_state", *keys]
        node = root
        for key in parents:
            node = node.setdefault(key, {})
        node[last] = array
    return root.get("opt_state", {})
