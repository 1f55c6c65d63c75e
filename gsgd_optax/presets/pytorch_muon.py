"""The chain of `gx.pytorch.muon`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from gsgd_optax.core.trees import get_path
from gsgd_optax.extend import (
    ParamRole,
    Scalar,
    ScalarOrSchedule,
    Transformation,
    Tree,
    UpdateContext,
    check_decay,
    check_nonnegative,
    format_path,
    index_by_path,
    infer_roles,
    injectable,
    make_preset,
    make_stateless_stage,
)
from gsgd_optax.presets.matrix import make_muon_scale
from gsgd_optax.presets.optional_stages import make_decay_stage, make_first_moment_stage
from gsgd_optax.stages.learning_rate import lr_schedule
from gsgd_optax.stages.linalg.polar import NEWTON_SCHULZ
from gsgd_optax.stages.orthogonalization import orthogonalize


@injectable(static=["ns_steps", "ns_dtype"])
def muon(
    lr: ScalarOrSchedule = 1e-3,
    weight_decay: ScalarOrSchedule = 0.1,
    momentum: ScalarOrSchedule = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[float, float, float] = NEWTON_SCHULZ,
    eps: Scalar = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: str | None = None,
    *,
    roles: Any = None,
    ns_dtype: Any = jnp.bfloat16,
    state_dtype: Any = None,
    residual_bits: int | None = None,
) -> Transformation:
    r"""`torch.optim.Muon`: $W \leftarrow W - \alpha_k\,(s\,UV^T + \lambda W)$, in bfloat16.

    As in PyTorch, it takes only matrices, embeddings included: partition the vectors off. A
    2-D leaf is (fan-out, fan-in), as PyTorch stores it, unless it is a Flax `kernel`.

    Examples:
        >>> opt, params = gx.pytorch.muon(0.1), jnp.zeros((1, 1))
        >>> print(opt.update(params + 3, opt.init(params), params)[0])
        [[-0.07]]
    """
    check_nonnegative(lr=lr)
    check_decay(momentum=momentum)
    if adjust_lr_fn not in (None, "original", "match_rms_adamw"):
        raise ValueError(
            f'adjust_lr_fn must be None, "original" or "match_rms_adamw", got {adjust_lr_fn!r}'
        )

    def get_roles(weights: Tree) -> Any:
        def get_role(keys: Any, weight: jax.Array, inferred: ParamRole) -> Any:
            if weight.ndim != 2:
                return "vector" if inferred.kind == "vector" else "matrix"
            is_kernel = get_path(keys)[-1:] == ("kernel",)
            return ParamRole("matrix", (0,), (1,)) if is_kernel else ParamRole("matrix", (1,), (0,))

        inferred = infer_roles(weights, roles)
        return jax.tree.map_with_path(get_role, weights, inferred) if roles is None else roles

    def require_matrices(context: UpdateContext) -> UpdateContext:
        for path, role in index_by_path(infer_roles(context.g, get_roles(context.g))).items():
            if role.kind == "vector":
                raise ValueError(
                    f"pytorch.muon takes only matrices, but {format_path(path)} is not one: "
                    "give it to another optimizer with optax.partition, or use gx.muon."
                )
        return context

    make_stage = functools.partial(
        orthogonalize,
        ns_coefficients,
        ns_steps,
        scale=make_muon_scale(0.2 if adjust_lr_fn == "match_rms_adamw" else None),
        eps=eps,
        normalization="clamped_frobenius",
        dtype=ns_dtype,
        kinds=("matrix", "head", "embedding"),
    )

    def update_direction(context: UpdateContext, *args: Any, **extra: Any) -> Any:
        return make_stage(roles=get_roles(context.g)).update(context, *args, **extra)

    return make_preset(
        make_stateless_stage("pytorch.muon", require_matrices),
        make_first_moment_stage(momentum, nesterov, state_dtype, debias=False),
        Transformation(make_stage().init, update_direction),
        make_decay_stage(weight_decay, None),
        lr_schedule(lr),
        state_dtype=state_dtype,
        residual_bits=residual_bits,
    )
