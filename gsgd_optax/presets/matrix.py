"""Muon and SOAP."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from gsgd_optax.core import trees
from gsgd_optax.extend import (
    ParamRole,
    Scalar,
    ScalarOrSchedule,
    Transformation,
    Tree,
    UpdateContext,
    abs_sq,
    check_count,
    check_decay,
    infer_roles,
    injectable,
    make_preset,
    make_stateless_stage,
)
from gsgd_optax.presets.optional_stages import make_decay_stage, make_first_moment_stage
from gsgd_optax.stages.correction import variance_correction
from gsgd_optax.stages.eigenbasis import eigenbasis
from gsgd_optax.stages.learning_rate import lr_schedule
from gsgd_optax.stages.linalg.polar import NEWTON_SCHULZ
from gsgd_optax.stages.orthogonalization import orthogonalize
from gsgd_optax.stages.policy_evaluation import PolicyLike
from gsgd_optax.stages.second_moment import ema_second_moment

# The tables that optax names. The second is from Dion (Ahn et al. 2025).
_NAMED_COEFFICIENTS = {
    "standard": NEWTON_SCHULZ,
    "dion": (
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ),
}


def make_muon_scale(rms: Scalar | None) -> Callable[[int, int], Scalar]:
    """The factor on UVᵀ: the original one, or the one that gives it a root mean square of `rms`."""
    if rms is None:
        return lambda fan_in, fan_out: math.sqrt(max(1, fan_out / fan_in))
    return lambda fan_in, fan_out: rms * math.sqrt(max(fan_in, fan_out))


def _partition_by_role(
    make_matrix_stages: Callable[[Tree], list[Any]], other_stages: list[Any], get_roles: Any
) -> Transformation:
    """One chain for the matrices, made from the roles of the whole tree, and one for the rest."""

    def build_partition(tree: Tree) -> Transformation:
        roles = infer_roles(tree, get_roles(tree))
        groups = {"matrices": make_matrix_stages(roles), "auxiliary": other_stages}
        chains = {name: optax.chain(*filter(None, stages)) for name, stages in groups.items()}
        labels = jax.tree.map(lambda x: "matrices" if x.kind == "matrix" else "auxiliary", roles)
        return optax.partition(chains, lambda _: labels)  # An Equinox tree would be called itself.

    def update(grads: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        if isinstance(grads, UpdateContext) and not grads.writers and not grads.step_rules:
            # An earlier stage, such as `ascend`, has changed only the gradient.
            grads = jax.tree.map(lambda g, skip: None if skip else g, grads.g, grads.skipped)
        if params is None:
            return build_partition(grads).update(grads, state, **extra)
        grads = trees.align_gradients(grads, params)
        return build_partition(params).update(grads, state, params, **extra)

    return Transformation(lambda params: build_partition(params).init(params), update)


def _convert_dimension_numbers(numbers: Any, params: Tree) -> Tree:
    """Roles from optax's tree of `MuonDimensionNumbers`, in which None selects Adam."""

    def is_entry(node: Any) -> bool:
        return node is None or isinstance(node, optax.contrib.MuonDimensionNumbers)

    def convert_entry(entry: Any) -> ParamRole:
        if entry is None:
            return ParamRole("vector")
        fan_in, fan_out = ((a,) if isinstance(a, int) else tuple(a) for a in entry)
        return ParamRole("matrix", fan_in, fan_out)

    numbers = numbers(params) if trees.is_function(numbers, params) else numbers
    return jax.tree.map(convert_entry, numbers, is_leaf=is_entry)


@injectable(static=["ns_steps", "muon_weight_dimension_numbers", "ns_dtype"])
def muon(
    learning_rate: ScalarOrSchedule,
    ns_coeffs: Any = NEWTON_SCHULZ,
    ns_steps: int = 5,
    beta: ScalarOrSchedule = 0.95,
    eps: Scalar = 1e-8,
    weight_decay: ScalarOrSchedule | None = 0.0,
    weight_decay_mask: Any = None,
    mu_dtype: Any = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: str = "frobenius",
    adam_b1: ScalarOrSchedule = 0.9,
    adam_b2: ScalarOrSchedule = 0.999,
    adam_eps_root: Scalar = 0.0,
    adam_weight_decay: ScalarOrSchedule | None = 0.0,
    adam_learning_rate: ScalarOrSchedule | None = None,
    muon_weight_dimension_numbers: Any = None,
    consistent_rms: Scalar | None = None,
    roles: Any = None,
    ns_dtype: Any = None,
    state_dtype: Any = None,
    residual_bits: int | None = None,
) -> Transformation:
    r"""Muon (Jordan et al. 2024) on the matrices, and AdamW on vectors, embeddings and heads.

    $$W \leftarrow W - \alpha_k\,\big(s\,UV^T + \lambda W\big), \qquad U \Sigma V^T = \hat m$$

    The arguments are optax's. $s$ is $\sqrt{\max(1, \text{fan-out} / \text{fan-in})}$, or
    `consistent_rms` times the root of the longer side. `ns_coeffs` may also be `"polar_express"`,
    `roles` overrides the inferred roles, and `ns_dtype` is `orthogonalize`'s `dtype`.

    Examples:
        >>> opt, params = gx.muon(0.1), jnp.zeros((1, 1))
        >>> print(opt.update(params + 3, opt.init(params), params)[0])
        [[-0.07]]
    """
    check_decay(beta=beta, adam_b1=adam_b1, adam_b2=adam_b2)
    check_count(ns_steps=ns_steps)
    if roles is not None and muon_weight_dimension_numbers is not None:
        raise ValueError("Pass either roles or muon_weight_dimension_numbers, not both.")
    if isinstance(ns_coeffs, str):
        ns_coeffs = _NAMED_COEFFICIENTS.get(ns_coeffs, ns_coeffs)
    is_table = not isinstance(ns_coeffs, str) and np.ndim(ns_coeffs) == 2
    iteration_count = min(ns_steps, len(ns_coeffs)) if is_table else ns_steps

    def get_roles(params: Tree) -> Any:
        numbers = muon_weight_dimension_numbers
        return roles if numbers is None else _convert_dimension_numbers(numbers, params)

    def make_muon_stages(leaf_roles: Tree) -> list[Any]:
        return [
            make_first_moment_stage(beta, nesterov, state_dtype, mu_dtype),
            orthogonalize(
                ns_coeffs,
                iteration_count,
                scale=make_muon_scale(consistent_rms),
                eps=eps,
                normalization=preconditioning,
                dual_scale=adaptive,
                dtype=ns_dtype,
                roles=leaf_roles,
            ),
            make_decay_stage(weight_decay, weight_decay_mask),
            lr_schedule(learning_rate),
        ]

    make_muon_stages(None)  # Checks the arguments now, not at init.
    adamw_stages = [
        ema_second_moment(adam_b2, debias=True, state_dtype=state_dtype),
        variance_correction(eps, eps_in_sqrt=False, eps_root=adam_eps_root),
        make_first_moment_stage(adam_b1, nesterov, state_dtype, mu_dtype),
        make_decay_stage(adam_weight_decay, None),
        lr_schedule(learning_rate if adam_learning_rate is None else adam_learning_rate),
    ]
    return make_preset(
        _partition_by_role(make_muon_stages, adamw_stages, get_roles),
        state_dtype=state_dtype,
        residual_bits=residual_bits,
    )


def _drop_overflow(context: UpdateContext) -> UpdateContext:
    """Zero each finite entry of g whose square overflows, since it would enter m but not v."""
    g = jax.tree.map(lambda g: jnp.where(jnp.isinf(abs_sq(g)), 0 * g, g), context.g)
    return context.replace(g=g)


@injectable(static=["refresh_interval", "max_size"])
def soap(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.95,
    b2: Scalar = 0.95,
    eps: Scalar = 1e-8,
    weight_decay: ScalarOrSchedule | None = 0.01,
    mask: Any = None,
    *,
    refresh_interval: int = 10,
    max_size: int = 4096,
    roles: Any = None,
    policy: PolicyLike | None = None,
    state_dtype: Any = None,
    residual_bits: int | None = None,
) -> Transformation:
    r"""SOAP (Vyas et al. 2024): AdamW in the eigenbases $U$ of $GG^T$ and $V$ of $G^TG$.

    $$W \leftarrow W - \alpha_k \Big(U\,\frac{U^T \hat m V}{\sqrt{\hat v} + \varepsilon}\,V^T
      + \lambda W\Big), \qquad v \text{ the average of } (U^T G V)^2$$

    Each side of up to `max_size` has a full basis, and a longer one none. The bases average with
    the decay `b2`, and are refreshed every `refresh_interval` steps. The rotations use TF32 on a
    GPU, whose error is far below the noise of a gradient. An entry of the gradient whose square
    overflows counts as 0.

    Examples:
        >>> opt, params = gx.soap(0.1), jnp.zeros((2, 2))
        >>> print(jnp.diag(opt.update(jnp.diag(jnp.array([3, 0.5])), opt.init(params), params)[0]))
        [-0.100 -0.100]
    """
    check_decay.constant(b2=b2)
    return make_preset(
        make_stateless_stage("soap", _drop_overflow),
        make_first_moment_stage(b1, False, state_dtype),
        eigenbasis(
            ema_second_moment(b2, debias=True, state_dtype=state_dtype),
            variance_correction(eps, eps_in_sqrt=False),
            rank=None,
            decay=b2,
            two_sided=True,
            max_size=max_size,
            refresh_interval=refresh_interval,
            precision="high",
            roles=roles,
        ),
        make_decay_stage(weight_decay, mask),
        lr_schedule(learning_rate, policy),
        state_dtype=state_dtype,
        residual_bits=residual_bits,
    )
