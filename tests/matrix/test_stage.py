"""Matrix stages: stacking by shape, per-stack state, and fused kernels."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import gsgd_optax as gx
from gsgd_optax.extend import make_matrix_stage
from tests.catalog import make_normuon
from tests.helpers import apply_gradients, assert_close

ORTHOGONALIZE = optax.chain(gx.orthogonalize(), gx.lr_schedule(1.0))


def make_layers(layer_count, shapes=((8, 16), (16, 8))):
    rng = np.random.default_rng(0)
    return [[rng.normal(size=shape) for shape in shapes] for _ in range(layer_count)]


def lower_update(optimizer, params, platform="cpu"):
    traced = jax.jit(optimizer.update).trace(params, jax.eval_shape(optimizer.init, params), params)
    return traced.lower(lowering_platforms=(platform,)).as_text()


def compute_updates(optimizer, params):
    return jax.jit(lambda x: optimizer.update(x, optimizer.init(x), x)[0])(params)


@pytest.mark.parametrize("optimizer", [gx.muon(0.1), gx.soap(0.1)], ids=["muon", "soap"])
def test_the_number_of_products_does_not_grow_with_the_layers(optimizer):
    few, many = (lower_update(optimizer, make_layers(n)).count("dot_general") for n in (2, 9))
    assert 0 < few == many


def test_no_leaf_is_unstacked_at_a_constant_index():
    """XLA would compile a kernel for each leaf."""
    text = lower_update(ORTHOGONALIZE, make_layers(5, [(8, 16)]), "cuda")
    assert text.count("optimization_barrier") == 1
    assert text.count("stablehlo.dynamic_slice") == 5


def test_paths_that_print_alike_keep_their_own_bases():
    params = {"a/b": jnp.ones((3, 2)), "a": {"b": jnp.ones((4, 2))}}
    for optimizer in gx.soap(0.1), gx.auto(10):
        updates = jax.eval_shape(functools.partial(compute_updates, optimizer), params)
        assert jax.tree.map(jnp.shape, updates) == {"a/b": (3, 2), "a": {"b": (4, 2)}}


def iterate_primitives(jaxpr):
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        if equation.primitive.name == "jit":
            yield from iterate_primitives(equation.params["jaxpr"])


def test_consecutive_stages_stack_once(x64):
    layers = make_layers(5, [(8, 16)])
    skip = gx.orthogonalize(kinds=["head"])
    twice = optax.chain(gx.orthogonalize(), skip, gx.orthogonalize(), gx.lr_schedule(1.0))
    jaxpr = jax.make_jaxpr(twice.update)(layers, twice.init(layers))
    assert list(iterate_primitives(jaxpr)).count("concatenate") == 1
    expected = compute_updates(ORTHOGONALIZE, compute_updates(ORTHOGONALIZE, layers))
    assert_close(np.array(compute_updates(twice, layers)), -np.array(expected))


def test_stages_with_different_roles_each_see_their_own_matrices(x64):
    def divide_by_column_sums(d, state):
        return d / d.sum(1, keepdims=True), state

    grads = {"a": np.arange(1.0, 7).reshape(2, 3), "b": np.arange(2.0, 8).reshape(2, 3)}
    stages = (
        make_matrix_stage("divide", divide_by_column_sums, roles=roles)
        for roles in (None, {"a": gx.ParamRole("matrix", (1,), (0,))})
    )
    a, b = (x / x.sum(0) for x in grads.values())
    actual = compute_updates(optax.chain(*stages, gx.combine_moments()), grads)
    assert_close(actual, {"a": a / a.sum(1, keepdims=True), "b": b})


def make_accumulator(**options):
    def update(d, total, g, params, count, gain):
        total += gain * (g * params).sum(1)
        return d * total[:, None] + count, total

    options |= {"inputs": ["g", "params", "count"], "hyperparameters": {"gain": lambda k: k + 1.0}}
    stage = make_matrix_stage("accumulate", update, lambda w: w.max(1), **options)
    return optax.chain(gx.ema_first_moment(0.5), stage, gx.lr_schedule(0.01))


def test_a_stage_receives_its_state_inputs_and_schedules_for_each_matrix(x64):
    rng = np.random.default_rng(0)
    start, grads = rng.normal(size=(3, 4, 5)), rng.normal(size=(6, 3, 4, 5))
    expected, total, m = start, start.max(1), 0
    for k, g in enumerate(grads):
        m, total = (m + g) / 2, total + (k + 1) * (g * expected).sum(1)
        expected = expected - 0.01 * (m * total[:, None] + k)

    def build_tree(x):
        return {"scanned": [x[..., :2, :, :], x[..., 1:, :, :]], "weight": x[..., 0, :, :].mT}

    actual = apply_gradients(make_accumulator(), build_tree(start), build_tree(grads))[0]
    assert_close(actual, build_tree(expected))


def test_a_matrix_without_a_gradient_keeps_its_state():
    optimizer, params = make_accumulator(), [jnp.ones((2, 3))] * 2
    _, state = optimizer.update([params[0], None], optimizer.init(params), params)
    assert_close(optax.tree.get(state, "stacks")[0], [[3] * 3, [1] * 3])


def test_state_restores_through_orbax_and_raises_under_other_roles(tmp_path):
    optimizer, params = make_accumulator(), {"a/b": jnp.ones((3, 3)), "c": jnp.ones((3, 3))}
    _, state = optimizer.update(params, optimizer.init(params), params)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", optimizer.init(params))
    chex.assert_trees_all_equal(restored, state)
    other = make_accumulator(roles={"c": gx.ParamRole("matrix", (1,), (0,))})
    with pytest.raises(ValueError, match=r"other params or roles.*\"c\".*import_state"):
        other.update(params, state, params)
    converted = gx.import_state(other, params, state)
    assert_close(optax.tree.get(converted, "stacks")[0], [[4] * 3, [1] * 3])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": ["w"]}, "inputs must be a list of names"),
        ({"kinds": "matrix"}, "kinds must be a list of names"),
        ({"inputs": ["count"]}, "needs the step count.*init="),
        ({}, r"must return a stack and a state.*\(1, 2, 3\).*\(2, 3\)"),
    ],
)
def test_a_wrong_stage_raises(options, message):
    with pytest.raises(ValueError, match=message):
        make_matrix_stage("wrong", lambda d, s: (d[0], s), **options).update(jnp.ones((2, 3)), ())


def test_a_state_without_the_first_axis_of_its_stack_raises():
    stage = make_matrix_stage("wrong", lambda d, s: (d, s), lambda w: w.sum())
    with pytest.raises(ValueError, match=r"first axis of its stack \(1, 2, 3\), got \[\(\)\]"):
        stage.init(jnp.ones((2, 3)))


@pytest.mark.parametrize("optimizer", [gx.muon(0.1), gx.auto(10), gx.soap(0.1)])
def test_gradients_may_be_wider_than_the_weights(optimizer, x64):
    params = jnp.ones((256, 256), jnp.float32)
    state = jax.eval_shape(optimizer.init, params)
    assert jax.eval_shape(optimizer.update, params.astype(float), state, params)[1] == state


@pytest.mark.parametrize("optimizer", [gx.muon(0.1), gx.auto(10)], ids=["muon", "auto"])
def test_an_accelerator_stacks_large_matrices_in_bfloat16(optimizer):
    def has_narrow_stack(size, platform):
        lines = lower_update(optimizer, [jnp.ones((size, size))] * 3, platform).splitlines()
        return any("concatenate" in x and f"3x{size}x{size}xbf16" in x for x in lines)

    assert has_narrow_stack(256, "cuda")
    assert not has_narrow_stack(256, "cpu")
    assert not has_narrow_stack(128, "cuda")


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(gx.muon, 0.1),
        functools.partial(gx.soap, 0.1, eps=1e-3, refresh_interval=3),
        functools.partial(gx.auto, 20, orthogonalize=True),
        functools.partial(make_normuon, 0.1),
    ],
    ids=["muon", "soap", "auto", "normuon"],
)
def test_a_fused_kernel_is_updated_like_separate_leaves(make, x64):
    rng, scales = np.random.default_rng(0), {"q": 1e-3, "k": 1e-2, "v": 1.0}
    shapes = {"q": (2, 6, 8), "k": (2, 6, 4), "v": (2, 6, 4)}
    start = {name: rng.normal(0, 0.5 + scales[name], x) for name, x in shapes.items()}
    grads = {name: scales[name] * rng.normal(1, 1, (16, *x)) for name, x in shapes.items()}

    def fuse_kernels(tree):
        return np.concatenate([tree[name] for name in "qkv"], -1)

    role = gx.ParamRole("matrix", (1,), (2,), split_axis=2, split_sizes=(8, 4, 4))
    actual = apply_gradients(make(roles=role), fuse_kernels(start), fuse_kernels(grads))[0]
    assert_close(actual, fuse_kernels(apply_gradients(make(), start, grads)[0]), 1e-8)


def test_small_query_and_key_gradients_get_full_steps_in_a_fused_kernel():
    grad = np.random.default_rng(0).normal(size=(64, 96)) * np.repeat([1e-3, 1e-3, 1], [64, 16, 16])
    role = gx.ParamRole("matrix", (0,), (1,), split_axis=1, split_sizes=(64, 16, 16))
    actual = np.split(compute_updates(gx.muon(1.0, roles=role), grad), [64, 80], 1)
    optimizer, parts = optax.contrib.muon(1.0), np.split(grad, [64, 80], 1)
    chex.assert_trees_all_close(actual, compute_updates(optimizer, parts), atol=0.02)
