"""`import_state`."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from gsgd_optax.core import trees
from gsgd_optax.core.trees import Tree
from gsgd_optax.core.validation import as_optimizer
from gsgd_optax.state_import.arrays import copy_like, describe_array
from gsgd_optax.state_import.derived_scalars import recompute_scalars
from gsgd_optax.state_import.format_1 import convert_format_1
from gsgd_optax.state_import.format_2 import convert_format_2
from gsgd_optax.state_import.matching import import_scope
from gsgd_optax.state_import.pytorch_state import get_state_dicts, import_pytorch_state
from gsgd_optax.state_import.remainders import import_remainders
from gsgd_optax.state_import.role_changes import convert_roles
from gsgd_optax.state_import.scope import Scope
from gsgd_optax.state_import.source_tree import read_source


def import_state(
    optimizer: Any,
    params: Tree,
    source: Any,
    *,
    step_count: int | None = None,
    param_map: Mapping[str, Any] | Callable[[str], Any] | None = None,
    check_hyperparameters: bool = True,
) -> Any:
    r"""Return a state of `optimizer` that continues the run of another optimizer's state.

    The result has the structure, dtypes and sharding of `optimizer.init(params)`, and its own
    buffers. Hyperparameters are the optimizer's. A source that does not match raises a
    `ValueError` that names the field.

    Args:
        optimizer: The optimizer that continues the run, with the same wrappers as the source's.
        params: The weights $W_k$ that were saved with `source`.
        source: The state of the matching optax optimizer, a PyTorch optimizer's `state_dict()` or
            a list of them, or this package's state in another `state_dtype`, `residual_bits` or
            format. It may have been restored without a target.
        step_count: $k$, where the source stores none, or to override it.
        param_map: For PyTorch, a dict or a function from a leaf's path, such as `"dense/kernel"`,
            to its parameter's name or index, or to a pair of that and a function that converts a
            NumPy array to the leaf's layout. Leaves without an entry are matched by name, or by a
            shape that occurs once.
        check_hyperparameters: For PyTorch, whether to raise if the source has other `betas`, or
            groups with different learning rates that share one optimizer here.

    Examples:
        >>> params, old = jnp.zeros(2), optax.adam(0.1)
        >>> _, source = old.update(jnp.ones(2), old.init(params))
        >>> state = gx.import_state(gx.adam(0.1), params, source)
        >>> print(optax.tree.get(state, "count"), optax.tree.get(state, "mu"))
        1 [0.1 0.1]
    """
    optimizer, state_dicts = as_optimizer(optimizer), get_state_dicts(source)
    if step_count is not None and not (
        np.issubdtype(np.asarray(step_count).dtype, np.integer) and 0 <= step_count < 2**31
    ):
        raise ValueError(f"step_count must be an integer in [0, 2**31), got {step_count!r}")
    if param_map is not None and not state_dicts:
        raise ValueError(
            "param_map is for a PyTorch state_dict: other sources are matched by path."
        )
    state = optimizer.init(params)
    templates, structure = trees.flatten(jax.tree.map(describe_array, state))
    if state_dicts:
        state = import_pytorch_state(
            state, params, state_dicts, step_count, param_map, check_hyperparameters
        )
    else:
        root = convert_roles(
            convert_format_2(convert_format_1(read_source(source), state), state), state
        )
        state = import_remainders(
            import_scope(state, Scope(root, step_count), params), root, params
        )
    leaves = list(map(copy_like, jax.tree.leaves(state), templates))
    state = recompute_scalars(optimizer, structure.unflatten(leaves), params)
    triples = zip(leaves, jax.tree.leaves(state), templates, strict=True)
    return structure.unflatten(x if x is new else copy_like(new, like) for x, new, like in triples)
