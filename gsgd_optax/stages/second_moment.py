"""Choices of Q: the stages that write v."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from gsgd_optax.extend import (
    Buffer,
    Scalar,
    ScalarOrSchedule,
    StateAccessor,
    Transformation,
    Tree,
    UpdateContext,
    abs_sq,
    check_decay,
    check_nonnegative,
    check_state_dtype,
    divide_safely,
    injectable,
    is_compact,
    make_stage,
    map_leaves,
)
from gsgd_optax.stages.squaring import clip_terms_for_squaring, square


class SecondMomentState(NamedTuple):
    nu: Tree


class AdaDeltaMomentState(NamedTuple):
    e_g: Tree


class SumOfSquaresState(NamedTuple):
    sum_of_squares: Tree


class MaxSecondMomentState(NamedTuple):
    nu: Tree
    nu_max: Tree


class CenteredMomentState(NamedTuple):
    mu: Tree
    nu: Tree


class VarianceState(NamedTuple):
    mu: Tree
    variance: Tree


def make_q_stage(
    name: str,
    compute_v: Callable[[UpdateContext, StateAccessor], Tree],
    spec: Any,
    state_dtype: Any,
    debias_decay: ScalarOrSchedule | None = None,
    is_elementwise: bool = True,
) -> Transformation:
    """A stage that writes `compute_v(context, state)`, on a gradient that is safe to square."""

    def update(context: UpdateContext, state: StateAccessor) -> UpdateContext:
        context = clip_terms_for_squaring(context)
        return context.write(v=compute_v(context, state))

    options = {"state_dtype": state_dtype, "debias_decay": debias_decay}
    return make_stage(name, update, spec, is_elementwise=is_elementwise, **options)


def _make_average_stage(
    name: str, spec: Any, decay: ScalarOrSchedule, debias: bool, state_dtype: Any
) -> Transformation:
    check_decay(decay=decay)

    def compute_v(context: UpdateContext, state: StateAccessor) -> Tree:
        return state.debias(state.update_average(spec._fields[0], decay, context.g, abs_sq))

    return make_q_stage(name, compute_v, spec, state_dtype, decay if debias else None)


@injectable
def ema_second_moment(
    decay: ScalarOrSchedule = 0.999,
    *,
    debias: bool = False,
    initial: Scalar = 0.0,
    state_dtype: Any = None,
) -> Transformation:
    r"""Average the squared gradients: $v \leftarrow \gamma_2 v + (1 - \gamma_2)\,|g|^2$.

    Args:
        decay: $\gamma_2$.
        debias: Divide by $1 - \prod \gamma_2$, as Adam does.
        initial: Where $v$ starts.
        state_dtype: `bfloat16` or `int8` to store $v$ compactly.

    Examples:
        >>> opt = optax.chain(
        ...     gx.ema_second_moment(0.75), gx.variance_correction(), gx.lr_schedule(0.1)
        ... )
        >>> print(opt.update(3.0, opt.init(0.0))[0])
        -0.2000
    """
    check_nonnegative.constant(initial=initial)
    spec = SecondMomentState(nu=Buffer(initial, is_square=True))
    return _make_average_stage("ema_second_moment", spec, decay, debias, state_dtype)


@injectable
def adadelta_second_moment(
    decay: ScalarOrSchedule = 0.9, *, state_dtype: Any = None
) -> Transformation:
    r"""`ema_second_moment` with $v$ stored under AdaDelta's name, `e_g`.

    Examples:
        >>> print(optax.tree.get(gx.adadelta_second_moment().init(1.0), "e_g"))
        0.0
    """
    spec = AdaDeltaMomentState(e_g=Buffer(is_square=True))
    return _make_average_stage("adadelta_second_moment", spec, decay, False, state_dtype)


@injectable
def sum_second_moment(*, initial: Scalar = 0.0, state_dtype: Any = None) -> Transformation:
    r"""Sum the squared gradients, as AdaGrad does (Duchi et al. 2011): $v \leftarrow v + |g|^2$.

    Examples:
        >>> opt = optax.chain(gx.sum_second_moment(), gx.variance_correction(), gx.lr_schedule(0.1))
        >>> print(opt.update(3.0, opt.init(0.0))[0])
        -0.1000
    """
    check_nonnegative.constant(initial=initial)

    def add_without_overflow(v: jax.Array, g_squared: jax.Array) -> jax.Array:
        return jnp.minimum(v, jnp.finfo(v.dtype).max / 2) + g_squared

    def compute_v(context: UpdateContext, state: StateAccessor) -> Tree:
        return state.accumulate("sum_of_squares", 1.0, context.g, abs_sq, add_without_overflow)

    spec = SumOfSquaresState(Buffer(initial, is_square=True))
    return make_q_stage("sum_second_moment", compute_v, spec, state_dtype=state_dtype)


@injectable
def max_second_moment(
    decay: ScalarOrSchedule = 0.999,
    *,
    debias: bool = False,
    debias_first: bool = True,
    state_dtype: Any = None,
) -> Transformation:
    r"""The running maximum of the average, as in AMSGrad (Reddi et al. 2018).

    $$u \leftarrow \gamma_2 u + (1 - \gamma_2)\,|g|^2, \qquad v \leftarrow \max(v, u)$$

    With `debias`, optax corrects $u$ before the maximum (`debias_first=True`) and PyTorch corrects
    the maximum.

    Examples:
        >>> opt = optax.chain(
        ...     gx.max_second_moment(0.0), gx.variance_correction(), gx.lr_schedule(1.0)
        ... )
        >>> _, state = opt.update(10.0, opt.init(0.0))
        >>> print(opt.update(1.0, state)[0])
        -0.1000
    """
    check_decay(decay=decay)

    def compute_v(context: UpdateContext, state: StateAccessor) -> Tree:
        u = state.update_average("nu", decay, context.g, abs_sq)
        if debias_first:
            return state.update_value("nu_max", jnp.maximum, state.debias(u))
        return state.debias(state.update_value("nu_max", jnp.maximum, u))

    spec = MaxSecondMomentState(nu=Buffer(is_square=True), nu_max=Buffer(is_square=True))
    return make_q_stage(
        "max_second_moment", compute_v, spec, state_dtype, decay if debias else None
    )


@injectable
def centered_second_moment(
    decay: ScalarOrSchedule = 0.9,
    *,
    debias: bool = False,
    initial: Scalar = 0.0,
    state_dtype: Any = None,
) -> Transformation:
    r"""The gradient's variance, as in centred RMSprop: $v = \overline{|g|^2} - |\bar g|^2$.

    $v$ is at least the resolution of that difference, so it cannot be negative. Compact state
    would lose the difference, so it stores `variance`, by Welford's recurrence, in place of `nu`.

    Examples:
        >>> opt = optax.chain(
        ...     gx.centered_second_moment(0.5), gx.variance_correction(), gx.lr_schedule(1.0)
        ... )
        >>> print(opt.update(3.0, opt.init(0.0))[0])
        -2.000
    """
    check_decay(decay=decay)
    check_nonnegative.constant(initial=initial)
    stores_variance = is_compact(check_state_dtype(state_dtype))

    def subtract_mean(nu: jax.Array, mu: jax.Array) -> jax.Array:
        return jnp.maximum(nu - abs_sq(mu), jnp.finfo(nu.dtype).eps * nu)

    def compute_v(context: UpdateContext, state: StateAccessor) -> Tree:
        mu = state.update_average("mu", decay, context.g)
        if stores_variance:
            gamma, one_minus_decay = state.get_decay(decay)
            gain = state.cast_scalar(divide_safely(one_minus_decay, gamma, 0))
            deviation = optax.tree.sub(context.g, mu)
            v = state.accumulate("variance", gamma, deviation, lambda x: gain * abs_sq(x))
            if not debias:
                return v
            nu = jax.tree.map(jnp.add, v, square(mu))
        else:
            nu = state.update_average("nu", decay, context.g, abs_sq)
        return map_leaves(subtract_mean, state.debias(nu), state.debias(mu))

    state_type = VarianceState if stores_variance else CenteredMomentState
    spec = state_type(Buffer(), Buffer(initial, is_square=True))
    debias_decay = decay if debias else None
    return make_q_stage(
        "centered_second_moment",
        compute_v,
        spec,
        state_dtype=state_dtype,
        debias_decay=debias_decay,
    )


@injectable
def belief_second_moment(
    decay: ScalarOrSchedule = 0.999,
    eps: Scalar = 1e-16,
    *,
    debias: bool = False,
    state_dtype: Any = None,
) -> Transformation:
    r"""The spread around the first moment, as in AdaBelief (Zhuang et al. 2020).

    $$v \leftarrow \gamma_2 v + (1 - \gamma_2)\,|g - m|^2 + \varepsilon$$

    It reads the average kept by `ema_first_moment` or `nesterov_first_moment`, so it follows one.

    Examples:
        >>> opt = optax.chain(
        ...     gx.ema_first_moment(0.5),
        ...     gx.belief_second_moment(0.75),
        ...     gx.variance_correction(),
        ...     gx.lr_schedule(1.0),
        ... )
        >>> print(opt.update(3.0, opt.init(0.0))[0])
        -2.000
    """
    check_decay(decay=decay)
    check_nonnegative.constant(eps=eps)

    def compute_v(context: UpdateContext, state: StateAccessor) -> Tree:
        (gamma, one_minus_decay), epsilon = state.get_decay(decay), state.get_hyperparameter(eps)
        deviation = optax.tree.sub(context.g, context.require("mean"))
        v = state.accumulate(
            "nu", gamma, deviation, lambda x: one_minus_decay * abs_sq(x) + epsilon
        )
        return state.debias(v)

    spec = SecondMomentState(nu=Buffer(is_square=True))
    return make_q_stage(
        "belief_second_moment", compute_v, spec, state_dtype, decay if debias else None
    )


@injectable
def yogi_second_moment(
    decay: ScalarOrSchedule = 0.999,
    *,
    debias: bool = False,
    initial: Scalar = 1e-6,
    state_dtype: Any = None,
) -> Transformation:
    r"""Move $v$ towards $|g|^2$ additively, as in Yogi (Zaheer et al. 2018).

    $$v \leftarrow v - (1 - \gamma_2)\,\mathrm{sign}(v - |g|^2)\,|g|^2$$

    Examples:
        >>> opt = optax.chain(
        ...     gx.yogi_second_moment(0.75), gx.variance_correction(), gx.lr_schedule(1.0)
        ... )
        >>> print(opt.update(3.0, opt.init(0.0))[0])
        -2.000
    """
    check_decay(decay=decay)
    check_nonnegative.constant(initial=initial)

    def compute_v(context: UpdateContext, state: StateAccessor) -> Tree:
        _, one_minus_decay = state.get_decay(decay)
        v = state.update_value(
            "nu", lambda v, g2: v - one_minus_decay * jnp.sign(v - g2) * g2, square(context.g)
        )
        return state.debias(v)

    spec = SecondMomentState(nu=Buffer(initial, is_square=True))
    return make_q_stage(
        "yogi_second_moment", compute_v, spec, state_dtype, decay if debias else None
    )


@injectable
def infinity_second_moment(
    decay: ScalarOrSchedule = 0.999, eps: Scalar = 1e-8, *, state_dtype: Any = None
) -> Transformation:
    r"""The decaying infinity norm of Adamax (Kingma and Ba 2015).

    $$u \leftarrow \max(\gamma_2 u,\ |g| + \varepsilon), \qquad v = u^2$$

    Examples:
        >>> opt = optax.chain(
        ...     gx.infinity_second_moment(), gx.variance_correction(0.0), gx.lr_schedule(0.1)
        ... )
        >>> print(opt.update(3.0, opt.init(0.0))[0])
        -0.1000
    """
    check_decay(decay=decay)
    check_nonnegative.constant(eps=eps)

    def compute_v(context: UpdateContext, state: StateAccessor) -> Tree:
        gamma, epsilon = state.get_hyperparameter(decay), state.get_hyperparameter(eps)
        u = state.accumulate("nu", gamma, context.g, lambda g: jnp.abs(g) + epsilon, jnp.maximum)
        return square(u)

    spec = SecondMomentState(nu=Buffer(is_square=True))
    return make_q_stage("infinity_second_moment", compute_v, spec, state_dtype=state_dtype)
