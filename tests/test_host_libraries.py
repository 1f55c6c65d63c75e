"""Our optimizers inside libraries that take an optax optimizer."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import optimistix
import pytest
from numpyro import distributions, infer

import gsgd_optax as gx
from tests.catalog import ALL_OPTIMIZERS

TARGET = np.float32([[1, -2], [0.5, 3]])


def compute_loss(x, _):
    return jnp.sum((x - TARGET) ** 2) / 2


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(gx.adamw, 0.1, weight_decay=1e-6, mask=lambda _: True),
        functools.partial(gx.sgd, 1.0, policy=gx.policies.cauchy()),
        gx.auto_full_batch,
    ],
    ids=["adamw", "cauchy", "auto_full_batch"],
)
def test_optimistix_converges(make):
    solver = optimistix.OptaxMinimiser(make(), 1e-6, 1e-6)
    solution = optimistix.minimise(compute_loss, solver, jnp.zeros((2, 2)), max_steps=1000)
    np.testing.assert_allclose(solution.value, TARGET, atol=1e-3)


def test_optimistix_can_hash_every_optimizer():
    for make in ALL_OPTIMIZERS.values():
        leaves, structure = jax.tree.flatten(optimistix.OptaxMinimiser(make(0.05), 1e-6, 1e-6))
        assert isinstance(hash((structure, *leaves)), int)


def test_numpyro_finds_the_posterior_mode():
    def model():
        mean = numpyro.sample("mean", distributions.Normal(0, 1))
        numpyro.sample("data", distributions.Normal(mean, 1), obs=jnp.array([1.0, 2.0, 5.0]))

    guide = infer.autoguide.AutoDelta(model)
    svi = infer.SVI(model, guide, gx.adam(0.1), infer.Trace_ELBO())
    result = svi.run(jax.random.key(0), 300, progress_bar=False)
    np.testing.assert_allclose(guide.median(result.params)["mean"], 8 / 4, atol=1e-3)
