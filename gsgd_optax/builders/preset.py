"""Chaining stages into a preset."""

from typing import Any

import jax.numpy as jnp
import optax

from gsgd_optax.core import sharding
from gsgd_optax.core.composition import PresetState, pack_state, unpack_state
from gsgd_optax.core.trees import Tree
from gsgd_optax.core.validation import Transformation
from gsgd_optax.precision.master_weights import master_weights
from gsgd_optax.precision.storage import check_state_dtype


def make_preset(
    *stages: Transformation | None, state_dtype: Any = None, residual_bits: int | None = None
) -> Transformation:
    r"""Chain stages into an optimizer with one `count`, whose stages all see $W$ in float32.

    Args:
        *stages: The stages, through `lr_schedule`. A None is left out.
        state_dtype: The stages' `state_dtype`, which sets the default of `residual_bits`.
        residual_bits: As in `master_weights`. By default 8 with int8 state, and else 16.

    Examples:
        >>> opt = gx.extend.make_preset(gx.ema_first_moment(), gx.lr_schedule(0.1))
        >>> print(optax.tree.get(opt.init(1.0), "count"))
        0
    """
    chain = optax.chain(*(stage for stage in stages if stage is not None))

    def init_state(params: Tree) -> PresetState:
        return sharding.replicate_on_mesh(pack_state(chain.init(params)), params)

    def update_state(grads: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Any, Any]:
        if not isinstance(state, PresetState):
            raise ValueError(
                f"This state is not from this optimizer's init: expected PresetState, got "
                f"{type(state).__name__}. Convert it with gx.import_state."
            )
        updates, chain_state = chain.update(grads, unpack_state(state), params, **extra)
        new_state = pack_state(chain_state)
        # jit cannot reuse the buffer of an argument that is never read, even if it is donated.
        scalars = jnp.where(False, state.scalars, new_state.scalars)
        return updates, new_state._replace(scalars=scalars)

    if residual_bits is None:
        residual_bits = 8 if check_state_dtype(state_dtype) == jnp.int8 else 16
    return master_weights(Transformation(init_state, update_state), residual_bits=residual_bits)
