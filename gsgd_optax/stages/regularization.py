"""Stages that change the objective: weight decay, a prox, and the sign."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gsgd_optax.extend import (
    Scalar,
    ScalarOrSchedule,
    StateAccessor,
    Transformation,
    Tree,
    UpdateContext,
    check_nonnegative,
    injectable,
    is_zero,
    make_stage,
    make_stateless_stage,
)


class WeightDecayTerm(NamedTuple):
    """What `decoupled_weight_decay` leaves for `lr_schedule`, which has the step count."""

    rate: ScalarOrSchedule
    mask: Tree
    scale_by_learning_rate: bool


def get_decay_rates(rate: Scalar, mask: Tree) -> Tree:
    """`rate` at each weight whose flag in `mask` is set, and 0 at the others."""

    def get_rate(flag: Any) -> Scalar:
        if isinstance(flag, jax.core.Tracer) or jnp.ndim(flag):
            return jnp.where(flag, rate, 0)
        return rate if flag else 0.0

    return jax.tree.map(get_rate, mask)


def add_weight_decay(tree: Tree, rates: Tree, params: Tree) -> Tree:
    """x + λ·W at every leaf."""
    return jax.tree.map(
        lambda x, rate, p: x if is_zero(rate) else x + rate * p, tree, rates, params
    )


def apply_weight_decay(tree: Tree, rate: Scalar, mask: Any, context: UpdateContext) -> Tree:
    """x + λ·W at the leaves that `mask` selects. A rate of 0 needs no params."""
    if is_zero(rate):
        return tree
    params = context.require("params")
    return add_weight_decay(tree, get_decay_rates(rate, context.get_mask(mask)), params)


def _replace_gradient(context: UpdateContext, g: Tree) -> UpdateContext:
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
        context.require("params")
        term = WeightDecayTerm(rate, context.get_mask(mask), scale_by_learning_rate)
        return context.write(weight_decay=term)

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
        g = apply_weight_decay(context.g, state.get_hyperparameter(rate), mask, context)
        return _replace_gradient(context, g)

    return make_stage("coupled_weight_decay", update)


def ascend() -> Transformation:
    r"""Maximize: $g \leftarrow -g$. It comes first, so weight decay still shrinks the weights.

    Examples:
        >>> opt = optax.chain(gx.ascend(), gx.lr_schedule(0.1))
        >>> print(opt.update(1.0, opt.init(0.0))[0])
        0.1000
    """
    return make_stateless_stage(
        "ascend", lambda context: _replace_gradient(context, jax.tree.map(jnp.negative, context.g))
    )


@injectable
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

    def update(context: UpdateContext) -> UpdateContext:
        context.require("params")
        check_proximal_compatibility(context)
        return context.write(prox=prox)

    return make_stateless_stage("proximal", update)


def check_proximal_compatibility(context: UpdateContext) -> None:
    """Raise if the chain has both `proximal` and `quasi_newton`, in either order."""
    if {"proximal", "quasi_newton"} <= set(context.stage_names):
        raise ValueError(
            "proximal cannot be chained with auto_full_batch or quasi_newton, whose proximal steps "
            "do not converge to the optimum. For a box, pass bounds=(lower, upper) instead."
        )
