"""Rates from the curvature between two points: s is the change in W, and y the change in g."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from gsgd_optax.extend import (
    AxisName,
    Tree,
    check_count,
    compute_norm,
    divide_safely,
    select,
    zeros_like,
)
from gsgd_optax.policies.vectors import clip_learning_rate, compare_vectors, compute_if, overwrite
from gsgd_optax.stages.rules import Policy


class SecantState(NamedTuple):
    last_point: Tree
    last_grad: Tree
    alpha: Any = 0.0

    @classmethod
    def init_state(cls, params: Tree) -> "SecantState":
        return cls(zeros_like(params), zeros_like(params))

    def measure_curvature(
        self, point: Tree, grad: Tree, axis_name: AxisName
    ) -> tuple[jax.Array, jax.Array]:
        """‖s‖/‖y‖, which is 0 if either is, and the cosine between s and y."""
        origins = self.last_point, self.last_grad
        s_norm, y_norm, cos = compare_vectors(point, grad, axis_name, origins=origins)
        return divide_safely(s_norm, y_norm, 0), cos

    def estimate_learning_rate(
        self, is_first: Any, alpha0: Any, params: Tree, step: Tree, axis: AxisName
    ) -> jax.Array:
        """The learning rate while the curvature is unknown: α_0, then ten times the last."""
        increased = jnp.where(compute_norm(step, axis) > 0, 10 * self.alpha, self.alpha)
        return clip_learning_rate(
            jnp.where(is_first | (self.alpha == 0), alpha0, increased), params, step, axis
        )


def _get_positive_cosine(cos: jax.Array) -> jax.Array:
    """The cosine where it shows positive curvature, and else 1, which selects ‖s‖/‖y‖."""
    return jnp.where(cos > jnp.finfo(cos.dtype).eps, cos, 1)


def barzilai_borwein(variant: int = 1, *, axis_name: AxisName = None) -> Policy:
    r"""Barzilai and Borwein's (1988) rates: $s^Ts/s^Ty$, $s^Ty/y^Ty$ or $\|s\|/\|y\|$.

    `variant` is 1, 2 or 3. The first step uses $\alpha_0$, and negative curvature uses variant 3.

    Examples:
        >>> opt = gx.lr_schedule(0.125, gx.policies.barzilai_borwein())
        >>> _, state = opt.update(4.0, opt.init(1.0), 1.0)  # f = 2 x²
        >>> print(opt.update(2.0, state, 0.5)[0])
        -0.5000
    """
    if variant not in (1, 2, 3):
        raise ValueError(f"variant must be 1, 2 or 3, got {variant!r}")

    def update(
        k: Any, alpha0: Any, params: Tree, grad: Tree, state: SecantState, **extra: Any
    ) -> tuple[jax.Array, SecantState]:
        quotient, cos = state.measure_curvature(extra["grad_point"], grad, axis_name)
        alpha = quotient * _get_positive_cosine(cos) ** {1: -1, 2: 1, 3: 0}[variant]
        fallback = state.estimate_learning_rate(
            k == 0, alpha0, params, extra["direction"], axis_name
        )
        alpha = jnp.where((k > 0) & (quotient > 0), alpha, fallback)
        return alpha, overwrite(state, SecantState(extra["grad_point"], grad, alpha), alpha)

    return Policy(SecantState.init_state, update)


def sgd_bb(steps_per_epoch: int, *, axis_name: AxisName = None) -> Policy:
    r"""SGD-BB (Tan et al. 2016): one rate an epoch, $\alpha = s^Ts / (S\,|s^Ty|)$.

    $S$ is `steps_per_epoch`, $s$ the move over the last epoch, and $y$ the difference between the
    mean gradients of the last two. The first two epochs use $\alpha_0$. If the gradient grows
    tenfold beyond the last epoch's largest, the rate falls in proportion for the rest of the epoch.

    Examples:
        >>> opt = gx.lr_schedule(0.125, gx.policies.sgd_bb(steps_per_epoch=2))
        >>> x, state = 1.0, opt.init(1.0)
        >>> for _ in range(5):
        ...     update, state = opt.update(4 * x, state, x)
        ...     x += update
        >>> print(gx.diagnostics(state)["learning_rate"])
        0.04167
    """
    check_count(steps_per_epoch=steps_per_epoch)

    def init(params: Tree) -> tuple[Any, ...]:
        return SecantState.init_state(params), zeros_like(params), 0, 0.0, 0.0

    def update(k: Any, alpha0: Any, params: Tree, grad: Tree, state: Any, **extra: Any) -> Any:
        last, mean, step_index, reference_norm, max_norm = state
        is_epoch_start, is_early = step_index == 0, k < 2 * steps_per_epoch
        point, grad_norm = extra["grad_point"], compute_norm(grad, axis_name)

        def estimate_rate() -> jax.Array:
            quotient, cos = last.measure_curvature(point, mean, axis_name)
            rate = quotient / _get_positive_cosine(jnp.abs(cos)) / steps_per_epoch
            step = extra["direction"]
            fallback = last.estimate_learning_rate(is_early, alpha0, params, step, axis_name)
            return jnp.where(~is_early & (quotient > 0), rate, fallback)

        alpha = compute_if(is_early | is_epoch_start, estimate_rate, last.alpha)
        # s and y come from different stretches of the path, so their quotient can be unstable.
        reference_norm = jnp.where(
            k == 0, grad_norm, jnp.where(is_epoch_start, max_norm, reference_norm)
        )
        max_norm = jnp.where(is_epoch_start, grad_norm, jnp.maximum(max_norm, grad_norm))
        is_spike = (grad_norm > 10 * reference_norm) & (grad_norm == max_norm) & ~is_early
        alpha = jnp.where(is_spike, alpha * divide_safely(reference_norm, grad_norm, 0), alpha)
        is_stored = is_epoch_start & ~(alpha < 0)  # It waits for alpha, as `overwrite` does.
        last = select(is_stored, SecantState(point, mean, alpha), last._replace(alpha=alpha))
        contribution = optax.tree.scale(1 / steps_per_epoch, grad)
        mean = jax.tree.map(lambda m, g: jnp.where(is_epoch_start, 0, m) + g, mean, contribution)
        return alpha, (last, mean, (step_index + 1) % steps_per_epoch, reference_norm, max_norm)

    return Policy(init, update)


def adgd(*, axis_name: AxisName = None) -> Policy:
    r"""AdGD (Malitsky and Mishchenko 2020), which converges on any smooth convex loss.

    $$\alpha_k = \min\Big(\sqrt{1 + \alpha_{k-1}/\alpha_{k-2}}\ \alpha_{k-1},\
                          \frac{\|s\|}{2\|y\|}\Big)$$

    The first step uses $\alpha_0$ and the second only the right-hand term.

    Examples:
        >>> opt = gx.lr_schedule(0.125, gx.policies.adgd())
        >>> _, state = opt.update(4.0, opt.init(1.0), 1.0)  # f = 2 x²
        >>> print(opt.update(2.0, state, 0.5)[0])
        -0.2500
    """

    def update(k: Any, alpha0: Any, params: Tree, grad: Tree, state: Any, **extra: Any) -> Any:
        last, limit = state  # A limit of 0 means no limit.
        quotient, _ = last.measure_curvature(extra["grad_point"], grad, axis_name)
        measured = (k > 0) & (quotient > 0)
        fallback = last.estimate_learning_rate(
            k == 0, alpha0, params, extra["direction"], axis_name
        )
        alpha = jnp.where(measured, quotient / 2, fallback)
        alpha = jnp.where(limit > 0, jnp.minimum(limit, alpha), alpha)
        increased = jnp.sqrt(1 + divide_safely(alpha, last.alpha, 0)) * alpha
        limit = jnp.where(measured | (limit > 0), increased, 0)
        return alpha, (overwrite(last, SecantState(extra["grad_point"], grad, alpha), alpha), limit)

    return Policy(lambda params: (SecantState.init_state(params), 0.0), update)
