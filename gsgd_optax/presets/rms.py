"""AdaGrad, AdaDelta and RMSprop, with optax's argument names, defaults and numbers."""

from typing import Any

from gsgd_optax.extend import (
    Scalar,
    ScalarOrSchedule,
    Transformation,
    check_decay,
    check_nonnegative,
    injectable,
    make_preset,
)
from gsgd_optax.stages.correction import adadelta_correction, variance_correction
from gsgd_optax.stages.heavy_ball import heavy_ball
from gsgd_optax.stages.learning_rate import lr_schedule
from gsgd_optax.stages.policy_evaluation import PolicyLike
from gsgd_optax.stages.regularization import coupled_weight_decay
from gsgd_optax.stages.second_moment import (
    adadelta_second_moment,
    centered_second_moment,
    ema_second_moment,
    sum_second_moment,
)
from gsgd_optax.wrappers.lookahead import at_lookahead


@injectable
def adagrad(
    learning_rate: ScalarOrSchedule,
    initial_accumulator_value: Scalar = 0.1,
    eps: Scalar = 1e-7,
    *,
    policy: PolicyLike | None = None,
    state_dtype: Any = None,
    residual_bits: int | None = None,
) -> Transformation:
    r"""AdaGrad (Duchi et al. 2011): $W \leftarrow W - \alpha_k\,g / \sqrt{\varepsilon + \sum g^2}$.

    Examples:
        >>> opt = gx.adagrad(0.1, initial_accumulator_value=16.0)
        >>> print(opt.update(3.0, opt.init(1.0), 1.0)[0])
        -0.0600
    """
    check_nonnegative.constant(initial_accumulator_value=initial_accumulator_value)
    return make_preset(
        sum_second_moment(initial=initial_accumulator_value, state_dtype=state_dtype),
        variance_correction(eps),
        lr_schedule(learning_rate, policy),
        state_dtype=state_dtype,
        residual_bits=residual_bits,
    )


@injectable
def adadelta(
    learning_rate: ScalarOrSchedule,
    rho: ScalarOrSchedule = 0.9,
    eps: Scalar = 1e-6,
    weight_decay: ScalarOrSchedule = 0.0,
    weight_decay_mask: Any = None,
    *,
    policy: PolicyLike | None = None,
    state_dtype: Any = None,
    residual_bits: int | None = None,
) -> Transformation:
    r"""AdaDelta (Zeiler 2012): $-\alpha_k\,g\,\mathrm{RMS}[\Delta W] / \mathrm{RMS}[g]$.

    The paper's rate is 1. It must be given: without one, optax's version increases the loss.

    Examples:
        >>> opt = gx.adadelta(1.0)
        >>> print(opt.update(3.0, opt.init(1.0), 1.0)[0])
        -0.003162
    """
    check_decay(rho=rho)
    check_nonnegative(weight_decay=weight_decay)
    return make_preset(
        coupled_weight_decay(weight_decay, weight_decay_mask),
        adadelta_second_moment(rho, state_dtype=state_dtype),
        adadelta_correction(rho, eps, state_dtype=state_dtype),
        lr_schedule(learning_rate, policy),
        state_dtype=state_dtype,
        residual_bits=residual_bits,
    )


@injectable
def rmsprop(
    learning_rate: ScalarOrSchedule,
    decay: ScalarOrSchedule = 0.9,
    eps: Scalar = 1e-8,
    initial_scale: Scalar = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: ScalarOrSchedule | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
    *,
    policy: PolicyLike | None = None,
    state_dtype: Any = None,
    residual_bits: int | None = None,
) -> Transformation:
    r"""RMSprop (Tieleman and Hinton 2012): $W \leftarrow W - \alpha_k\,g / \sqrt{\varepsilon + v}$.

    optax's `momentum` is a heavy ball. With `nesterov` the params sit at its lookahead point.

    Examples:
        >>> opt = gx.rmsprop(0.1, decay=0.75)
        >>> print(opt.update(3.0, opt.init(1.0), 1.0)[0])
        -0.2000
    """
    check_nonnegative.constant(initial_scale=initial_scale)
    q = centered_second_moment if centered else ema_second_moment
    optimizer = make_preset(
        q(decay, debias=bias_correction, initial=initial_scale, state_dtype=state_dtype),
        variance_correction(eps, eps_in_sqrt=eps_in_sqrt),
        None if momentum is None else heavy_ball(momentum, state_dtype=state_dtype),
        lr_schedule(learning_rate, policy),
        state_dtype=state_dtype,
        residual_bits=residual_bits,
    )
    return at_lookahead(optimizer) if nesterov and momentum is not None else optimizer
