"""Weight-shaped state, in the dtype that `state_dtype` asks for."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gsgd_optax.core import sharding, trees
from gsgd_optax.core.trees import Tree
from gsgd_optax.precision import quantization
from gsgd_optax.precision.rounding import NEAREST_ROUNDING_KEY, round_to_bfloat16

_STATE_DTYPES = ("float32", "float64", "complex64", "complex128", "bfloat16", "int8")


class QuantizedTree(NamedTuple):
    """A buffer in int8. Complex leaves stay unquantized in `codes`."""

    codes: Tree
    block_bounds: Any  # A bfloat16 array for each leaf of `codes`, without Flax's metadata.


class BoundRule(NamedTuple):
    """The new block bounds as `update_bound(old bounds, block maxima of sample)`."""

    update_bound: Callable[[jax.Array, jax.Array], jax.Array]
    sample: Tree


def check_state_dtype(state_dtype: Any, name: str = "state_dtype") -> Any:
    """The dtype that the argument names, or None for the default."""
    if state_dtype is None:
        return None
    is_dtype = not isinstance(state_dtype, str) or state_dtype in _STATE_DTYPES
    if not is_dtype or jnp.dtype(state_dtype).name not in _STATE_DTYPES:
        raise ValueError(
            f"{name} must be None or one of {', '.join(_STATE_DTYPES)}, got {state_dtype!r}. For "
            "16 bits use bfloat16: float16 cannot hold the square of a small gradient."
        )
    return jnp.dtype(state_dtype)


def is_compact(state_dtype: Any) -> bool:
    """Whether a result of `check_state_dtype` is bfloat16 or int8."""
    return state_dtype is not None and state_dtype.itemsize < 4


def fill(weights: Tree, value: Any, state_dtype: Any, is_square: bool) -> Tree:
    """A buffer whose elements all equal `value`, sharded like the weights."""
    bound = jnp.abs(jnp.asarray(value, jnp.float32)).astype(jnp.bfloat16)

    def fill_leaf(weight: jax.Array) -> jax.Array:
        is_complex = jnp.iscomplexobj(weight) and not is_square
        if state_dtype is None or (is_complex and state_dtype.kind != "c"):
            dtype = weight.dtype if is_complex else jnp.finfo(weight.dtype).dtype
        elif state_dtype == jnp.int8:
            dtype = jnp.dtype(jnp.uint8 if is_square else jnp.int8)
            return sharding.full_like(weight, _encode_constant(value, bound, dtype), dtype)
        else:
            is_real = state_dtype.kind == "c" and not is_complex
            dtype = jnp.finfo(state_dtype).dtype if is_real else state_dtype
        return sharding.full_like(weight, value, jax.dtypes.canonicalize_dtype(dtype))

    values = jax.tree.map(fill_leaf, weights)
    if state_dtype != jnp.int8:
        return values
    bounds = jax.tree.map(lambda weight: _fill_bounds(weight, bound), weights)
    return QuantizedTree(values, trees.strip_metadata(bounds))


@functools.partial(jax.jit, static_argnums=2)
def _encode_constant(value: Any, bound: jax.Array, dtype: Any) -> jax.Array:
    x = jnp.asarray(jax.lax.stop_gradient(value), jnp.float32)
    bounds = jax.lax.stop_gradient(bound[None])
    return quantization.encode(x, bounds, NEAREST_ROUNDING_KEY, dtype)


@jax.jit
def _fill_bounds(weight: jax.Array, bound: jax.Array) -> jax.Array:
    return sharding.full_like(quantization.compute_block_maxima(weight), bound, bound.dtype)


def get_template(stored: Tree) -> Tree:
    """A tree with the structure, shapes and working dtypes of a buffer's values."""
    if not isinstance(stored, QuantizedTree):
        return stored
    return jax.tree.map(lambda x: x if trees.is_float(x) else x.astype(jnp.float32), stored.codes)


def store_like(
    value: Tree,
    old: Tree,
    keys: Iterator[Any],
    bound_rule: BoundRule | None = None,
    skipped: Tree = None,
) -> Tree:
    """Round `value` to the storage of the buffer `old`. `keys` are from `rounding.make_keys`."""
    if not isinstance(old, QuantizedTree):
        return jax.tree.map(lambda x, y: _round_to_dtype(x, next(keys), y.dtype), value, old)
    old_codes, structure = trees.flatten(old.codes)
    if not old_codes:
        return old

    # One array for all leaves, so that a GPU merges the small kernels of their bounds.
    bounds_key = jax.lax.optimization_barrier(jnp.stack(next(keys)[::-1]))

    def quantize_leaf(
        x: jax.Array, codes: jax.Array, bounds: jax.Array, sample: Any, key: Any
    ) -> Any:
        if trees.is_float(codes):
            return x.astype(codes.dtype), bounds
        maxima = quantization.compute_block_maxima(sample)
        if bound_rule is not None:
            maxima = bound_rule.update_bound(bounds.astype(jnp.float32), maxima)
        bounds = round_to_bfloat16(maxima.astype(jnp.float32), bounds_key)
        return quantization.encode(x.astype(jnp.float32), bounds, key, codes.dtype), bounds

    leaves, old_bounds = jax.tree.leaves(value), jax.tree.leaves(old.block_bounds)
    samples = leaves if bound_rule is None else jax.tree.leaves(bound_rule.sample)
    pairs = trees.map_leaves(
        quantize_leaf, leaves, old_codes, old_bounds, samples, [next(keys) for _ in leaves]
    )
    for index, is_skipped in enumerate(jax.tree.leaves(skipped)):
        if is_skipped:
            pairs[index] = old_codes[index], old_bounds[index]
    codes, bounds = zip(*pairs, strict=True)
    return QuantizedTree(
        structure.unflatten(codes), jax.tree.unflatten(jax.tree.structure(old.block_bounds), bounds)
    )


_round_to_bfloat16 = jax.jit(round_to_bfloat16, inline=True)
_decode = jax.jit(quantization.decode, inline=True)


def _round_to_dtype(x: jax.Array, key: Any, dtype: Any) -> jax.Array:
    if dtype == jnp.bfloat16:
        return _round_to_bfloat16(x.astype(jnp.float32), key)
    return trees.cast(x, dtype)


def unpack(stored: Tree) -> Tree:
    r"""Read a field of optimizer state as ordinary arrays, whatever its `state_dtype`.

    It undoes the storage, $\mathrm{unpack}(\mathrm{store}(x)) \approx x$, into float32 or wider.

    Examples:
        >>> opt = gx.gsgd(0.1, b2=0.75, state_dtype=jnp.int8)
        >>> _, state = opt.update(2.0, opt.init(0.0), 0.0)
        >>> print(gx.unpack(optax.tree.get(state, "nu")))
        1.0
    """
    if not isinstance(stored, QuantizedTree):
        return trees.get_weights(stored)
    codes, structure = trees.flatten(stored.codes)
    pairs = zip(codes, jax.tree.leaves(stored.block_bounds), strict=False)
    return structure.unflatten([x if trees.is_float(x) else _decode(x, b) for x, b in pairs])
