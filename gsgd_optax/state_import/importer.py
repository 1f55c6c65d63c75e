"""`import_state`, which converts a source, matches it, and copies the result to the devices."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gsgd_optax.core import trees
from gsgd_optax.core.trees import Tree
from gsgd_optax.core.validation import as_optimizer
from gsgd_optax.state_import.derived_scalars import recompute_scalars
from gsgd_optax.state_import.format_1.stages import convert_format_1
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
    r"""Convert a saved optimizer state, so that `optimizer` continues that run.

    Use the result in place of `optimizer.init(params)`. It has the same structure, dtypes and
    sharding, and shares no buffer with the arguments. A state does not record hyperparameters, so
    give `optimizer` those of the saved run. If `source` does not match, a `ValueError` names the
    field.

    Args:
        optimizer: The optimizer that continues the run, with the same wrappers as the source's.
        params: The weights $W_k$ that were saved with `source`.
        source: The state of the matching optax optimizer, or a PyTorch optimizer's `state_dict()`
            or a list of them. It may also be this package's state, from an earlier release or with
            another `state_dtype`, `residual_bits` or `roles`. Plain dicts and lists, as a restore
            without a target returns them, work too.
        step_count: The number of steps taken, $k$. By default it is read from `source`.
        param_map: For PyTorch, which parameter belongs to each leaf. It is a dict or a function
            from a leaf's path, such as `"dense/kernel"`, to the parameter's name or index. A pair
            `(name, convert)` also gives a function that converts a NumPy array to the leaf's
            layout. Leaves without an entry are matched by name, or by a shape that occurs once.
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
    templates, structure = trees.flatten(jax.tree.map(_describe_array, state))
    if state_dicts:
        state = import_pytorch_state(
            state, params, state_dicts, step_count, param_map, check_hyperparameters
        )
    else:
        root = read_source(source)
        for convert_source in (convert_format_1, convert_format_2, convert_roles):
            root = convert_source(root, state)
        state = import_remainders(import_scope(state, Scope(root, step_count)), root, params)
    leaves = list(map(_copy_like, jax.tree.leaves(state), templates))
    state = recompute_scalars(optimizer, structure.unflatten(leaves), params)
    triples = zip(leaves, jax.tree.leaves(state), templates, strict=True)
    return structure.unflatten(x if x is new else _copy_like(new, like) for x, new, like in triples)


def _describe_array(x: Any) -> Any:
    """What `_copy_like` needs of an initial array, whose buffer can then be freed."""
    if not isinstance(x, jax.Array):
        return x
    sharding = x.sharding if x.committed else None
    is_weak = jax.typeof(x).weak_type
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding, weak_type=is_weak)


def _copy_like(x: Any, like: Any) -> Any:
    """`x` in a new buffer, with the dtype and sharding of a result of `_describe_array`."""
    if not isinstance(like, jax.ShapeDtypeStruct):
        is_numpy = isinstance(like, np.ndarray | np.generic)
        return np.array(x, like.dtype) if is_numpy else type(like)(x)
    if trees.is_key(like):  # type: ignore[arg-type]
        data = jnp.array(np.asarray(jax.random.key_data(x)))
        x = jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    elif like.weak_type and not like.shape:
        x = jnp.asarray(np.asarray(x, like.dtype).item())
    elif isinstance(x, jax.Array) and like.sharding is not None:
        x = jnp.array(x, like.dtype)
    else:
        x = np.array(x, like.dtype)
    return jax.device_put(x, like.sharding)
