"""The scalars of a stage that optax and PyTorch do not store."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from gsgd_optax.core import trees
from gsgd_optax.core.state import MEAN_LOG_DECAY, StageState
from gsgd_optax.core.trees import Tree
from gsgd_optax.state_import.arrays import get_codes
from gsgd_optax.state_import.source_tree import raise_mismatch
from gsgd_optax.state_import.target_tree import list_stages, map_states

_MOMENTUM_NAMES = ("momentum", "lookahead")
_DERIVED_NAMES = (*_MOMENTUM_NAMES, MEAN_LOG_DECAY)
_MAX_MINI_STEP_COUNT = 2**16


def derive_scalars(stage: StageState, count: int | None, is_injected: bool) -> dict[str, Any]:
    """The scalars of a stage with imported buffers. `recompute_scalars` replaces each NaN."""
    scalars: dict[str, Any] = dict(stage.scalars)
    if MEAN_LOG_DECAY in scalars and count is None:
        raise_mismatch(
            f"{type(stage.values).__name__} corrects its bias, which needs a count that the "
            "source lacks. Pass step_count=."
        )
    if "has_started" in scalars:
        traces = jax.tree.leaves(get_codes(stage.values.trace))
        scalars["has_started"] = bool(count) or any(x.any() for x in traces)
    unknown_names = _DERIVED_NAMES if is_injected else _MOMENTUM_NAMES
    return {name: math.nan if name in unknown_names else x for name, x in scalars.items()}


def _rewind_stage(stage: StageState) -> StageState:
    counter = stage.counter._replace(count=jnp.maximum(stage.counter.count - 1, 0))
    return stage._replace(counter=counter, scalars=jax.tree.map(jnp.nan_to_num, stage.scalars))


def recompute_scalars(optimizer: Any, state: Any, params: Tree) -> Any:
    """Replace the NaNs of `derive_scalars` by what the optimizer's last step would have stored.

    The step is repeated on zero gradients. Only its scalars are returned, so no buffer is computed.
    """
    scalars = [stage.scalars for stage in list_stages(state)]
    pending = {
        index: names
        for index, values in enumerate(scalars)
        if (names := [x for x in _DERIVED_NAMES if np.isnan(values.get(x, 0))])
    }
    if not pending:
        return state
    params = trees.materialize(params)

    @jax.jit
    def repeat_step(state: Any, weights: Tree, mini_step: jax.Array) -> Any:
        state = map_states(_rewind_stage, state, StageState)
        state = map_states(lambda x: x._replace(mini_step=mini_step), state, optax.MultiStepsState)
        grads, value = jax.tree.map(jnp.zeros_like, weights), jnp.zeros([])
        extra = {"value": value, "grad": grads, "value_fn": lambda *_, **__: value}
        _, new = optimizer.update(grads, state, trees.fill_missing_leaves(weights, params), **extra)
        pairs = zip(list_stages(state), list_stages(new), strict=True)
        return [(b.counter.count > a.counter.count, b.counter.count, b.scalars) for a, b in pairs]

    weights = jax.tree.map(lambda x: x if trees.is_float(x) else None, params)
    # MultiSteps keeps its inner state on all mini-steps but the last, whose index is not stored.
    for mini_step in range(_MAX_MINI_STEP_COUNT):
        results = jax.device_get(repeat_step(state, weights, np.int32(mini_step)))
        for index in [index for index in pending if results[index][0]]:
            _, count, values = results[index]
            if MEAN_LOG_DECAY in values:  # From a mean of 0, one step gives log γ / count.
                values[MEAN_LOG_DECAY] = values[MEAN_LOG_DECAY] * float(count)
            scalars[index] = scalars[index] | {name: values[name] for name in pending.pop(index)}
        if not pending:
            return map_states(lambda x: x._replace(scalars=scalars.pop(0)), state, StageState)
    return raise_mismatch(
        f"it lacks {', '.join(next(iter(pending.values())))}, and a wrapper skips the step that "
        "would compute that. Import the state inside that wrapper by itself."
    )
