"""A small regression problem, and literal loops to compare `fit` with."""

import contextlib
import logging
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

import gsgd_optax as gx

TRUE_WEIGHTS = np.array([1, -2, 3, 0.5])
X = np.random.RandomState(0).normal(size=(50, 4)).astype(np.float32)
Y = (X @ TRUE_WEIGHTS + 1).astype(np.float32)
DATA = X, Y
PARAMS = {"w": np.zeros(4, np.float32), "b": np.zeros((), np.float32)}
LEARNING_RATE, MOMENTUM = 0.05, 0.5
OPTIMIZER = optax.sgd(LEARNING_RATE, MOMENTUM)


def compute_loss(params, batch):
    return jnp.mean((batch[0] @ params["w"] + params["b"] - batch[1]) ** 2) / 2


def fit(data=DATA, *, loss_fn=compute_loss, params=PARAMS, optimizer=OPTIMIZER, **options):
    return gx.fit(loss_fn, params, data, optimizer, **options)


def make_batches(batch_size=8, data=DATA):
    """With the default size there are 6 batches of 8 samples and one of 2."""
    return [tuple(x[i : i + batch_size] for x in data) for i in range(0, len(data[0]), batch_size)]


def make_shuffled_batches(batch_size, epochs, seed=0):
    orders = (np.random.RandomState([seed, epoch]).permutation(len(X)) for epoch in range(epochs))
    return [batch for order in orders for batch in make_batches(batch_size, (X[order], Y[order]))]


def run_reference(batches):
    """`OPTIMIZER` in float64 NumPy. Returns params, and each step's loss, size and grad norm."""
    weights, trace, steps = np.zeros(5), np.zeros(5), []
    for x, y in batches:
        features = np.c_[x, np.ones(len(x))]
        error = features @ weights - y
        grad = error @ features / len(x)
        trace = MOMENTUM * trace + grad
        weights = weights - LEARNING_RATE * trace
        steps.append((np.mean(error**2) / 2, len(x), np.linalg.norm(grad)))
    return {"w": weights[:4], "b": weights[4]}, *np.reshape(steps, (-1, 3)).T


def assert_close(actual, expected, tolerance=2e-5):
    actual, expected = jax.tree.map(np.asarray, (actual, expected))
    chex.assert_trees_all_close(actual, expected, rtol=tolerance, atol=tolerance)


def assert_matches_reference(result, batches):
    assert result.steps == len(batches)
    assert_close(result.params, run_reference(batches)[0])


def assert_same_run(result, expected):
    assert (result.steps, result.epochs) == (expected.steps, expected.epochs)
    chex.assert_trees_all_equal(*((r.params, r.opt_state, r.history) for r in (result, expected)))


@contextlib.contextmanager
def record_compilations(caplog):
    """Yield a list that afterwards has the name of each function that XLA compiled."""
    names = []
    caplog.clear()
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        yield names
    names += re.findall(r"Finished XLA compilation of jit\((\w+)\)", caplog.text)
