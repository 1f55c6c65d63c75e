"""Recomputing the scalars that follow from hyperparameters, which optax does not store."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from gsgd_optax.core import trees
from gsgd_optax.core.state import MEAN_LOG_DECAY, StageState
from gsgd_optax.core.trees import Tree
from gsgd_optax.state_import.source_tree import raise_mismatch
from gsgd_optax.state_import.stage_tree import list_stages, map_stages

_DERIVED_NAMES = ("momentum", "lookahead", MEAN_LOG_DECAY)
_MAX_MINI_STEP_COUNT = 2**16


def _set_mini_step(state: Any, mini_step: jax.Array) -> Any:
    def set_node(node: Any) -> Any:
        if not isinstance(node, optax.MultiStepsState):
            return node
        inner_state = _set_mini_step(node.inner_opt_state, mini_step)
        return node._replace(mini_step=mini_step, inner_opt_state=inner_state)

    return jax.tree.map(set_node, state, is_leaf=lambda x: isinstance(x, optax.MultiStepsState))


def _rewind_stage(stage: StageState) -> StageState:
    counter = stage.counter._replace(count=jnp.maximum(stage.counter.count - 1, 0))
    return stage._replace(counter=counter, scalars=jax.tree.map(jnp.nan_to_num, stage.scalars))


def recompute_scalars(optimizer: Any, state: Any, params: Tree) -> Any:
    """Replace the NaNs of `derive_scalar` by what the optimizer's last step would have stored.

    The step is repeated on zero gradients. Only its scalars are returned, so no buffer is computed.
    """
    stages = list_stages(state)
    pending = {
        index: names
        for index, stage in enumerate(stages)
        if (names := [x for x in _DERIVED_NAMES if np.isnan(stage.scalars.get(x, 0))])
    }
    if not pending:
        return state
    params = trees.materialize(params)

    @jax.jit
    def repeat_step(state: Any, weights: Tree, mini_step: jax.Array) -> Any:
        state = _set_mini_step(map_stages(_rewind_stage, state), mini_step)
        grads, value = jax.tree.map(jnp.zeros_like, weights), jnp.zeros([])
        extra = {"value": value, "grad": grads, "value_fn": lambda *_, **__: value}
        _, new = optimizer.update(grads, state, trees.fill_missing_leaves(weights, params), **extra)
        pairs = zip(list_stages(state), list_stages(new), strict=True)
        return [(b.counter.count > a.counter.count, b.counter.count, b.scalars) for a, b in pairs]

    weights = jax.tree.map(lambda x: x if trees.is_float(x) else None, params)
    scalars = [stage.scalars for stage in stages]
    # MultiSteps keeps its inner state on all mini-steps but the last, whose index is not stored.
    for mini_step in range(_MAX_MINI_STEP_COUNT):
        results = jax.device_get(repeat_step(state, weights, np.int32(mini_step)))
        for index in [index for index in pending if results[index][0]]:
            _, count, values = results[index]
            if MEAN_LOG_DECAY in values:  # From a mean of 0, one step gives log γ / count.
                values[MEAN_LOG_DECAY] = values[MEAN_LOG_DECAY] * float(count)
            scalars[index] = scalars[index] | {name: values[name] for name in pending.pop(index)}
        if not pending:
            return map_stages(lambda stage: stage._replace(scalars=scalars.pop(0)), state)
    return raise_mismatch(
        f"it lacks {', '.join(next(iter(pending.values())))}, and a wrapper skips the step that "
        "would compute that. Import the state inside that wrapper by itself."
    )
