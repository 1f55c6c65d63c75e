"""Training loops and a small problem that many tests share."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

import gsgd_optax as gx

_rng = np.random.default_rng(0)
_factor = _rng.normal(size=(12, 6))
HESSIAN, START = _factor.T @ _factor / 12, _rng.normal(size=6)


def compute_quadratic(x):
    return x @ HESSIAN @ x / 2


def compute_gradient(x, k=None):
    return HESSIAN @ x


def take_step(optimizer, loss, params, state):
    """One step of a plain loop that passes every extra argument."""
    value, grads = jax.value_and_grad(loss)(params)
    updates, state = optimizer.update(grads, state, params, value=value, value_fn=loss)
    return optax.apply_updates(params, updates), state


def run_optimizer(optimizer, loss, params, steps):
    """The iterates W_1, W_2, ... stacked, from a compiled loop."""

    def scan_body(carry, _):
        carry = take_step(optimizer, loss, *carry)
        return carry, gx.eval_params(*carry)

    params = jax.tree.map(jnp.asarray, params)
    return jax.lax.scan(scan_body, (params, optimizer.init(params)), length=steps)[1]


def apply_gradients(optimizer, params, grads, state=None):
    """The params and state after the gradients that are stacked along the first axis."""

    def scan_body(carry, g):
        updates, state = optimizer.update(g, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    params = jax.tree.map(jnp.asarray, params)
    state = optimizer.init(params) if state is None else state
    return jax.lax.scan(scan_body, (params, state), jax.tree.map(jnp.asarray, grads))[0]


def repeat_step(optimizer, params, grads, step_count, state=None):
    """The params and state after `step_count` steps with one gradient."""

    def loop_body(_, carry):
        updates, state = optimizer.update(grads, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    state = optimizer.init(params) if state is None else state
    return jax.lax.fori_loop(0, step_count, loop_body, (params, state))


def assert_close(actual, expected, tolerance=1e-12):
    """Compare dicts and tuples leaf by leaf, and all else as arrays that broadcast."""

    def check_leaf(a, b):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=False)

    if isinstance(actual, dict | tuple):
        jax.tree.map(check_leaf, actual, expected)
    else:
        check_leaf(actual, expected)


def assert_identical(actual, expected):
    chex.assert_trees_all_equal(*jax.tree.map(np.asarray, (actual, expected)), strict=True)


def make_regression(size=50, seed=0):
    """A loss, a start and data for `fit`."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(size, 4))
    return (
        compute_squared_error,
        {"w": np.zeros(4), "b": np.zeros(())},
        (x, x @ [1, -2, 3, 0.5] + 1),
    )


def compute_squared_error(params, batch):
    return jnp.mean((batch[0] @ params["w"] + params["b"] - batch[1]) ** 2) / 2


def read_buffer(state, name):
    return gx.unpack(optax.tree.get(state, name))
