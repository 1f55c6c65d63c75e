"""Reductions over trees of many leaves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import gsgd_optax as gx

VALUES = np.random.default_rng(0).normal(size=(20, 4)).astype(np.float32)


def compute_norms(leaves, axis_name=None):
    return gx.extend.compute_norm(leaves, axis_name), gx.extend.compute_max_norm(leaves, axis_name)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit, AxisType.Manual])
def test_the_norms_of_many_sharded_leaves_are_numpys(axis_type):
    is_manual = axis_type == AxisType.Manual
    axis_types = (AxisType.Auto if is_manual else axis_type,)
    mesh = jax.make_mesh((2,), ("d",), axis_types, devices=jax.devices("cpu"))
    leaves = jax.device_put(list(VALUES), jax.NamedSharding(mesh, jax.P("d")))
    specs = {"mesh": mesh, "in_specs": jax.P("d"), "out_specs": jax.P()}
    function = (
        jax.shard_map(lambda x: compute_norms(x, "d"), **specs) if is_manual else compute_norms
    )
    expected = np.linalg.norm(VALUES), abs(VALUES).max()
    np.testing.assert_allclose(jax.jit(function)(leaves), expected, rtol=1e-6)


def test_the_gradient_of_the_norm_of_many_leaves_is_the_unit_vector():
    actual = jax.jit(jax.vmap(jax.grad(gx.extend.compute_norm)))(list(VALUES[:, None]))
    np.testing.assert_allclose(np.concatenate(actual), VALUES / np.linalg.norm(VALUES), rtol=1e-5)


def test_a_step_that_reads_a_sum_over_all_leaves_compiles_to_a_program_of_linear_size():
    optimizer = gx.extend.make_preset(gx.rescale_gradient(), gx.lr_schedule(0.1))

    def count_instructions(leaf_count):
        params = [jnp.ones(4)] * leaf_count
        compiled = jax.jit(optimizer.update).lower(params, optimizer.init(params)).compile()
        return compiled.as_text().count(" = ")

    assert count_instructions(80) < 4.5 * count_instructions(20)
