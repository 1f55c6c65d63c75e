"""Choices of A: the stages that write m."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gsgd_optax.extend import (
    Buffer,
    FirstMomentState,
    ScalarOrSchedule,
    StateAccessor,
    Transformation,
    Tree,
    UpdateContext,
    check_decay,
    check_fraction,
    injectable,
    make_stage,
    make_stateless_stage,
    map_leaves,
)


class TraceState(NamedTuple):
    trace: Tree


@injectable
def ema_first_moment(
    decay: ScalarOrSchedule = 0.9, *, debias: bool = False, state_dtype: Any = None
) -> Transformation:
    r"""Average the gradients: $m \leftarrow \gamma_1 m + (1 - \gamma_1)\,g$.

    Args:
        decay: $\gamma_1$.
        debias: Divide by $1 - \prod \gamma_1$, as Adam does.
        state_dtype: `bfloat16` or `int8` to store $m$ compactly.

    Examples:
        >>> opt = optax.chain(gx.ema_first_moment(0.9), gx.lr_schedule(1.0))
        >>> print(opt.update(3.0, opt.init(0.0))[0])
        -0.3000
    """
    check_decay(decay=decay)

    def update(context: UpdateContext, state: StateAccessor) -> UpdateContext:
        mean = state.update_average("mu", decay, context.g)
        return context.write(m=state.debias(mean), mean=mean)

    spec, debias_decay = FirstMomentState(mu=Buffer()), decay if debias else None
    return make_stage(
        "ema_first_moment",
        update,
        spec,
        state_dtype=state_dtype,
        debias_decay=debias_decay,
        is_elementwise=True,
    )


@injectable
def nesterov_first_moment(
    decay: ScalarOrSchedule = 0.9,
    *,
    mix: ScalarOrSchedule | None = None,
    debias: bool = False,
    state_dtype: Any = None,
) -> Transformation:
    r"""Look one step further along the average, as in NAdam (Dozat 2016).

    $$\bar g \leftarrow \gamma_1 \bar g + (1 - \gamma_1)\,g, \qquad
      m = \mu_{k+1}\,\bar g + (1 - \mu_k)\,g$$

    `mix` is $\mu_k$, by default $\gamma_1$. With `debias` the two terms are divided by
    $1 - \prod_{i \le k+1} \mu_i$ and $1 - \prod_{i \le k} \mu_i$.

    Examples:
        >>> opt = optax.chain(gx.nesterov_first_moment(0.9), gx.lr_schedule(1.0))
        >>> print(opt.update(1.0, opt.init(0.0))[0])
        -0.1900
    """
    check_decay(decay=decay)
    check_decay.optional(mix=mix)
    mix = decay if mix is None else mix

    def update(context: UpdateContext, state: StateAccessor) -> UpdateContext:
        mean = state.update_average("mu", decay, context.g)
        next_mix, one_minus_next_mix = state.get_decay(mix, next_step=True)
        next_correction = next_mix * state.bias_correction + one_minus_next_mix if debias else 1.0
        mean_weight = next_mix / next_correction
        g_weight = state.get_decay(mix)[1] / state.bias_correction
        m = map_leaves(lambda mean, g: mean_weight * mean + g_weight * g, mean, context.g)
        return context.write(m=m, mean=mean)

    spec, debias_decay = FirstMomentState(mu=Buffer()), mix if debias else None
    return make_stage(
        "nesterov_first_moment",
        update,
        spec,
        state_dtype=state_dtype,
        debias_decay=debias_decay,
        is_elementwise=True,
    )


@injectable
def momentum_buffer(
    momentum: ScalarOrSchedule = 0.9,
    *,
    dampening: ScalarOrSchedule = 0.0,
    nesterov: bool = False,
    state_dtype: Any = None,
) -> Transformation:
    r"""PyTorch's momentum: $b \leftarrow \mu b + (1 - \tau)\,g$, and $m = b$ or $g + \mu b$.

    The first step with $\mu \ne 0$ sets $b = g$. A step with $\mu = 0$ uses $g$ and leaves $b$
    alone. Unlike the momentum term of `heavy_ball`, $b$ is multiplied by the current rate.

    Examples:
        >>> opt = optax.chain(gx.momentum_buffer(0.9, dampening=0.5), gx.lr_schedule(0.1))
        >>> _, state = opt.update(1.0, opt.init(0.0))
        >>> print(opt.update(1.0, state)[0])
        -0.1400
    """
    check_decay(momentum=momentum)
    check_fraction(dampening=dampening)

    def update(context: UpdateContext, state: StateAccessor) -> UpdateContext:
        mu, has_started = state.get_hyperparameter(momentum), state["has_started"] > 0
        is_on = mu != 0
        state.set_value("has_started", has_started | is_on)
        g_weight = jnp.where(has_started, state.get_decay(dampening)[1], 1)
        g_weight = state.cast_scalar(jnp.where(is_on, g_weight, 0))
        b_weight = state.cast_scalar(jnp.where(is_on, mu, 1))
        b = state.accumulate("trace", b_weight, context.g, lambda g: g_weight * g)

        def compute_m(b: jax.Array, g: jax.Array) -> jax.Array:
            return g + mu * b if nesterov else jnp.where(is_on, b, g)

        return context.write(m=map_leaves(compute_m, b, context.g))

    spec, scalars = TraceState(trace=Buffer()), {"has_started": 0.0}
    return make_stage("momentum_buffer", update, spec, state_dtype=state_dtype, scalars=scalars)


def cautious() -> Transformation:
    r"""Skip the coordinates where $m$ would increase this batch's loss (Liang et al. 2024).

    $$m \leftarrow m \odot [\,m \odot g > 0\,]$$

    It follows the stage that writes $m$, whose average is unchanged.

    Examples:
        >>> opt = optax.chain(gx.ema_first_moment(0.5), gx.cautious(), gx.lr_schedule(1.0))
        >>> _, state = opt.update(jnp.array([8.0, 8.0]), opt.init(jnp.zeros(2)))
        >>> print(*-opt.update(jnp.array([2.0, -2.0]), state)[0])
        3.0 0.0
    """

    def mask_disagreement(m: jax.Array, g: jax.Array) -> jax.Array:
        return jnp.where((m * jnp.sign(g).conj()).real <= 0, 0, m)  # NaN propagates.

    def update(context: UpdateContext) -> UpdateContext:
        m = map_leaves(mask_disagreement, context.require("m"), context.g)
        return context.replace(m=m)

    return make_stateless_stage("cautious", update)
