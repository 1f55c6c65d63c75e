"""A short vector of evenly spaced entries that stands for a whole tree."""

import math

import jax
import jax.numpy as jnp

from gsgd_optax.extend import Tree, with_auto_axes

SAMPLE_SIZE = 4096
PROPORTIONAL_SAMPLE_SIZE = 2048


def _compute_lengths(shape: tuple[int, ...], strides: list[int]) -> list[int]:
    return [-(-length // stride) for length, stride in zip(shape, strides, strict=True)]


def _choose_strides(shape: tuple[int, ...], proportional: bool) -> list[int]:
    """Thin the longest axis, or with `proportional` all axes in turn.

    The latter keeps many rows of an embedding table, of which a batch touches only a few.
    """
    strides, max_size = [1] * len(shape), PROPORTIONAL_SAMPLE_SIZE if proportional else SAMPLE_SIZE
    while math.prod(lengths := _compute_lengths(shape, strides)) > max_size:
        if proportional:
            axis = min((strides[i], -length, i) for i, length in enumerate(lengths) if length > 1)[
                2
            ]
        else:
            axis = lengths.index(max(lengths))
        strides[axis] *= 2
    return strides


def subsample_tree(tree: Tree, weighted: bool = False, proportional: bool = False) -> jax.Array:
    """One vector for the whole tree. `weighted`, it has the tree's sum in expectation."""
    leaves = [x for x in jax.tree.leaves(tree) if x.size]
    if not leaves:
        return jnp.zeros(1, jnp.float32)
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(*(x.dtype for x in leaves))

    def subsample_leaf(x: jax.Array) -> jax.Array:
        strides = _choose_strides(x.shape, proportional)
        sample = jnp.asarray(jax.lax.slice(x, (0,) * x.ndim, x.shape, strides).ravel(), dtype)
        return sample * (x.size / sample.size) if weighted and sample.size < x.size else sample

    def gather_entries(*leaves: jax.Array) -> jax.Array:
        # Without the barrier, XLA compiles the concatenation again for each use.
        samples = jax.lax.concatenate([subsample_leaf(x) for x in leaves], 0)
        return jax.lax.optimization_barrier(samples)

    return with_auto_axes(gather_entries, like=0.0)(*leaves)
