"""The two interfaces through which α_k and β_k can keep state."""

from collections.abc import Callable
from typing import Any, NamedTuple

from gsgd_optax.extend import Tree


class Policy(NamedTuple):
    r"""A rule for $\alpha_k$ that keeps state, or needs more than $(k, \alpha_0, W_k, g)$.

    Attributes:
        init: `init(params) -> state`.
        update: `update(k, alpha0, params, grad, state, *, w, m, **extra) -> (alpha, state)`.
            `k` is a float. `w` is ones and `m` is `grad` where no stage wrote them, and after a
            direction transform `w` is ones and `m` its result. `extra` holds `direction`, which
            is $w \odot m$; `grad_point`, where `grad` was taken; `leaf_scales`, from
            `scale_by_initial_rms` or None; the flag `is_direction_transformed`; optax's extra
            arguments such as `value`; and with `value_fn`, the context's `multiply_hessian`.

    Examples:
        >>> halving = gx.Policy(lambda _: 1.0, lambda k, a0, W, g, s, **_: (a0 * s, s / 2))
        >>> opt = gx.lr_schedule(0.1, halving)
        >>> _, state = opt.update(1.0, opt.init(0.0), 0.0)
        >>> print(opt.update(1.0, state, 0.0)[0])
        -0.0500
    """

    init: Callable[[Tree], Any]
    update: Callable[..., tuple[Any, Any]]


class MomentumRule(NamedTuple):
    r"""A rule for $\beta_{k+1}$ that sees the finished step $W_{k+1} - W_k$. It has $\beta_0 = 0$.

    Attributes:
        init: `init(params) -> state`.
        update: `update(k, grad, step, state) -> (next_beta, state)`, with `k` a float. After
            `proximal`, `grad` is the gradient mapping: it includes what the prox added.

    Examples:
        >>> rule = gx.MomentumRule(lambda _: (), lambda k, g, step, s: ((k + 1) / (k + 4), s))
        >>> opt = optax.chain(gx.heavy_ball(rule), gx.lr_schedule(1.0))
        >>> _, state = opt.update(1.0, opt.init(0.0))
        >>> print(opt.update(0.0, state)[0])
        -0.2500
    """

    init: Callable[[Tree], Any]
    update: Callable[..., tuple[Any, Any]]
