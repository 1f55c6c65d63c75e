"""Reading any optimizer's state."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from gsgd_optax.core import sharding, trees
from gsgd_optax.core.trees import Path, Tree
from gsgd_optax.precision.master_weights import MasterWeightsState, get_master_weight
from gsgd_optax.stages.heavy_ball import HeavyBallState, LookaheadHeavyBallState
from gsgd_optax.stages.learning_rate import CombineMomentsState, LearningRateState
from gsgd_optax.stages.schedule_free import ScheduleFreeState
from gsgd_optax.wrappers.state_tree import (
    StateNode,
    check_step_is_final,
    compute_lookahead_offsets,
    get_array,
    iterate_states,
)


def _get_master_weights(params: Tree, nodes: list[StateNode]) -> dict[Path, Any]:
    """Every float leaf of `params` by path, with the remainder that the state holds for it."""
    remainders: dict[Path, Any] = {}
    for node in nodes:
        if isinstance(node.state, MasterWeightsState):
            remainders |= trees.index_by_path(node.state.remainder)
    leaves = trees.index_by_path(params).items()
    return {
        path: get_master_weight(x, remainders.get(path)) for path, x in leaves if trees.is_float(x)
    }


class _WeightsByKeyPath(dict[Any, Any]):
    """Weights by JAX key path. A key also finds the weight that an NNX variable holds there."""

    def __init__(self, weights: dict[Path, Any], keys: Any = ()) -> None:
        self._weights = weights
        super().__init__({x: weights[path] for x in keys if (path := trees.get_path(x)) in weights})

    def __missing__(self, keys: Any) -> Any:
        if (path := trees.get_path(keys)) not in self._weights:
            raise ValueError(
                f"opt_state has a leaf {trees.format_path(path)} that params lacks: pass the same "
                "pytree that the optimizer's init received."
            )
        return self._weights[path]


def add_offsets(weights: dict[Path, Any], offsets: dict[Path, Any], sign: int) -> dict[Path, Any]:
    """`weights + sign * offsets` at the paths of `offsets`."""
    checked_weights = _WeightsByKeyPath(weights)
    return {path: checked_weights[path] + sign * offset for path, offset in offsets.items()}


def replace_leaves(params: Tree, values: dict[Path, Any]) -> Tree:
    """`params` with new values at some paths, each with the dtype and sharding of its leaf."""

    def replace_leaf(keys: Any, leaf: Any) -> Any:
        value = values.get(trees.get_path(keys))
        if value is None:
            return leaf
        return sharding.match_sharding(trees.cast(value, jnp.result_type(leaf)), leaf)

    return jax.tree.map_with_path(replace_leaf, params)


def _check_policy_inputs(nodes: list[StateNode]) -> None:
    for node in nodes:
        if isinstance(node.state, CombineMomentsState) and any(
            later.has_type(LearningRateState) and later.values.policy_state is not None
            for later in iterate_states(node.later_states)
        ):
            raise ValueError(
                "A policy follows combine_moments, so it receives a direction in place of the "
                "gradient. Replace combine_moments and the transforms after it by gx.map_direction."
            )


def lookahead_params(params: Tree, opt_state: optax.OptState) -> Tree:
    r"""Return the lookahead point $W_k + \beta_k (W_k - W_{k-1})$ of a chain with a `heavy_ball`.

    A leaf is unchanged if it is frozen, or if `at_lookahead` already holds it at that point.

    Examples:
        >>> opt = optax.chain(gx.heavy_ball(0.9), gx.lr_schedule(0.1))
        >>> update, state = opt.update(1.0, opt.init(0.0))
        >>> print(gx.lookahead_params(0.0 + update, state))
        -0.1900
    """
    nodes = list(iterate_states(opt_state))
    heavy_balls = [node for node in nodes if node.has_type(HeavyBallState)]
    if not heavy_balls:
        raise ValueError(
            "opt_state has no heavy_ball, so there is no lookahead point: add gx.heavy_ball() to "
            "the chain, or pass momentum= to gx.gsgd."
        )
    offsets: dict[Path, jax.Array] = {}
    for node in heavy_balls:
        node_offsets = compute_lookahead_offsets(node)
        if not node.has_type(LookaheadHeavyBallState):
            offsets |= node_offsets
    return replace_leaves(params, add_offsets(_get_master_weights(params, nodes), offsets, 1))


def eval_params(params: Tree, opt_state: optax.OptState) -> Tree:
    r"""Return the weights $W_k$ to evaluate and export, for any optimizer.

    For most optimizers these are `params`. Under `nesterov` and `at_lookahead`, `params` are the
    lookahead point, and this steps back from it. For `average_params` and the schedule-free
    optimizers it returns their average, and for `auto_full_batch` the best point so far.

    Your own state type can choose the weights with a method `get_eval_params(weights)`. It takes
    and returns a dict from JAX key paths, as `jax.tree.leaves_with_path` gives them, to arrays.

    Examples:
        >>> opt = gx.nesterov(0.1, 0.9)
        >>> update, state = opt.update(1.0, opt.init(0.0), 0.0)
        >>> print(update, gx.eval_params(0.0 + update, state))
        -0.1900 -0.1000
    """
    nodes = list(iterate_states(opt_state))
    _check_policy_inputs(nodes)
    get_weights = functools.cache(lambda: _get_master_weights(params, nodes))
    points: dict[Path, Any] = {}
    for node in reversed(nodes):  # A wrapper sees the point of the optimizer inside it.
        if node.has_type(LookaheadHeavyBallState) and node.is_at_lookahead:
            points |= add_offsets(get_weights() | points, compute_lookahead_offsets(node), -1)
        elif hasattr(node.values, "get_eval_params"):
            keys = (keys for keys, _ in jax.tree.leaves_with_path(params))
            chosen = node.values.get_eval_params(_WeightsByKeyPath(get_weights() | points, keys))
            points |= {trees.get_path(keys): x for keys, x in chosen.items()}
            if node.has_type(ScheduleFreeState):
                check_step_is_final(node, {trees.get_path(keys): None for keys in chosen})
        elif isinstance(node.state, optax.contrib.ScheduleFreeState):
            weights = get_weights() | points
            z = {k: x for k, x in trees.index_by_path(node.state.z).items() if k in weights}
            state = node.state._replace(b1=get_array(node.state.b1), z=z)
            points |= optax.contrib.schedule_free_eval_params(state, {k: weights[k] for k in z})
    return replace_leaves(params, points)


def _collect_diagnostics(opt_state: optax.OptState) -> dict[Any, dict[str, jax.Array]]:
    """The diagnostics of each group. A preset with several learning rates reports its last."""
    groups: dict[Any, dict[str, jax.Array]] = {}
    momentum: dict[str, jax.Array] = {}
    preset = label = None
    for node in iterate_states(opt_state):
        if node.has_type(HeavyBallState):
            momentum = {"momentum": get_array(node.state.scalars["momentum"])}
        elif node.has_type(LearningRateState):
            if node.preset is None or node.preset is not preset:
                label = node.labels[0] if len(node.labels) == 1 else node.labels
                label = len(groups) if not node.labels or label in groups else label
            groups[label] = {
                "step": get_array(node.state.counter.count),
                "learning_rate": get_array(node.state.scalars["last_learning_rate"]),
                **momentum,
            }
            momentum, preset = {}, node.preset
    return groups


def get_learning_rate(opt_state: optax.OptState) -> jax.Array | None:
    """The last step's learning rate, or None unless the optimizer has exactly one."""
    groups = list(_collect_diagnostics(opt_state).values())
    return groups[0]["learning_rate"] if len(groups) == 1 else None


def diagnostics(opt_state: optax.OptState, group: Any = None) -> dict[str, jax.Array]:
    r"""Return the step count, and the last step's learning rate $\alpha_k$ and momentum $\beta_k$.

    Args:
        opt_state: The state of an optimizer that has an `lr_schedule`.
        group: Which optimizer to read, if the state has several. It is a label of
            `optax.partition`, a tuple of labels for nested partitions, or an index into a chain
            of `optax.masked` optimizers.

    Returns:
        A dict with `step`, `learning_rate`, and `momentum` if there is a `heavy_ball`.

    Examples:
        >>> opt = gx.gsgd(0.5, momentum=0.25)
        >>> _, state = opt.update(1.0, opt.init(0.0), 0.0)
        >>> {name: value.item() for name, value in gx.diagnostics(state).items()}
        {'step': 1, 'learning_rate': 0.5, 'momentum': 0.25}
    """
    groups = _collect_diagnostics(opt_state)
    if not groups:
        raise ValueError("opt_state has no lr_schedule: diagnostics reads gsgd_optax optimizers.")
    if group is None and len(groups) == 1:
        return next(iter(groups.values()))
    if group not in groups:
        raise ValueError(f"group must be one of {list(groups)}, got {group!r}: pass group=...")
    return groups[group]
