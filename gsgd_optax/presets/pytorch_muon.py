"""The chain of `gx.pytorch.muon`."""

from typing import Any

import jax.numpy as jnp

from gsgd_optax.extend import (
    Scalar,
    ScalarOrSchedule,
    Transformation,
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
    `weight` is (fan-out, fan-in), as PyTorch stores it, and a Flax `kernel` is its transpose.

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

    def require_matrices(context: UpdateContext) -> UpdateContext:
        for path, role in index_by_path(infer_roles(context.g, roles)).items():
            if role.kind == "vector":
                raise ValueError(
                    f"pytorch.muon takes only matrices, but {format_path(path)} is not one: "
                    "give it to another optimizer with optax.partition, or use gx.muon."
                )
        return context

    scale = make_muon_scale(0.2 if adjust_lr_fn == "match_rms_adamw" else None)
    kinds = ("matrix", "head", "embedding")
    return make_preset(
        make_stateless_stage("pytorch.muon", require_matrices),
        make_first_moment_stage(momentum, nesterov, state_dtype, debias=False),
        orthogonalize(
            ns_coefficients,
            ns_steps,
            scale=scale,
            eps=eps,
            dtype=ns_dtype,
            kinds=kinds,
            roles="matrix" if roles is None else roles,  # PyTorch splits no fused kernel.
        ),
        make_decay_stage(weight_decay, None),
        lr_schedule(lr),
        state_dtype=state_dtype,
        residual_bits=residual_bits,
    )
