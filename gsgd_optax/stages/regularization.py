"""Stages that change the objective: weight decay, a prox, and the sign."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from gsgd_optax.extend import (
    Scalar,
    ScalarOrSchedule,
    StateAccessor,
    Step,
    Transformation,
    Tree,
    UpdateContext,
    cast_constant,
    check_nonnegative,
    evaluate_schedule,
    injectable,
    is_zero,
    make_stage,
    make_stateless_stage,
)


def compute_decay(rate: Scalar, mask: Tree, params: Tree) -> Tree:
    """λ·W at each weight whose flag in `mask` is set, and None where it is known to be 0."""

    def decay_leaf(flag: Any, weight: jax.Array) -> jax.Array | None:
        if isinstance(flag, jax.core.Tracer) or jnp.ndim(flag):
            return jnp.where(flag, rate, 0) * weight
        return rate * weight if flag and not is_zero(rate) else None

    return jax.tree.map(decay_leaf, mask, params)


def add_weight_decay(tree: Tree, rate: Scalar, mask: Tree, params: Tree) -> Tree:
    """x + λ·W at the leaves that `mask` selects."""
    decay = compute_decay(rate, mask, params)
    return jax.tree.map(lambda x, term: x if term is None else x + term, tree, decay)


def replace_gradient(context: UpdateContext, g: Tree) -> UpdateContext:
    if context.writers:
        raise ValueError(
            f"{context.stage_name} changes g, which every stage must see: move it before "
            f"{next(iter(context.writers.values()))}."
        )
    return context.replace(g=g)


@injectable
def decoupled_weight_decay(
    rate: ScalarOrSchedule, mask: Any = None, *, scale_by_learning_rate: bool = True
) -> Transformation:
    r"""Add $-\alpha_k \lambda W_k$ to the step, outside $w$ (Loshchilov and Hutter 2019).

    Args:
        rate: $\lambda$.
        mask: A tree of booleans that selects the leaves to decay, a prefix of one, or a function
            from the params to one.
        scale_by_learning_rate: If false, add $-\lambda W_k$ to the finished step, outside
            `heavy_ball`, as Adafactor does.

    Examples:
        >>> opt = optax.chain(gx.decoupled_weight_decay(0.5), gx.lr_schedule(0.1))
        >>> print(opt.update(0.0, opt.init(2.0), 2.0)[0])
        -0.1000
    """
    check_nonnegative(rate=rate)

    def update(context: UpdateContext) -> UpdateContext:
        params, flags = context.require("params"), context.get_mask(mask)

        def compute_term(step: Step) -> Tree:
            factor = -cast_constant(evaluate_schedule(rate, step.count), params)
            weights = step.params
            if scale_by_learning_rate and not is_zero(factor):
                factor *= step.learning_rate
                if "leaf_scales" in step.context.writers.keys() - context.writers.keys():
                    scales = step.context.leaf_scales  # Those of a later stage apply here too.
                    weights = jax.tree.map(lambda c, x: c.astype(x.dtype) * x, scales, weights)
            return compute_decay(factor, flags, weights)

        return context.add_step_term(compute_term, has_momentum=scale_by_learning_rate)

    return make_stateless_stage("decoupled_weight_decay", update)


@injectable
def coupled_weight_decay(rate: ScalarOrSchedule, mask: Any = None) -> Transformation:
    r"""An L2 penalty, PyTorch's `weight_decay`: $g \leftarrow g + \lambda W_k$. It comes first.

    Examples:
        >>> opt = optax.chain(gx.coupled_weight_decay(0.5), gx.lr_schedule(0.1))
        >>> print(opt.update(1.0, opt.init(2.0), 2.0)[0])
        -0.2000
    """
    check_nonnegative(rate=rate)

    def update(context: UpdateContext, state: StateAccessor) -> UpdateContext:
        g, value = context.g, state.get_hyperparameter(rate)
        if not is_zero(value):  # A rate of 0 needs no params.
            g = add_weight_decay(g, value, context.get_mask(mask), context.require("params"))
        return replace_gradient(context, g)

    return make_stage("coupled_weight_decay", update)


def ascend() -> Transformation:
    r"""Maximize: $g \leftarrow -g$. It comes first, so weight decay still shrinks the weights.

    Examples:
        >>> opt = optax.chain(gx.ascend(), gx.lr_schedule(0.1))
        >>> print(opt.update(1.0, opt.init(0.0))[0])
        0.1000
    """
    return make_stateless_stage(
        "ascend", lambda context: replace_gradient(context, jax.tree.map(jnp.negative, context.g))
    )


@injectable(static=["prox"])
def proximal(prox: Callable[[Tree, Scalar], Tree]) -> Transformation:
    r"""Finish the step with $W_{k+1} \leftarrow \mathrm{prox}(W_{k+1}, \alpha_k)$.

    `prox` takes the tree of weights and the learning rate. The step that `heavy_ball` stores
    is the one after it, which is why a projection belongs here, not after `lr_schedule`.

    Examples:
        >>> nonnegative = lambda params, alpha: optax.projections.projection_non_negative(params)
        >>> opt = optax.chain(gx.proximal(nonnegative), gx.lr_schedule(1.0))
        >>> print(opt.update(5.0, opt.init(2.0), 2.0)[0])
        -2.0
    """
    if not callable(prox):
        raise TypeError(f"prox must be a function (params, alpha) -> params, got {prox!r}")

    def apply_prox(step: Step) -> Tree:
        if "quasi_newton" in step.context.stage_names:
            raise ValueError(
                "proximal cannot be chained with auto_full_batch or quasi_newton, whose proximal "
                "steps do not converge to the optimum. For a box, pass bounds=(lower, upper)."
            )
        new_params = prox(optax.tree.add(step.params, step.value), step.learning_rate)
        return optax.tree.sub(new_params, step.params)

    def update(context: UpdateContext) -> UpdateContext:
        context.require("params")
        return context.map_step(apply_prox)

    return make_stateless_stage("proximal", update)
