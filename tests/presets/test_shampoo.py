"""`shampoo` against a literal version."""

import itertools

import jax
import numpy as np
import optax
import pytest

import gsgd_optax as gx
from tests import oracles
from tests.helpers import apply_gradients, assert_close


@pytest.mark.parametrize(("root", "kl"), [(4, False), (2, False), (2, True)])
def test_each_block_follows_the_literal_version_and_other_leaves_follow_adamw(root, kl, x64):
    rng, shapes = np.random.default_rng(0), {"kernel": (7, 9), "bias": (9,), "embedding": (5, 7)}
    params = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    grads = {name: rng.normal(size=(20, *shape)) for name, shape in shapes.items()}
    options = {"root": root, "kl": kl, "matrix_eps": 1e-5, "block_size": 4, "refresh_interval": 4}
    optimizer = gx.shampoo(0.1, 0.8, 0.9, weight_decay=0.05, nesterov=False, **options)
    adamw = optax.adamw(0.1, 0.8, 0.9, weight_decay=0.05)
    expected = jax.tree.map(np.array, apply_gradients(adamw, params, grads)[0])
    for block in itertools.product(np.s_[:4, 4:], np.s_[:3, 3:6, 6:]):
        start, block_grads = params["kernel"][block], grads["kernel"][:, *block]
        expected["kernel"][block] = oracles.shampoo(
            start, block_grads, 0.1, 0.8, 0.9, 0.05, 1e-5, root, kl, 4
        )
    assert_close(apply_gradients(optimizer, params, grads)[0], expected, 1e-8)


def test_a_singular_gradient_of_any_scale_keeps_its_direction_and_gets_the_grafted_norm():
    rng = np.random.default_rng(0)
    scales = np.float32([0, 1e-30, 1, 1e30])[:, None, None]
    grad = np.outer(*rng.normal(size=(2, 40))).astype(np.float32)
    stages = gx.ema_first_moment(0.0), gx.shampoo_direction(kl=True), gx.lr_schedule(1.0)
    grads = np.broadcast_to(scales * grad, (12, 4, 40, 40))
    params, state = apply_gradients(optax.chain(*stages), 0 * grads[0], grads)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(state))
    assert not params[0].any()
    errors = np.linalg.norm(params[1:] / scales[1:] / 12 + grad, axis=(1, 2))
    assert errors.max() < 0.1 * np.linalg.norm(grad)
