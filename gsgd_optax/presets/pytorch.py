"""The chains of `gx.pytorch`."""

from typing import Any

import jax.numpy as jnp

from gsgd_optax.extend import (
    Scalar,
    ScalarOrSchedule,
    Transformation,
    check_decay,
    check_nonnegative,
    evaluate_schedule,
    injectable,
    is_zero,
    make_preset,
)
from gsgd_optax.stages.correction import (
    adadelta_correction,
    rectified_correction,
    variance_correction,
)
from gsgd_optax.stages.first_moment import ema_first_moment, momentum_buffer, nesterov_first_moment
from gsgd_optax.stages.learning_rate import combine_moments, lr_schedule
from gsgd_optax.stages.regularization import ascend, coupled_weight_decay, decoupled_weight_decay
from gsgd_optax.stages.second_moment import (
    adadelta_second_moment,
    centered_second_moment,
    ema_second_moment,
    infinity_second_moment,
    max_second_moment,
    sum_second_moment,
)

Betas = tuple[Scalar, Scalar]


def _make_optimizer(
    *stages: Transformation | None,
    lr: Any,
    weight_decay: Any,
    maximize: bool,
    state_dtype: Any,
    residual_bits: int | None,
    decoupled: bool = False,
) -> Transformation:
    check_nonnegative(lr=lr, weight_decay=weight_decay)
    return make_preset(
        ascend() if maximize else None,
        None if decoupled else coupled_weight_decay(weight_decay),
        *stages,
        decoupled_weight_decay(weight_decay) if decoupled else None,
        lr_schedule(lr),
        state_dtype=state_dtype,
        residual_bits=residual_bits,
    )


def _check_betas(betas: Betas) -> Betas:
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise TypeError(f"betas must be a pair such as (0.9, 0.999), got {betas!r}")
    check_decay.constant(**{"betas[0]": betas[0], "betas[1]": betas[1]})
    return betas


@injectable
def sgd(
    lr: ScalarOrSchedule = 1e-3,
    momentum: ScalarOrSchedule = 0.0,
    dampening: ScalarOrSchedule = 0.0,
    weight_decay: ScalarOrSchedule = 0.0,
    nesterov: bool = False,
    *,
    maximize: bool = False,
    state_dtype: Any = None,
    residual_bits: int | None = None,
) -> Transformation:
    r"""`torch.optim.SGD`: $b \leftarrow \mu b + (1 - \tau)\,g$, starting from $b = g$.

    Examples:
        >>> opt = gx.pytorch.sgd(0.1, momentum=0.9, dampening=0.5)
        >>> print(opt.update(3.0, opt.init(1.0), 1.0)[0])
        -0.3000
    """
    buffer = momentum_buffer(
        momentum, dampening=dampening, nesterov=nesterov, state_dtype=state_dtype
    )
    return _make_optimizer(
        None if is_zero(momentum) else buffer,
        lr=lr,
        weight_decay=weight_decay,
        maximize=maximize,
        state_dtype=state_dtype,
        residual_bits=residual_bits,
    )


@injectable
def adam(
    lr: ScalarOrSchedule = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    amsgrad: bool = False,
    *,
    decoupled_weight_decay: bool = False,
    maximize: bool = False,
    state_dtype: Any = None,
    residual_bits: int | None = None,
) -> Transformation:
    r"""`torch.optim.Adam`: $W \leftarrow W - \alpha_k\,\hat m / (\sqrt{\hat v} + \varepsilon)$.

    With `amsgrad`, the maximum is taken before the bias correction.

    Examples:
        >>> opt = gx.pytorch.adam(0.1)
        >>> print(opt.update(3.0, opt.init(1.0), 1.0)[0])
        -0.1000
    """
    b1, b2 = _check_betas(betas)
    return _make_optimizer(
        max_second_moment(b2, debias=True, debias_first=False, state_dtype=state_dtype)
        if amsgrad
        else ema_second_moment(b2, debias=True, state_dtype=state_dtype),
        variance_correction(eps, eps_in_sqrt=False),
        ema_first_moment(b1, debias=True, state_dtype=state_dtype),
        lr=lr,
        weight_decay=weight_decay,
        maximize=maximize,
        decoupled=decoupled_weight_decay,
        state_dtype=state_dtype,
        residual_bits=residual_bits,
    )


@injectable
def adamw(
    lr: ScalarOrSchedule = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: ScalarOrSchedule = 1e-2,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
    state_dtype: Any = None,
    residual_bits: int | None = None,
) -> Transformation:
    r"""`torch.optim.AdamW`: `adam` with the decoupled weight decay $-\alpha_k \lambda W$.

    Examples:
        >>> opt = gx.pytorch.adamw(0.1)
        >>> print(opt.update(3.0, opt.init(1.0), 1.0)[0])
        -0.1010
    """
    return adam(
        lr,
        betas,
        eps,
        weight_decay,
        amsgrad,
        decoupled_weight_decay=True,
        maximize=maximize,
        state_dtype=state_dtype,
        residual_bits=residual_bits,
    )


@injectable
def nadam(
    lr: ScalarOrSchedule = 2e-3,
    betas: Betas = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    momentum_decay: Scalar = 4e-3,
    decoupled_weight_decay: bool = False,
    *,
    maximize: bool = False,
    state_dtype: Any = None,
    residual_bits: int | None = None,
) -> Transformation:
    r"""`torch.optim.NAdam`, whose mix warms up: $\mu_t = \beta_1 (1 - 0.96^{t\psi} / 2)$.

    Examples:
        >>> opt = gx.pytorch.nadam(0.1)
        >>> print(opt.update(3.0, opt.init(1.0), 1.0)[0])
        -0.1056
    """
    b1, b2 = _check_betas(betas)
    check_nonnegative.constant(momentum_decay=momentum_decay)

    def compute_mix(k: Any) -> Scalar:
        return b1 * (1 - 0.5 * 0.96 ** ((k.astype(float) + 1) * momentum_decay))

    return _make_optimizer(
        ema_second_moment(b2, debias=True, state_dtype=state_dtype),
        variance_correction(eps, eps_in_sqrt=False),
        nesterov_first_moment(b1, mix=compute_mix, debias=True, state_dtype=state_dtype),
        lr=lr,
        weight_decay=weight_decay,
        maximize=maximize,
        decoupled=decoupled_weight_decay,
        state_dtype=state_dtype,
        residual_bits=residual_bits,
    )


@injectable
def radam(
    lr: ScalarOrSchedule = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    decoupled_weight_decay: bool = False,
    *,
    maximize: bool = False,
    state_dtype: Any = None,
    residual_bits: int | None = None,
) -> Transformation:
    r"""`torch.optim.RAdam`, which adds $\varepsilon$ to $\sqrt v$ before the bias correction.

    Examples:
        >>> opt = gx.pytorch.radam(0.1)
        >>> print(opt.update(3.0, opt.init(1.0), 1.0)[0])
        -0.3000
    """
    b1, b2 = _check_betas(betas)
    check_nonnegative.constant(eps=eps)
    return _make_optimizer(
        ema_second_moment(b2, debias=True, state_dtype=state_dtype),
        rectified_correction(b2, lambda k: eps / jnp.sqrt(1 - b2 ** (k.astype(float) + 1))),
        ema_first_moment(b1, debias=True, state_dtype=state_dtype),
        lr=lr,
        weight_decay=weight_decay,
        maximize=maximize,
        decoupled=decoupled_weight_decay,
        state_dtype=state_dtype,
        residual_bits=residual_bits,
    )


@injectable
def adamax(
    lr: ScalarOrSchedule = 2e-3,
    betas: Betas = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    *,
    maximize: bool = False,
    state_dtype: Any = None,
    residual_bits: int | None = None,
) -> Transformation:
    r"""`torch.optim.Adamax`: $\hat m / u$, where $u \leftarrow \max(\beta_2 u, |g| + \varepsilon)$.

    Examples:
        >>> opt = gx.pytorch.adamax(0.1)
        >>> print(opt.update(3.0, opt.init(1.0), 1.0)[0])
        -0.1000
    """
    b1, b2 = _check_betas(betas)
    return _make_optimizer(
        infinity_second_moment(b2, eps, state_dtype=state_dtype),
        variance_correction(0.0),
        ema_first_moment(b1, debias=True, state_dtype=state_dtype),
        lr=lr,
        weight_decay=weight_decay,
        maximize=maximize,
        state_dtype=state_dtype,
        residual_bits=residual_bits,
    )


@injectable
def adagrad(
    lr: ScalarOrSchedule = 1e-2,
    lr_decay: Scalar = 0.0,
    weight_decay: ScalarOrSchedule = 0.0,
    initial_accumulator_value: Scalar = 0.0,
    eps: Scalar = 1e-10,
    *,
    maximize: bool = False,
    state_dtype: Any = None,
    residual_bits: int | None = None,
) -> Transformation:
    r"""`torch.optim.Adagrad`: $g / (\sqrt{\sum g^2} + \varepsilon)$, at $\alpha/(1 + k\eta)$.

    Examples:
        >>> opt = gx.pytorch.adagrad(0.1)
        >>> print(opt.update(3.0, opt.init(1.0), 1.0)[0])
        -0.1000
    """
    check_nonnegative(lr=lr)
    check_nonnegative.constant(
        lr_decay=lr_decay, initial_accumulator_value=initial_accumulator_value
    )
    return _make_optimizer(
        sum_second_moment(initial=initial_accumulator_value, state_dtype=state_dtype),
        variance_correction(eps, eps_in_sqrt=False),
        lr=lambda k: evaluate_schedule(lr, k) / (1 + k.astype(float) * lr_decay),
        weight_decay=weight_decay,
        maximize=maximize,
        state_dtype=state_dtype,
        residual_bits=residual_bits,
    )


@injectable
def adadelta(
    lr: ScalarOrSchedule = 1.0,
    rho: Scalar = 0.9,
    eps: Scalar = 1e-6,
    weight_decay: ScalarOrSchedule = 0.0,
    *,
    maximize: bool = False,
    state_dtype: Any = None,
    residual_bits: int | None = None,
) -> Transformation:
    r"""`torch.optim.Adadelta`: $g\,\mathrm{RMS}[\Delta W] / \mathrm{RMS}[g]$.

    Examples:
        >>> opt = gx.pytorch.adadelta()
        >>> print(opt.update(3.0, opt.init(1.0), 1.0)[0])
        -0.003162
    """
    check_decay(rho=rho)
    return _make_optimizer(
        adadelta_second_moment(rho, state_dtype=state_dtype),
        adadelta_correction(rho, eps, state_dtype=state_dtype),
        lr=lr,
        weight_decay=weight_decay,
        maximize=maximize,
        state_dtype=state_dtype,
        residual_bits=residual_bits,
    )


@injectable
def rmsprop(
    lr: ScalarOrSchedule = 1e-2,
    alpha: Scalar = 0.99,
    eps: Scalar = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    momentum: ScalarOrSchedule = 0.0,
    centered: bool = False,
    *,
    maximize: bool = False,
    state_dtype: Any = None,
    residual_bits: int | None = None,
) -> Transformation:
    r"""`torch.optim.RMSprop`: $g / (\sqrt v + \varepsilon)$, with momentum before the rate.

    Examples:
        >>> opt = gx.pytorch.rmsprop()
        >>> print(opt.update(3.0, opt.init(1.0), 1.0)[0])
        -0.1000
    """
    check_decay(alpha=alpha)
    buffer = combine_moments(keep_none=True), momentum_buffer(momentum, state_dtype=state_dtype)
    return _make_optimizer(
        (centered_second_moment if centered else ema_second_moment)(alpha, state_dtype=state_dtype),
        variance_correction(eps, eps_in_sqrt=False),
        *(() if is_zero(momentum) else buffer),
        lr=lr,
        weight_decay=weight_decay,
        maximize=maximize,
        state_dtype=state_dtype,
        residual_bits=residual_bits,
    )
