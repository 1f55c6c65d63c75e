"""Sequences for β_k, where k counts from 0 and β_k multiplies W_k − W_{k−1}."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import optax

from gsgd_optax.extend import (
    AxisName,
    Range,
    Scalar,
    ScalarOrSchedule,
    Tree,
    check_decay,
    check_positive,
    evaluate_schedule,
    select,
)
from gsgd_optax.policies.vectors import compare_vectors
from gsgd_optax.stages.rules import MomentumRule

__all__ = ["chambolle_dossal", "fista", "restart", "strongly_convex", "sutskever"]


def fista() -> MomentumRule:
    r"""FISTA's sequence (Beck and Teboulle 2009).

    $$\beta_k = \frac{t_k - 1}{t_{k+1}}, \qquad t_1 = 1, \qquad
      t_{k+1} = \frac{1 + \sqrt{1 + 4 t_k^2}}{2}$$

    Examples:
        >>> opt = gx.nesterov(0.1, gx.momentum.fista())
        >>> state = opt.init(0.0)
        >>> for _ in range(3):
        ...     _, state = opt.update(1.0, state, 0.0)
        >>> print(gx.diagnostics(state)["momentum"])
        0.2818
    """

    def update(k: Any, grad: Tree, step: Tree, t: jax.Array) -> tuple[jax.Array, jax.Array]:
        next_t = (1 + jnp.sqrt(1 + 4 * t * t)) / 2
        return (t - 1) / next_t, next_t

    return MomentumRule(lambda _: 1.0, update)


def chambolle_dossal(a: Scalar = 3.0) -> optax.Schedule:
    r"""Chambolle and Dossal's (2015) $\beta_k = \max(k - 1, 0) / (k + a)$, for $a \ge 2$.

    Examples:
        >>> print(gx.momentum.chambolle_dossal(2.0)(3))
        0.4000
    """
    Range(2).constant(a=a)
    return lambda k: jnp.maximum(jnp.asarray(k, float) - 1, 0) / (jnp.asarray(k, float) + a)


def strongly_convex(L: Scalar, mu: Scalar) -> Scalar:
    r"""Nesterov's constant for the rate $1/L$: $(\sqrt L - \sqrt\mu)/(\sqrt L + \sqrt\mu)$.

    Examples:
        >>> gx.momentum.strongly_convex(L=9.0, mu=1.0)
        0.5
    """
    check_positive.constant(L=L, mu=mu)
    if isinstance(L, numbers.Real) and isinstance(mu, numbers.Real) and float(mu) > float(L):
        raise ValueError(f"mu must be at most L, got mu={mu} and L={L}: are they swapped?")
    return (L**0.5 - mu**0.5) / (L**0.5 + mu**0.5)


def sutskever(maximum: Scalar = 0.99) -> optax.Schedule:
    r"""Sutskever et al. (2013): $\min(1 - 1/(2\lfloor k/250 \rfloor + 2),\ \beta_{\max})$.

    Examples:
        >>> print(gx.momentum.sutskever()(250))
        0.75
    """
    check_decay.constant(maximum=maximum)
    return lambda k: jnp.minimum(1 - 0.5 / jnp.asarray(k // 250 + 1, float), maximum)


def restart(
    sequence: ScalarOrSchedule | MomentumRule, *, axis_name: AxisName = None
) -> MomentumRule:
    r"""Start a sequence again whenever $\langle g, W_{k+1} - W_k \rangle > 0$.

    This is the gradient restart of O'Donoghue and Candès (2015). It reaches the strongly convex
    rate without knowing $\mu$. The step after a restart has no momentum, like the first.

    Examples:
        >>> opt = gx.nesterov(1.0, gx.momentum.restart(0.9))
        >>> state = opt.init(0.0)
        >>> for grad in (1.0, -0.1, 0.0):  # The second step ascends.
        ...     _, state = opt.update(grad, state, 0.0)
        >>> print(gx.diagnostics(state)["momentum"])
        0.0
    """
    if isinstance(sequence, MomentumRule):
        rule = sequence
    else:
        check_decay(sequence=sequence)
        rule = MomentumRule(
            lambda _: (), lambda k, *_: (evaluate_schedule(sequence, k.astype(int) + 1), ())
        )

    def update(k: Any, grad: Tree, step: Tree, state: Any) -> tuple[jax.Array, Any]:
        step_count, inner, initial = state
        beta, inner = rule.update(step_count.astype(k.dtype), grad, step, inner)
        is_ascent = compare_vectors(grad, step, axis_name)[2] > 0
        step_count = jnp.where(is_ascent, 0, optax.safe_increment(step_count))
        return jnp.where(is_ascent, 0, beta), (
            step_count,
            select(is_ascent, initial, inner),
            initial,
        )

    return MomentumRule(lambda params: (jnp.int32(0), rule.init(params), rule.init(params)), update)
