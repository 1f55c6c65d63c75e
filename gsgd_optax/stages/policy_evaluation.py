"""Calling a policy for α_k."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gsgd_optax.extend import Scalar, StateAccessor, Tree, UpdateContext
from gsgd_optax.stages.rules import Policy

PolicyLike = Policy | Callable[[jax.Array, Scalar, Tree, Tree], Scalar]
_RESERVED_KEYWORDS = ("k", "alpha0", "params", "grad", "state", "lookahead_point")


def evaluate_policy(
    policy: PolicyLike,
    alpha0: Scalar,
    direction: Tree,
    context: UpdateContext,
    state: StateAccessor,
) -> Scalar:
    """α_k. A `Policy`'s new state is stored in `state`."""
    params = context.require("params")
    k, alpha0 = state.count.astype(state.dtype), jnp.asarray(alpha0, state.dtype)
    if isinstance(policy, Policy):
        extra = _collect_extra_args(direction, context)
        alpha, new_state = policy.update(
            k, alpha0, params, context.g, state["policy_state"], **extra
        )
        state.set_value("policy_state", new_state)
    else:
        alpha = policy(k, alpha0, params, context.g)
    if jnp.ndim(alpha):
        raise ValueError(f"policy must return one scalar, got shape {jnp.shape(alpha)}")
    return state.cast_scalar(jnp.real(alpha))


def _collect_extra_args(direction: Tree, context: UpdateContext) -> dict[str, Any]:
    extra = {name: x for name, x in context.extra_args.items() if name not in _RESERVED_KEYWORDS}
    if context.w is None or "direction" in context.writers:
        extra |= {"w": jax.tree.map(lambda g: jnp.ones_like(g.real), context.g), "m": direction}
    else:
        extra |= {"w": context.w, "m": context.g if context.m is None else context.m}
    if extra.get("value_fn") is not None:
        extra |= {"value_fn": context.compute_loss, "multiply_hessian": context.multiply_hessian}
    return extra | {
        "direction": direction,
        "grad_point": context.get_point(),
        "leaf_scales": context.leaf_scales,
        "is_direction_transformed": "direction" in context.writers,
    }
