"""A mini-batch optimizer with no learning rate to tune."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gsgd_optax.extend import (
    MATRIX_KINDS,
    Range,
    Scalar,
    ScalarOrSchedule,
    Transformation,
    Tree,
    check_nonnegative,
    evaluate_schedule,
    infer_roles,
    injectable,
    make_preset,
)
from gsgd_optax.policies.prodigy import bounded_prodigy
from gsgd_optax.presets.optional_stages import make_decay_stage
from gsgd_optax.stages import orthogonalization
from gsgd_optax.stages.balance import balance_rows
from gsgd_optax.stages.correction import variance_correction
from gsgd_optax.stages.eigenbasis import eigenbasis
from gsgd_optax.stages.first_moment import nesterov_first_moment
from gsgd_optax.stages.gradient_scale import rescale_gradient
from gsgd_optax.stages.learning_rate import lr_schedule
from gsgd_optax.stages.relative_step import quadratic_weight_decay, scale_by_initial_rms
from gsgd_optax.stages.second_moment import ema_second_moment
from gsgd_optax.wrappers.averaging import average_params

Schedule = Callable[[jax.Array], jax.Array]
_MAX_ROTATED_WIDTH = 255


def _compute_size_factor(params: Tree, roles: Any) -> float:
    """(width / 256)^−0.345, up to 1. The width is the typical shorter side of the matrices."""
    pairs = zip(*map(jax.tree.leaves, (params, infer_roles(params, roles))), strict=True)
    shapes = [
        role.get_matrix_shape(shape)
        for x, role in pairs
        for shape in role.get_part_shapes(x.shape)
        if role.kind == "matrix" and x.size
    ]
    log_sum = sum(math.prod(shape) * math.log(min(shape[1:]) / 256) for shape in shapes)
    return math.exp(-0.345 * max(log_sum, 0) / max(sum(map(math.prod, shapes)), 1))


def _compute_first_decay(k: jax.Array) -> jax.Array:
    return jnp.minimum(1 - (k.astype(float) + 8) ** (-1 / 3), 0.95)


def _compute_second_decay(k: jax.Array) -> jax.Array:
    return jnp.minimum(1 - 10 / (k.astype(float) + 10), 0.999)


def _make_schedules(total_steps: Scalar | None, scale: ScalarOrSchedule) -> tuple[Schedule, ...]:
    """η_k times `scale`, and the bound on d_k."""

    def compute_eta(k: jax.Array) -> jax.Array:
        factor, t = jnp.asarray(evaluate_schedule(scale, k), float), k.astype(float) + 1
        if total_steps is None:
            return factor * jnp.minimum(t / 20, 1) * (1 + k.astype(float) / 100) ** -0.4
        horizon = jnp.asarray(total_steps, float)
        warmup, decay = t / (0.02 * horizon + 1), (horizon + 1 - t) / (0.98 * horizon)
        return factor * jnp.maximum(jnp.minimum(warmup, decay), 0.2 * (1 - horizon / t))

    def compute_bound(k: jax.Array) -> jax.Array:
        if total_steps is None:
            return jnp.asarray(0.038)
        run_length = jnp.maximum(k.astype(float), jnp.asarray(total_steps, float))
        # Under 100 steps, the weights could not move far enough at the power law's rate.
        return jnp.maximum(0.05 * (run_length / 1000) ** -0.4, 12 / jnp.maximum(run_length, 40))

    return compute_eta, compute_bound


def _make_start(total_steps: Scalar | None) -> ScalarOrSchedule:
    """d_0, which is larger in a short run, since d_k takes about 10 steps to grow tenfold."""
    if total_steps is None:
        return 1e-3
    return lambda _: jnp.clip(0.5 / jnp.asarray(total_steps, float), 1e-3, 1e-2)


@injectable
def auto(
    total_steps: Scalar | None = None,
    *,
    learning_rate_scale: ScalarOrSchedule = 1.0,
    orthogonalize: bool | None = True,
    weight_decay: ScalarOrSchedule | None = None,
    mask: Any = None,
    roles: Any = None,
    state_dtype: Any = None,
    residual_bits: int | None = None,
) -> Transformation:
    r"""Train on mini-batches with no learning rate to tune.

    Its direction $D$ is NAdam's, taken in an eigenbasis of the gradients and orthogonalized.

    $$W_{k+1} = W_k - \alpha_k\,c\,(D + \lambda W_k) - 2\,\alpha_k^2\,W_k, \qquad
      \alpha_k = d_k\,\eta_k$$

    $D$ has an RMS of 1 on a matrix, $c$ is the leaf's scale, and $d_k$ is the estimate of
    `policies.bounded_prodigy`. The last term is that of `quadratic_weight_decay`.

    Args:
        total_steps: The number of updates in the run: in `fit`, epochs times batches. $\eta_k$
            falls to 0 there, and then recovers slowly. With None, `eval_params` returns an average
            of the weights that is good at any step, for one more copy of them.
        learning_rate_scale: A factor on $\eta_k$.
        orthogonalize: False leaves $D$ as it is, for a faster step on CPU but more steps. The state
            is the same either way.
        weight_decay: $\lambda$, on the scale of AdamW's.
        mask: The leaves that `weight_decay` applies to.
        roles: Overrides of the inferred roles, as in `describe_params`.
        state_dtype: `bfloat16` or `int8` to store $m$ and $v$ compactly.
        residual_bits: As in `master_weights`.

    Examples:
        >>> p = gx.problems.least_squares()
        >>> run = gx.fit(p.loss, p.params, p.data, gx.auto(40 * 10), epochs=40, batch_size=20)
        >>> print(p.value(run.params) < 1e-4 * p.value(p.params))
        True
    """
    if total_steps is not None:
        Range(1).constant(total_steps=total_steps)
    check_nonnegative(learning_rate_scale=learning_rate_scale)
    if not isinstance(orthogonalize, bool | None):
        raise TypeError(f"orthogonalize must be True or False, got {orthogonalize!r}")
    eta, bound = _make_schedules(total_steps, learning_rate_scale)
    start = _make_start(total_steps)
    policy = bounded_prodigy(
        bound, start=start, bound_factor=lambda params: _compute_size_factor(params, roles)
    )
    optimizer = make_preset(
        rescale_gradient(),
        nesterov_first_moment(_compute_first_decay, mix=0.9, state_dtype=state_dtype),
        eigenbasis(
            ema_second_moment(_compute_second_decay, debias=True, state_dtype=state_dtype),
            variance_correction(0.0),
            orthogonalization.orthogonalize(
                "schatten_express",
                4,
                normalization="schatten",
                keep_norm=True,
                kinds=() if orthogonalize is False else MATRIX_KINDS,
                roles=roles,
            ),
            balance_rows(0.4, min_rms=0.2, kinds=("matrix",), roles=roles),
            balance_rows(0.1, min_rms=0.2, kinds=("head",), roles=roles),
            max_width=_MAX_ROTATED_WIDTH,
            dtype=jnp.bfloat16,
            kinds=MATRIX_KINDS,
            roles=roles,
        ),
        make_decay_stage(weight_decay, mask),
        scale_by_initial_rms(roles=roles),
        quadratic_weight_decay(2.0, lambda k: eta(k) * bound(k), roles=roles),
        lr_schedule(eta, policy),
        state_dtype=state_dtype,
        residual_bits=residual_bits,
    )
    if total_steps is None:
        return average_params(optimizer, lambda k: k.astype(float) / (k.astype(float) + 9))
    return optimizer
