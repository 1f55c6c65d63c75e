"""Nesterov's lookahead, as a transform of the gradient function or of the optimizer."""

from collections.abc import Callable
from typing import Any

import jax
import optax

from gsgd_optax.core import sharding, trees
from gsgd_optax.core.trees import Path, Tree
from gsgd_optax.core.validation import Transformation, as_optimizer
from gsgd_optax.precision.master_weights import master_weights
from gsgd_optax.stages.heavy_ball import HeavyBallState, LookaheadHeavyBallState
from gsgd_optax.wrappers.accessors import add_offsets, lookahead_params, replace_leaves
from gsgd_optax.wrappers.state_tree import (
    AtLookaheadState,
    compute_lookahead_offsets,
    iterate_states,
)


def nesterov_lookahead(grad_fn: Callable[..., Any]) -> Callable[..., Any]:
    r"""Turn `grad_fn(params, *args)` into `f(params, opt_state, *args)`, taken at the lookahead.

    $$g = \nabla f\big(W_k + \beta_k (W_k - W_{k-1})\big)$$

    `grad_fn` is a `jax.grad` or a `jax.value_and_grad`, and `params` stay $W_k$. With a secant
    policy, pass `grad_point=gx.lookahead_params(params, opt_state)` to `update`.

    Examples:
        >>> opt = optax.chain(gx.heavy_ball(0.9), gx.lr_schedule(0.1))
        >>> grad_fn = gx.nesterov_lookahead(jax.grad(lambda x: x**2 / 2))
        >>> x, state = 1.0, opt.init(1.0)
        >>> for _ in range(2):
        ...     update, state = opt.update(grad_fn(x, state), state, x)
        ...     x = optax.apply_updates(x, update)
        >>> print(x)
        0.7290
    """

    def evaluate_at_lookahead(
        params: Tree, opt_state: optax.OptState, *args: Any, **kwargs: Any
    ) -> Any:
        return grad_fn(lookahead_params(params, opt_state), *args, **kwargs)

    return evaluate_at_lookahead


def at_lookahead(optimizer: Any) -> Transformation:
    r"""Hold `params` at the lookahead point, so that an unchanged loop takes its gradient there.

    The loop's params are $y_k = W_k + \beta_k (W_k - W_{k-1})$. The optimizer, which must have a
    `heavy_ball`, still sees $W_k$, and `eval_params` returns it.

    Examples:
        >>> opt = gx.at_lookahead(optax.chain(gx.heavy_ball(0.9), gx.lr_schedule(0.1)))
        >>> y, state = 1.0, opt.init(1.0)
        >>> for _ in range(2):
        ...     update, state = opt.update(jax.grad(lambda x: x**2 / 2)(y), state, y)
        ...     y = optax.apply_updates(y, update)
        >>> print(gx.eval_params(y, state))
        0.7290
    """
    inner = as_optimizer(optimizer)

    def is_heavy_ball(node: Any) -> bool:
        return isinstance(node, HeavyBallState)

    def init_state(params: Tree) -> AtLookaheadState:
        state = inner.init(params)
        lookahead_params(params, state)  # Raises if there is no such point.
        # The type of its state tells each heavy_ball, however deeply wrapped, to move the point.
        return AtLookaheadState(
            jax.tree.map(
                lambda node: LookaheadHeavyBallState(*node) if is_heavy_ball(node) else node,
                state,
                is_leaf=is_heavy_ball,
            )
        )

    def update_state(grads: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Any, Any]:
        point = params
        if point is not None:
            offsets: dict[Path, jax.Array] = {}
            for node in iterate_states(state.inner_state):
                if node.has_type(LookaheadHeavyBallState) and not node.is_at_lookahead:
                    offsets |= compute_lookahead_offsets(node)
            extra = {"grad_point": point, **extra, "lookahead_point": point}
            params = replace_leaves(point, add_offsets(trees.index_by_path(point), offsets, -1))
        updates, inner_state = inner.update(grads, state.inner_state, params, **extra)
        if point is not None:
            updates = jax.tree.map(sharding.match_sharding, updates, point, is_leaf=trees.is_none)
        return updates, AtLookaheadState(inner_state)

    return master_weights(Transformation(init_state, update_state))
