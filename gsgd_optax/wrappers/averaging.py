"""A moving average of the weights."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from gsgd_optax.core import sharding, trees
from gsgd_optax.core.state import evaluate_schedule
from gsgd_optax.core.trees import Tree
from gsgd_optax.core.validation import ScalarOrSchedule, Transformation, as_optimizer, check_decay
from gsgd_optax.precision.master_weights import master_weights
from gsgd_optax.wrappers.accessors import eval_params
from gsgd_optax.wrappers.state_tree import get_array


class AveragedParamsState(NamedTuple):
    """The average of the earlier iterates, and the share that the current one has beside them."""

    average: Tree
    step_count: jax.Array
    bias_correction: jax.Array
    current_share: jax.Array
    inner_state: optax.OptState

    def get_eval_params(self, weights: dict[Any, jax.Array]) -> dict[Any, jax.Array]:
        share = get_array(self.current_share)
        averages = jax.tree.leaves_with_path(self.average)
        return {path: _interpolate(x, weights[path], share) for path, x in averages}


def _interpolate(average: jax.Array, weight: jax.Array, share: jax.Array) -> jax.Array:
    def mix_arrays(average: jax.Array, weight: jax.Array, share: jax.Array) -> jax.Array:
        is_replaced = (share == 1) | (average == weight)  # A constant infinity stays one.
        return jnp.where(is_replaced, weight, average + share * (weight - average))

    mixed = sharding.with_auto_axes(mix_arrays, like=average)(average, weight, share)
    return sharding.match_sharding(mixed.astype(average.dtype), average)


def average_params(optimizer: Any, decay: ScalarOrSchedule = 0.999) -> Transformation:
    r"""Keep a moving average of the iterates $W_1, W_2, \dots$, which `eval_params` returns.

    $$\bar W \leftarrow \gamma \bar W + (1 - \gamma)\,W_k, \qquad
      \text{evaluated as } \bar W / (1 - \textstyle\prod \gamma)$$

    The steps of `optimizer` are unchanged. The average takes one copy of the weights, in float32
    or wider. `decay` is $\gamma$, a number or a function of the step. With
    `lambda k: k / (k + 1)`, all iterates count equally.

    Examples:
        >>> opt = gx.average_params(gx.sgd(1.0), decay=0.5)
        >>> x, state = 0.0, opt.init(0.0)
        >>> for _ in range(2):
        ...     update, state = opt.update(-3.0, state, x)
        ...     x += update
        >>> print(x, gx.eval_params(x, state))
        6.0 5.000
    """
    inner = as_optimizer(optimizer)
    check_decay(decay=decay)

    def init_state(params: Tree) -> AveragedParamsState:
        weights, dtype = trees.get_weights(params), trees.get_scalar_dtype(params)
        state = AveragedParamsState(
            average=sharding.zeros_like(weights),
            step_count=jnp.zeros([], jnp.int32),
            bias_correction=jnp.zeros([], dtype),
            current_share=jnp.ones([], dtype),
            inner_state=inner.init(params),
        )
        return sharding.replicate_on_mesh(state, params)

    def update_state(grads: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Any, Any]:
        if params is None:
            raise ValueError("average_params needs params: call update(grads, state, params)")
        updates, inner_state = inner.update(grads, state.inner_state, params, **extra)
        # Averaging the incoming iterate keeps this right whatever transform follows it.
        iterate = trees.get_weights(eval_params(params, state.inner_state))
        average = trees.map_leaves(
            lambda x, weight: _interpolate(x, weight, state.current_share), state.average, iterate
        )
        gamma = evaluate_schedule(decay, state.step_count)
        one_minus_decay = jnp.asarray(1 - gamma, state.bias_correction.dtype)
        correction = state.bias_correction + one_minus_decay * (1 - state.bias_correction)
        step_count = optax.safe_increment(state.step_count)
        share = one_minus_decay / correction
        return updates, AveragedParamsState(average, step_count, correction, share, inner_state)

    return master_weights(Transformation(init_state, update_state))
