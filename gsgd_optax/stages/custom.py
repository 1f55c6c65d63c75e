"""Any optax transform as Q, A or w."""

import inspect
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from gsgd_optax.extend import (
    StateAccessor,
    Transformation,
    UpdateContext,
    as_optimizer,
    get_weights,
    make_stage,
)


class WrappedTransformState(NamedTuple):
    inner_state: optax.OptState


def _wrap_transform(name: str, term: str, tx: Any) -> Transformation:
    inner = as_optimizer(tx, "tx")
    momentum = inspect.signature(inner.update).parameters.get("momentum")

    def update(context: UpdateContext, state: StateAccessor) -> UpdateContext:
        extra = context.extra_args
        if context.heavy_ball is not None:
            extra = {**extra, "momentum": context.heavy_ball.beta}
        elif momentum is not None and momentum.default is momentum.empty:
            raise ValueError(f"{name}'s transform takes momentum: move it after gx.heavy_ball().")
        output, inner_state = inner.update(context.g, state["inner_state"], context.params, **extra)
        state.set_value("inner_state", inner_state)
        output = get_weights(output)
        return context.write(**{term: jax.tree.map(jnp.real, output) if term == "v" else output})

    return make_stage(name, update, WrappedTransformState(inner.init))


def second_moment(tx: Any) -> Transformation:
    r"""Use the output of the optax transform `tx` as the second moment: $v = \mathrm{tx}(g)$.

    Examples:
        >>> squares = optax.stateless_with_tree_map(lambda g, _: g * g)
        >>> q = gx.second_moment(squares)
        >>> opt = optax.chain(q, gx.variance_correction(), gx.lr_schedule(1))
        >>> print(opt.update(3.0, opt.init(0.0))[0])
        -1.000
    """
    return _wrap_transform("second_moment", "v", tx)


def first_moment(tx: Any) -> Transformation:
    r"""Use the output of the optax transform `tx` as the first moment: $m = \mathrm{tx}(g)$.

    After `heavy_ball`, `tx` also receives $\beta_k$ as the extra argument `momentum`.

    Examples:
        >>> opt = optax.chain(gx.first_moment(optax.scale_by_sign()), gx.lr_schedule(0.1))
        >>> print(opt.update(3.0, opt.init(0.0))[0])
        -0.1000
    """
    return _wrap_transform("first_moment", "m", tx)


def preconditioner(tx: Any) -> Transformation:
    r"""Use the output of the optax transform `tx` as the preconditioner: $w = \mathrm{tx}(g)$.

    Examples:
        >>> inverse = optax.stateless_with_tree_map(lambda g, _: 1 / (1 + jnp.abs(g)))
        >>> opt = optax.chain(gx.preconditioner(inverse), gx.lr_schedule(1.0))
        >>> print(opt.update(3.0, opt.init(0.0))[0])
        -0.7500
    """
    return _wrap_transform("preconditioner", "w", tx)
