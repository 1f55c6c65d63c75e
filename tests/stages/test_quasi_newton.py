"""The parts of `quasi_newton`: its inverse Hessian, its line model, its state and its errors."""

import functools
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from jax.sharding import PartitionSpec as P
from scipy.interpolate import CubicHermiteSpline

import gsgd_optax as gx
from gsgd_optax.stages.quasi_newton import QuasiNewtonState
from gsgd_optax.stages.quasi_newton.curvature import Secant, init_pairs
from gsgd_optax.stages.quasi_newton.line_model import LineModel
from gsgd_optax.state_import.format_1.quasi_newton import convert_quasi_newton_state
from gsgd_optax.wrappers.state_tree import find_unique_state


def apply_bfgs_updates(inverse_hessian, steps, grad_changes):
    for s, y in zip(steps, grad_changes, strict=True):
        projection = np.eye(len(s)) - np.outer(s, y) / (s @ y)
        inverse_hessian = projection @ inverse_hessian @ projection.T + np.outer(s, s) / (s @ y)
    return inverse_hessian


def test_pairs_equal_dense_bfgs_over_the_newest(x64):
    rng = np.random.default_rng(0)
    steps, (g, diagonal) = rng.normal(size=(7, 6)), rng.uniform(1, 2, (2, 6))
    grad_changes = steps * rng.uniform(1, 5, (7, 6))
    pairs, insert = init_pairs(g, 4), jax.jit(lambda pairs, *args: pairs.insert(*args))
    for index, (s, y) in enumerate(zip(steps, grad_changes, strict=True)):
        s_norm, y_norm = np.linalg.norm([s, y], axis=1)
        secant = Secant([s / s_norm], [y / y_norm], s @ y / s_norm / y_norm, s_norm / y_norm, 1.0)
        pairs = insert(pairs, index != 4, secant)
    kept = [2, 3, 5, 6]
    expected = apply_bfgs_updates(0.3 * np.diag(diagonal), steps[kept], grad_changes[kept]) @ g
    np.testing.assert_allclose(jax.jit(pairs.multiply)([g], 0.3, [diagonal])[0], expected)


@pytest.mark.parametrize(("change", "slope"), [(-0.5, 0.0), (3.0, 9.0), (-0.45, -0.2), (0.2, 0.5)])
def test_line_model_equals_the_hermite_cubic(x64, change, slope):
    cubic = CubicHermiteSpline([0, 1], [0, change], [-1, slope])
    model = LineModel(slope + 1, change - (slope - 1) / 2)
    minima = [t for t in cubic.derivative().roots() if t > 0 and cubic(t, 2) > 0]
    np.testing.assert_allclose(model.find_minimum(), minima[0] if minima else 1e6)
    np.testing.assert_allclose(model.compute_change(0.3), cubic(0.3))
    np.testing.assert_allclose(
        model.compute_gradient_fraction(0.3) * (slope + 1) - 1, cubic(0.3, 1)
    )
    np.testing.assert_allclose(model.compute_curvature_ratio() * (slope + 1), cubic(1, 2))


@pytest.mark.parametrize(
    ("bounds", "error", "message"),
    [
        ((1, 0), ValueError, "lower=1 and upper=0"),
        (({"w": np.array([0, 2])}, 1), ValueError, "at w: got lower=2 and upper=1"),
        (({"w": [0, 2]}, np.ones(2)), ValueError, "lower=2.0 and upper=1.0"),
        ((np.nan, 1), ValueError, "lower=nan"),
        ((np.inf, np.inf), ValueError, "no finite value"),
        ([(0, 1), (0, 1)], TypeError, "list of \\(min, max\\) pairs"),
        (({"v": 0}, 1), ValueError, "lower bound has no entry for w"),
        ((0, np.ones(3)), ValueError, "shape \\(2,\\), got shape \\(3,\\)"),
    ],
)
def test_invalid_bounds_raise(bounds, error, message):
    with pytest.raises(error, match=message):
        gx.auto_full_batch(bounds=bounds).init({"w": np.zeros(2)})


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.complex64])
def test_bounds_on_16_bit_or_complex_weights_raise(dtype):
    with pytest.raises(TypeError, match="float32 or float64 weights"):
        gx.auto_full_batch(bounds=(0, 1)).init(np.zeros(2, dtype))


def trace_update(optimizer, params, **extra):
    def update(params):
        return optimizer.update(params, optimizer.init(params), params, **extra)

    return jax.eval_shape(update, params)


def test_proximal_raises_and_names_bounds():
    proximal = gx.proximal(lambda params, _: jnp.clip(params, 0, 1))
    for stages in (
        (proximal, gx.auto_full_batch()),
        (gx.quasi_newton(), proximal, gx.lr_schedule(1)),
    ):
        with pytest.raises(ValueError, match="bounds="):
            trace_update(optax.chain(*stages), jnp.ones(3))


def test_a_value_that_is_not_a_scalar_raises():
    with pytest.raises(ValueError, match="value must be the loss as a real scalar"):
        trace_update(gx.auto_full_batch(), jnp.ones(3), value=jnp.ones(3))


def test_weights_sharded_inside_shard_map_raise():
    optimizer, mesh = gx.auto_full_batch(), jax.sharding.Mesh(jax.devices("cpu")[:2], "d")

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=P("d"), out_specs=P("d"))
    def update(params):
        return optimizer.update(params, optimizer.init(params), params)[0]

    with pytest.raises(ValueError, match="needs each array whole"):
        jax.eval_shape(update, jnp.ones(8))


def test_the_search_does_not_grow_with_the_number_of_small_weights():
    def count_reductions(leaf_count):
        optimizer, params = gx.auto_full_batch(), [np.ones(8, np.float32)] * leaf_count
        update = functools.partial(optimizer.update, value=1.0)
        jaxpr = jax.make_jaxpr(update)(params, jax.eval_shape(optimizer.init, params), params)
        return str(jaxpr).count("reduce_sum")

    assert count_reductions(2) == count_reductions(12)


def test_the_pairs_of_a_large_weight_keep_its_sharding():
    mesh = jax.make_mesh(
        (2,), ("d",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")
    )
    with jax.set_mesh(mesh):
        params = [jax.device_put(np.ones((n, 128), np.float32), P("d")) for n in (256, 2, 4)]
        optimizer = optax.chain(gx.quasi_newton(bounds=(0, 2)), gx.lr_schedule(1.0))
        updates, state = trace_update(optimizer, params, value=1.0)
    stacks = find_unique_state(state, QuasiNewtonState).pairs.steps
    assert [x.sharding.shard_shape(x.shape) for x in stacks] == [(64, 128, 128), (64, 768)]
    assert [x.sharding.spec for x in updates] == [P("d", None)] * 3


@pytest.mark.parametrize("library", ["linen", "nnx"])
def test_partition_specs_apply_only_to_arrays_of_the_weights_shape(library):
    kernel, names = jnp.ones((64, 32)), ("x", "y")
    optimizer = gx.auto_full_batch(bounds=({"kernel": -1.0}, 1.0))
    if library == "linen":
        params, get_specs = {"kernel": nn.Partitioned(kernel, names)}, nn.get_partition_spec
    else:
        variable = nnx.Param(kernel, out_sharding=names, eager_sharding=False)
        params, get_specs = nnx.State({"kernel": variable}), nnx.get_partition_spec
    state = trace_update(optimizer, params)[1]
    rows = zip(jax.tree.leaves(get_specs(state)), jax.tree.leaves(state), strict=True)
    assert [x.shape for spec, x in rows if spec == P(*names)] == [(64, 32)] * 4


@pytest.mark.parametrize(("size", "limit"), [(10**6, 2**28 + 2 * 10**7), (10**9, 14.01 * 4e9)])
def test_state_size_is_limited(size, limit):
    state = jax.eval_shape(gx.auto_full_batch().init, jax.ShapeDtypeStruct((size,), jnp.float32))
    assert sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state)) < limit


def test_a_donated_loop_does_not_copy_the_pairs():
    optimizer, params = gx.auto_full_batch(memory=40), jax.ShapeDtypeStruct((500, 96), jnp.float32)

    def run_step(_, carry):
        value, grads = jax.value_and_grad(lambda x: jnp.sum(jnp.cosh(x)))(carry[0])
        updates, state = optimizer.update(grads, carry[1], carry[0], value=value)
        return carry[0] + updates, state

    loop = jax.jit(lambda carry: jax.lax.fori_loop(0, 5, run_step, carry), donate_argnums=0)
    compiled = loop.lower((params, jax.eval_shape(optimizer.init, params))).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 16 * 4 * params.size


@pytest.mark.parametrize(
    ("case", "memory"),
    [("auto_full_batch", 5), ("auto_full_batch", 3), ("auto_full_batch_default", None)],
)
def test_format_1_state_keeps_its_base_and_inverse_hessian(case, memory):
    path = Path(__file__).parents[1] / "stored" / "format_1" / "states.msgpack"
    entry = serialization.msgpack_restore(path.read_bytes())[f"{case}-float32-None"]
    stored, params = entry["state"]["0"]["kept"], entry["params"]
    target = find_unique_state(
        jax.jit(gx.auto_full_batch(memory=memory).init)(params), QuasiNewtonState
    )
    state = convert_quasi_newton_state(stored, target)
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, target)
    jax.tree.map(np.testing.assert_array_equal, state.base, stored["base"])

    pairs = stored["pairs"]
    order = np.roll(np.arange(len(pairs["cos"])), -1 - pairs["newest"])
    order = order[pairs["cos"][order] > 0][-(memory or 64) :]
    s, y = (np.c_[pairs[n]["bias"], pairs[n]["kernel"].reshape(-1, 120)][order] for n in "sy")
    inverse_hessian = apply_bfgs_updates(np.eye(123), pairs["scale"][order, None] * s, y)
    g = np.concatenate(jax.tree.leaves(params), None)
    actual = jax.jit(state.pairs.multiply)([g], 1.0, [np.ones_like(g)])[0]
    np.testing.assert_allclose(actual, inverse_hessian @ g, rtol=1e-3, atol=1e-4)
