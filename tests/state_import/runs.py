"""Small runs with fixed gradients. They are eager, so all tests share the compiled operations."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import serialization

import gsgd_optax as gx

SHAPES = {"bias": (3,), "kernel": (40, 3)}


def make_tree(seed, dtype=jnp.float32, shapes=SHAPES):
    rng = np.random.RandomState(seed)
    return {name: jnp.asarray(rng.normal(size=x).astype(dtype)) for name, x in shapes.items()}


def run_steps(optimizer, params, state, steps):
    for step in steps:
        shapes = {name: x.shape for name, x in params.items()}
        grads = make_tree(100 + step, jax.tree.leaves(params)[0].dtype, shapes)
        updates, state = optimizer.update(grads, state, params)
        params = optax.apply_updates(params, updates)
    return params, state


def start_run(optimizer, params=None, step_count=3):
    params = make_tree(0) if params is None else params
    return run_steps(optimizer, params, optimizer.init(params), range(step_count))


def restore_untyped(state):
    return serialization.msgpack_restore(serialization.to_bytes(state))


def remove_leafless_nodes(tree):
    if not isinstance(tree, dict):
        return tree
    return {key: remove_leafless_nodes(x) for key, x in tree.items() if jax.tree.leaves(x)}


def import_all_forms(optimizer, params, source, **options):
    """Import a typed state, and check that its two untyped forms give the same."""
    state = gx.import_state(optimizer, params, source, **options)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, optimizer.init(params))
    untyped = restore_untyped(source)
    for form in (untyped, remove_leafless_nodes(untyped)):
        chex.assert_trees_all_equal(gx.import_state(optimizer, params, form, **options), state)
    return state


def flatten(tree):
    return np.concatenate([np.asarray(x, np.float32).ravel() for x in jax.tree.leaves(tree)])


def compute_relative_error(actual, expected, start):
    """The distance from `expected`, relative to that which the run covered from `start`."""
    actual, expected, start = map(flatten, (actual, expected, start))
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected - start)
