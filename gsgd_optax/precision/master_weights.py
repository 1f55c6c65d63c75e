"""Float32 precision for 16-bit weights."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from gsgd_optax.core import sharding, trees
from gsgd_optax.core.trees import Path, Tree
from gsgd_optax.core.update_context import UpdateContext
from gsgd_optax.core.validation import as_optimizer
from gsgd_optax.precision.remainder import (
    REMAINDER_DTYPES,
    add_remainder,
    get_bit_count,
    split_step,
)
from gsgd_optax.precision.rounding import make_keys


class MasterWeightsState(NamedTuple):
    r"""The state of `master_weights` over 16-bit leaves: $r$, and the inner optimizer's state.

    Examples:
        >>> state = gx.sgd(0.1).init(jnp.ones(2, jnp.bfloat16))
        >>> isinstance(state, gx.MasterWeightsState), state.remainder.dtype.name
        (True, 'int16')
    """

    remainder: Tree
    inner_state: optax.OptState
    rounding_count: Any = 0


def is_narrow(leaf: Any) -> bool:
    return trees.is_float(leaf) and jnp.result_type(leaf).itemsize < 4


def _widen(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.float32) if is_narrow(x) else x, tree)


_MIN_SHARED_SIZE = 2**14  # Smaller leaves gain nothing from reusing a buffer in `split_step`.
_add_remainder = jax.jit(add_remainder, inline=True)
_split_step = jax.jit(split_step, static_argnums=(4, 5), inline=True)


def get_master_weight(weight: Any, remainder: jax.Array | None) -> Any:
    """A weight in float32 or wider, with its remainder if it has one."""
    if remainder is None or not is_narrow(weight):
        return _widen(weight)
    return _add_remainder(weight, remainder)


def master_weights(
    optimizer: Any, *, residual_bits: int | None = None
) -> optax.GradientTransformationExtraArgs:
    r"""Make 16-bit weights learn, by keeping the remainder $r$ that rounding drops.

    $$W_{k+1} = \mathrm{round}(W_k + r_k + u_k), \qquad r_{k+1} = W_k + r_k + u_k - W_{k+1}$$

    The inner optimizer sees the float32 weights $W_k + r_k$ and gives $u_k$. Without 16-bit leaves
    the state is the inner state. `lr_schedule` and every preset apply this themselves, so it is
    needed only around an optax optimizer, or around a chain that changes a finished update.

    Args:
        optimizer: Any optax optimizer.
        residual_bits: The width of $r$: 16, 8 or 0. What it cannot hold is rounded stochastically.
            By default, the width that `optimizer` would use by itself, or else 16.

    Examples:
        >>> opt = gx.master_weights(optax.sgd(1e-3))
        >>> weight = jnp.bfloat16(1)
        >>> state = opt.init(weight)
        >>> for _ in range(250):
        ...     update, state = opt.update(jnp.bfloat16(1), state, weight)
        ...     weight = optax.apply_updates(weight, update)
        >>> print(weight)
        0.75
    """
    inner = as_optimizer(optimizer)
    if residual_bits not in (None, *REMAINDER_DTYPES):
        raise ValueError(f"residual_bits must be None, 16, 8 or 0, got {residual_bits!r}")

    def init_state(params: Tree) -> optax.OptState:
        params = trees.materialize(params)
        if not any(map(is_narrow, jax.tree.leaves(params))):
            return inner.init(params)
        bit_counts = _find_bit_counts(inner, params) if residual_bits is None else {}
        default = 16 if residual_bits is None else residual_bits

        def init_remainder(keys: Any, weight: Any) -> jax.Array | None:
            dtype = REMAINDER_DTYPES[bit_counts.get(trees.get_path(keys), default)]
            return sharding.full_like(weight, 0, dtype) if dtype and is_narrow(weight) else None

        remainder = jax.tree.map_with_path(init_remainder, params)
        rounding_count = sharding.replicate_on_mesh(jnp.zeros([], jnp.uint32), params)
        return MasterWeightsState(remainder, inner.init(_widen(params)), rounding_count)

    def update_state(grads: Any, state: Any, params: Tree = None, **extra: Any) -> tuple[Any, Any]:
        if not isinstance(state, MasterWeightsState):
            if any(map(is_narrow, jax.tree.leaves(params))):
                raise ValueError(
                    "params has 16-bit leaves but this state was made without any, so small "
                    "updates would be lost: call init on the 16-bit params."
                )
            return inner.update(grads, state, params, **extra)
        if params is None:
            raise ValueError("16-bit weights need params: call update(grads, state, params)")
        masters = jax.tree.map(get_master_weight, params, state.remainder)
        if isinstance(grads, UpdateContext):
            aligned = grads.input_grads
            grads = dataclasses.replace(
                grads, params=trees.get_weights(masters), input_params=masters
            )
        else:
            aligned, grads = trees.align_gradients(grads, params), _widen(grads)
        if "grad" in extra:
            extra["grad"] = _widen(extra["grad"])
        steps, inner_state = inner.update(grads, state.inner_state, masters, **extra)

        updates, remainder = _split_steps(params, masters, steps, aligned, state)
        return updates, MasterWeightsState(remainder, inner_state, state.rounding_count + 1)

    return optax.GradientTransformationExtraArgs(init_state, update_state)


def _find_bit_counts(optimizer: Any, params: Tree) -> dict[Path, int]:
    """The width of the remainder that the optimizers inside `optimizer` would give each leaf."""
    try:
        state = jax.eval_shape(lambda: optimizer.init(params))
    except ValueError:  # It needs float32 weights, as inject_hyperparams does by default.
        return {}
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, MasterWeightsState))
    return {
        path: get_bit_count(remainder)
        for node in nodes
        if isinstance(node, MasterWeightsState)
        for path, remainder in trees.index_by_path(node.remainder, trees.is_none).items()
    }


def _split_steps(
    params: Tree, masters: Tree, steps: Tree, grads: Tree, state: MasterWeightsState
) -> tuple[Tree, Tree]:
    """Split each float32 step into an update that survives rounding, and the new remainder."""
    weights, structure = trees.flatten(params)
    masters, updates, grads, remainders = map(
        structure.flatten_up_to, (masters, steps, grads, state.remainder)
    )
    keys, dependency = make_keys(state.rounding_count, "remainder"), jnp.asarray(True)
    for i, (weight, old) in enumerate(zip(weights, remainders, strict=True)):
        if not is_narrow(weight):
            continue
        if grads[i] is None:
            updates[i] = sharding.full_like(weight, 0, weight.dtype)
            continue
        dtype = trees.promote_dtypes(weight.dtype, jnp.result_type(grads[i]))
        step = trees.cast(updates[i], jnp.float32)
        update, new = _split_step(
            masters[i], step, weight, next(keys), dtype, get_bit_count(old), dependency
        )
        updates[i] = sharding.match_sharding(update, weight)
        remainders[i] = None if old is None else sharding.match_sharding(new, old)
        is_on_one_device = isinstance(new, jax.core.Tracer) and sharding.get_mesh(new).empty
        if is_on_one_device and new.size >= _MIN_SHARED_SIZE:
            dependency = new.ravel()[0] > 0
    return structure.unflatten(updates), structure.unflatten(remainders)
