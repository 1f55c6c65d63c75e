"""The stages that close a chain and return ordinary optax updates."""

from typing import Any, NamedTuple

import jax

from gsgd_optax.extend import (
    ScalarOrSchedule,
    StateAccessor,
    Transformation,
    Tree,
    UpdateContext,
    check_nonnegative,
    check_signature,
    injectable,
    make_stage,
    make_stateless_stage,
    master_weights,
)
from gsgd_optax.stages.policy_evaluation import PolicyLike, evaluate_policy
from gsgd_optax.stages.rules import Policy
from gsgd_optax.stages.step import compute_step


class LearningRateState(NamedTuple):
    """The state of a `Policy`, or None. The scalar `last_learning_rate` is stored beside it."""

    policy_state: Any


class CombineMomentsState(NamedTuple):
    """Marks where a chain was closed early."""


@injectable
def lr_schedule(
    learning_rate: ScalarOrSchedule, policy: PolicyLike | None = None, *, residual_bits: int = 16
) -> Transformation:
    r"""Choose $\alpha_k$ and close the chain.

    $$W_{k+1} - W_k = -\alpha_k\,w \odot m + \beta_k\,(W_k - W_{k-1})$$

    Args:
        learning_rate: $\alpha_0$, as a number or a schedule.
        policy: A function `(k, alpha0, params, grad) -> alpha`, or a `Policy`. Without one,
            $\alpha_k = \alpha_0$.
        residual_bits: The width of the remainder of a 16-bit weight, as in `master_weights`.

    Examples:
        >>> opt = gx.lr_schedule(0.1, lambda k, alpha0, params, grad: alpha0 / jnp.abs(grad))
        >>> print(opt.update(4.0, opt.init(0.0), 0.0)[0])
        -0.1000
    """
    check_nonnegative(learning_rate=learning_rate)
    if not (policy is None or isinstance(policy, Policy) or callable(policy)):
        raise TypeError(
            f"policy must be a function (k, alpha0, params, grad) or a gx.Policy, got {policy!r}"
        )
    if callable(policy):
        check_signature("policy", policy, "k", "alpha0", "params", "grad")

    def update(context: UpdateContext, state: StateAccessor) -> Tree:
        direction = context.get_direction()
        alpha = state.get_hyperparameter(learning_rate)
        if policy is not None:
            alpha = evaluate_policy(policy, alpha, direction, context, state)
        state.set_value("last_learning_rate", alpha)
        return context.make_updates(compute_step(alpha, direction, context, state.count))

    spec = LearningRateState(policy.init if isinstance(policy, Policy) else None)
    stage = make_stage("lr_schedule", update, spec, scalars={"last_learning_rate": 0.0})
    return master_weights(stage, residual_bits=residual_bits)


def combine_moments(*, keep_none: bool = False) -> Transformation:
    r"""End the stages and return $w \odot m$ as ordinary updates, for optax transforms to follow.

    A later stage or policy receives these updates in place of the gradient. To transform
    $w \odot m$ and keep the gradient, use `map_direction`.

    Args:
        keep_none: Give None instead of zeros at a leaf whose gradient is None, so that the gsgd
            stages that follow skip it too.

    Examples:
        >>> opt = optax.chain(gx.ema_first_moment(0.9), gx.combine_moments(), optax.scale(-1.0))
        >>> print(opt.update(3.0, opt.init(0.0))[0])
        -0.3000
    """

    def update(context: UpdateContext) -> Tree:
        names = [rule.stage_name for rule in context.step_rules]
        if name := context.writers.get("heavy_ball", next(iter(names), None)):
            raise ValueError(
                f"{name} needs the learning rate, which combine_moments does not have: move it "
                "after combine_moments, and end with gx.lr_schedule(...)."
            )
        updates = context.make_updates(context.get_direction())
        if not keep_none:
            return updates
        return jax.tree.map(
            lambda skip, u: None if skip else u,
            context.skipped,
            updates,
            is_leaf=lambda x: x is None,
        )

    return make_stateless_stage("combine_moments", update, CombineMomentsState())
