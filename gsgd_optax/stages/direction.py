"""Direction transforms: T in W ← W − α·T(w⊙m)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from gsgd_optax.extend import Transformation, UpdateContext, make_stateless_stage, map_leaves


def map_direction(fn: Callable[[jax.Array], jax.Array]) -> Transformation:
    r"""Apply `fn` to each leaf of the direction: $w \odot m \leftarrow f(w \odot m)$.

    It follows the stages that write $w$ and $m$. Weight decay and `heavy_ball` stay outside it,
    and a policy sees its result.

    Examples:
        >>> sign = gx.map_direction(jnp.sign)
        >>> opt = optax.chain(gx.ema_first_moment(0.5), sign, gx.lr_schedule(0.25))
        >>> print(opt.update(3.0, opt.init(0.0))[0])
        -0.25
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function of one array, such as jnp.sign, got {fn!r}")

    def transform_leaf(x: jax.Array) -> jax.Array:
        y = fn(x)
        if jnp.shape(y) != x.shape:
            raise ValueError(f"fn must keep the shape {x.shape} of its input, got {jnp.shape(y)}")
        return jnp.asarray(y, x.dtype)

    def update(context: UpdateContext) -> UpdateContext:
        return context.write_direction(map_leaves(transform_leaf, context.get_direction()))

    return make_stateless_stage("map_direction", update)
