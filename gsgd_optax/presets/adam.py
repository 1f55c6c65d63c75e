"""Adam and its relatives, with optax's argument names, defaults and numbers."""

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
from gsgd_optax.presets.optional_stages import make_decay_stage, make_first_moment_stage
from gsgd_optax.stages.correction import rectified_correction, variance_correction
from gsgd_optax.stages.learning_rate import lr_schedule
from gsgd_optax.stages.policy_evaluation import PolicyLike
from gsgd_optax.stages.second_moment import (
    belief_second_moment,
    ema_second_moment,
    infinity_second_moment,
    max_second_moment,
    yogi_second_moment,
)


@injectable
def adamw(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: Any = None,
    weight_decay: ScalarOrSchedule | None = 1e-4,
    mask: Any = None,
    *,
    nesterov: bool = False,
    policy: PolicyLike | None = None,
    state_dtype: Any = None,
    residual_bits: int | None = None,
) -> Transformation:
    r"""Adam with decoupled weight decay (Loshchilov and Hutter 2019).

    $$W \leftarrow W - \alpha_k \Big(\frac{\hat m}{\sqrt{\hat v} + \varepsilon} + \lambda W\Big)$$

    A hat marks a bias-corrected average. `mu_dtype` overrides `state_dtype` for $m$.

    Examples:
        >>> opt = gx.adamw(0.1, weight_decay=0.5)
        >>> print(opt.update(3.0, opt.init(1.0), 1.0)[0])
        -0.1500
    """
    check_decay(b2=b2)
    return make_preset(
        ema_second_moment(b2, debias=True, state_dtype=state_dtype),
        variance_correction(eps, eps_in_sqrt=False, eps_root=eps_root),
        make_first_moment_stage(b1, nesterov, state_dtype, mu_dtype),
        make_decay_stage(weight_decay, mask),
        lr_schedule(learning_rate, policy),
        state_dtype=state_dtype,
        residual_bits=residual_bits,
    )


@injectable
def adam(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
    policy: PolicyLike | None = None,
    state_dtype: Any = None,
    residual_bits: int | None = None,
) -> Transformation:
    r"""Adam (Kingma and Ba 2015), with step $-\alpha_k\,\hat m / (\sqrt{\hat v} + \varepsilon)$.

    Examples:
        >>> opt = gx.adam(0.1)
        >>> print(opt.update(3.0, opt.init(1.0), 1.0)[0])
        -0.1000
    """
    return adamw(
        learning_rate,
        b1,
        b2,
        eps,
        eps_root,
        mu_dtype,
        None,
        nesterov=nesterov,
        policy=policy,
        state_dtype=state_dtype,
        residual_bits=residual_bits,
    )


@injectable
def nadam(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = True,
    policy: PolicyLike | None = None,
    state_dtype: Any = None,
    residual_bits: int | None = None,
) -> Transformation:
    r"""NAdam (Dozat 2016): `adam` with $\gamma_1 \hat m + (1 - \gamma_1)\,\hat g$ for $\hat m$.

    Examples:
        >>> opt = gx.nadam(0.1)
        >>> print(opt.update(3.0, opt.init(1.0), 1.0)[0])
        -0.1474
    """
    return adam(
        learning_rate,
        b1,
        b2,
        eps,
        eps_root,
        mu_dtype,
        nesterov=nesterov,
        policy=policy,
        state_dtype=state_dtype,
        residual_bits=residual_bits,
    )


@injectable
def nadamw(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: Any = None,
    weight_decay: ScalarOrSchedule | None = 1e-4,
    mask: Any = None,
    *,
    nesterov: bool = True,
    policy: PolicyLike | None = None,
    state_dtype: Any = None,
    residual_bits: int | None = None,
) -> Transformation:
    r"""`nadam` with the decoupled weight decay $-\alpha_k \lambda W$.

    Examples:
        >>> opt = gx.nadamw(0.1, weight_decay=0.5)
        >>> print(opt.update(3.0, opt.init(1.0), 1.0)[0])
        -0.1974
    """
    return adamw(
        learning_rate,
        b1,
        b2,
        eps,
        eps_root,
        mu_dtype,
        weight_decay,
        mask,
        nesterov=nesterov,
        policy=policy,
        state_dtype=state_dtype,
        residual_bits=residual_bits,
    )


@injectable
def amsgrad(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: Any = None,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
    *,
    policy: PolicyLike | None = None,
    state_dtype: Any = None,
    residual_bits: int | None = None,
) -> Transformation:
    r"""AMSGrad (Reddi et al. 2018): `adam` with $\max_{i \le k} \hat v_i$ in place of $\hat v$.

    Examples:
        >>> opt = gx.amsgrad(0.1)
        >>> print(opt.update(3.0, opt.init(1.0), 1.0)[0])
        -0.1000
    """
    check_decay(b2=b2)
    return make_preset(
        max_second_moment(b2, debias=bias_correction_nu, state_dtype=state_dtype),
        variance_correction(eps, eps_in_sqrt=False, eps_root=eps_root),
        make_first_moment_stage(b1, False, state_dtype, mu_dtype, bias_correction_mu),
        lr_schedule(learning_rate, policy),
        state_dtype=state_dtype,
        residual_bits=residual_bits,
    )


@injectable
def radam(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    threshold: Scalar = 5.0,
    *,
    nesterov: bool = False,
    policy: PolicyLike | None = None,
    state_dtype: Any = None,
    residual_bits: int | None = None,
) -> Transformation:
    r"""RAdam (Liu et al. 2020): `adam` with $w = 1$ at first, then `rectified_correction`'s $w$.

    Examples:
        >>> opt = gx.radam(0.1)
        >>> print(opt.update(3.0, opt.init(1.0), 1.0)[0])
        -0.3000
    """
    check_decay.constant(b2=b2)
    return make_preset(
        ema_second_moment(b2, debias=True, state_dtype=state_dtype),
        rectified_correction(b2, eps, eps_root=eps_root, threshold=threshold),
        make_first_moment_stage(b1, nesterov, state_dtype),
        lr_schedule(learning_rate, policy),
        state_dtype=state_dtype,
        residual_bits=residual_bits,
    )


@injectable
def adamax(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: Scalar = 1e-8,
    *,
    policy: PolicyLike | None = None,
    state_dtype: Any = None,
    residual_bits: int | None = None,
) -> Transformation:
    r"""Adamax (Kingma and Ba 2015): $\hat m / u$, with $u$ from `infinity_second_moment`.

    Examples:
        >>> opt = gx.adamax(0.1)
        >>> print(opt.update(3.0, opt.init(1.0), 1.0)[0])
        -0.1000
    """
    check_decay(b2=b2)
    return make_preset(
        infinity_second_moment(b2, eps, state_dtype=state_dtype),
        variance_correction(0.0),
        make_first_moment_stage(b1, False, state_dtype),
        lr_schedule(learning_rate, policy),
        state_dtype=state_dtype,
        residual_bits=residual_bits,
    )


@injectable
def adabelief(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: Scalar = 1e-16,
    eps_root: Scalar = 1e-16,
    weight_decay: ScalarOrSchedule | None = None,
    weight_decay_mask: Any = None,
    *,
    nesterov: bool = False,
    policy: PolicyLike | None = None,
    state_dtype: Any = None,
    residual_bits: int | None = None,
) -> Transformation:
    r"""AdaBelief (Zhuang et al. 2020): `adam` with $v$ the average of $|g - m|^2$.

    Examples:
        >>> opt = gx.adabelief(0.1)
        >>> print(opt.update(3.0, opt.init(1.0), 1.0)[0])
        -0.1111
    """
    check_decay(b2=b2)
    check_nonnegative.constant(eps_root=eps_root)
    return make_preset(
        make_first_moment_stage(b1, nesterov, state_dtype),
        belief_second_moment(b2, eps_root, debias=True, state_dtype=state_dtype),
        variance_correction(eps, eps_in_sqrt=False),
        make_decay_stage(weight_decay, weight_decay_mask),
        lr_schedule(learning_rate, policy),
        state_dtype=state_dtype,
        residual_bits=residual_bits,
    )


@injectable
def yogi(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: Scalar = 1e-3,
    *,
    policy: PolicyLike | None = None,
    state_dtype: Any = None,
    residual_bits: int | None = None,
) -> Transformation:
    r"""Yogi (Zaheer et al. 2018): `adam` with $v$ moved by $\pm(1 - \gamma_2)\,|g|^2$.

    Examples:
        >>> opt = gx.yogi(0.1)
        >>> print(opt.update(3.0, opt.init(1.0), 1.0)[0])
        -0.1000
    """
    check_decay(b2=b2)
    return make_preset(
        yogi_second_moment(b2, debias=True, state_dtype=state_dtype),
        variance_correction(eps, eps_in_sqrt=False),
        make_first_moment_stage(b1, False, state_dtype),
        lr_schedule(learning_rate, policy),
        state_dtype=state_dtype,
        residual_bits=residual_bits,
    )
