"""What every optimizer in the catalog guarantees. Each test compiles at most one function."""

import functools
import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import serialization

import gsgd_optax as gx
from tests.catalog import ALL_OPTIMIZERS, AUTOMATIC, COMPACT, OPTIMIZERS
from tests.helpers import assert_close, assert_identical, take_step

RATE, STEP_COUNT = 0.05, 5
for_each_optimizer = pytest.mark.parametrize("name", OPTIMIZERS)
for_each_variant = pytest.mark.parametrize("name", ALL_OPTIMIZERS)
TAKES_STATE_DTYPE = [
    name
    for name, make in ALL_OPTIMIZERS.items()
    if inspect.signature(make).parameters.keys() & {"state_dtype", "options"}
]


def make_params(dtype=float):
    return {
        "w": jnp.array([[1.0, -2.0, 0.3], [0.5, 1.5, 0.0]], dtype),
        "b": jnp.array([0.7, -1.1], dtype),
    }


def compute_loss(params):
    """Its gradient at w[1, 2] is 0 at the start."""
    scale = np.array([[1.0, 2.0, 3.0], [0.5, 1.7, 0.0]], np.float32).astype(params["w"].dtype)
    return jnp.sum(scale * params["w"] ** 2) / 2 + jnp.sum(jnp.cosh(params["b"]) - 1)


def get_types(tree):
    return jax.tree.map(jax.typeof, tree)


def is_placeholder(node):
    return node is None or isinstance(node, optax.MaskedNode)


def run_donated(optimizer):
    """Float32 steps under x64, which must be pure, trace once and keep the state's types."""

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    @chex.assert_max_traces(1)
    def take_donated_step(params, state):
        old_leaves, old_structure = jax.tree.flatten(state)
        result = take_step(optimizer, compute_loss, params, state)
        leaves, structure = jax.tree.flatten(state)
        assert structure == old_structure
        assert all(a is b for a, b in zip(leaves, old_leaves, strict=True))
        return result

    chex.clear_trace_counter()
    params = make_params(jnp.float32)
    state = optimizer.init(params)
    initial_types = get_types(state)
    for _ in range(STEP_COUNT):
        params, state = take_donated_step(params, state)
    assert get_types(state) == initial_types
    assert jnp.float64 not in {leaf.dtype.type for leaf in jax.tree.leaves(state)}
    restored = serialization.from_bytes(optimizer.init(params), serialization.to_bytes(state))
    assert_identical(restored, state)
    return params


def run_wrapped(name, rate):
    """The same steps in float64, inside every wrapper of optax."""
    inner = optax.inject_hyperparams(lambda rate: OPTIMIZERS[name](rate))(rate)
    inner = optax.named_chain(("first", optax.identity()), ("second", inner))
    inner = optax.masked(inner, {"w": True, "b": True, "frozen": False})
    labels = {"w": "on", "b": "on", "frozen": "off"}
    inner = optax.partition({"on": inner, "off": optax.set_to_zero()}, labels)
    optimizer = optax.MultiSteps(optax.apply_if_finite(inner, 5), 2)

    def scan_body(carry, _):
        params, state = carry
        value, grads = jax.value_and_grad(compute_loss)(params)
        extra = {"value": value, "value_fn": compute_loss, "grad_point": params, "unknown": 1}
        updates, state = optimizer.update(grads | {"frozen": 1.0}, state, params, **extra)
        return (optax.apply_updates(params, updates), state), None

    params = make_params() | {"frozen": jnp.ones(())}
    params, state = jax.lax.scan(
        scan_body, (params, optimizer.init(params)), length=2 * STEP_COUNT
    )[0]
    assert optax.tree.get(state, "learning_rate") is None
    return params


@for_each_optimizer
def test_donated_and_wrapped_and_vmapped_runs_agree(name, x64):
    expected = run_donated(OPTIMIZERS[name](np.float64(RATE))) | {"frozen": 1.0}
    runs = jax.jit(jax.vmap(functools.partial(run_wrapped, name)))(jnp.array([0.01, RATE]))
    assert compute_loss(expected) != compute_loss(make_params(jnp.float32))
    # An accelerator orthogonalizes the float32 run in bfloat16, and the float64 run in float64.
    is_rounded = name in ("auto", "muon", "normuon") and jax.default_backend() != "cpu"
    tolerance = 0.1 if name in COMPACT or is_rounded else 1e-3
    assert_close(jax.tree.map(lambda x: x[1], runs), expected, tolerance)


@pytest.mark.parametrize(
    "name",
    ["gsgd", "fista", "radam", "adadelta", "adgd", "dog", "lamb", "muon", *COMPACT, "auto"],
)
def test_the_derivative_by_the_rate_equals_finite_differences(name, x64):
    @jax.value_and_grad
    def compute_final_loss(rate):
        optimizer, params = OPTIMIZERS[name](rate), make_params()
        carry = jax.lax.fori_loop(
            0,
            10,
            lambda _, x: take_step(optimizer, compute_loss, *x),
            (params, optimizer.init(params)),
        )
        return compute_loss(carry[0])

    if "int8" in name:
        with pytest.raises(ValueError, match="int8 cannot be differentiated"):
            jax.eval_shape(compute_final_loss, RATE)
        return
    compiled, h = jax.jit(compute_final_loss), 1e-2 if name in COMPACT else 1e-6
    slope = (compiled(RATE + h)[0] - compiled(RATE - h)[0]) / (2 * h)
    np.testing.assert_allclose(compiled(RATE)[1], slope, rtol=0.1 if name in COMPACT else 1e-4)


@for_each_optimizer
def test_mixed_leaves(name):
    """Integer and empty leaves pass through, skipped ones keep their state, and 16 bits suffice."""
    optimizer = OPTIMIZERS[name](RATE)
    params = {
        "int": jnp.array(100),
        "flag": np.array([True]),
        "empty": jnp.zeros((0, 3)),
        "none": None,
        "complex": jnp.array([1 + 2j]),
        "narrow": jnp.ones(2, jnp.bfloat16),
        "wide": jnp.ones(2),
        "skipped": jnp.ones((2, 3)),
    }

    def value_fn(params):
        linear = jnp.sum(params["narrow"].astype(jnp.float32) + params["wide"])
        return linear + sum(jnp.sum(jnp.abs(params[x] - 3) ** 2) for x in ("complex", "skipped"))

    def take_mixed_step(params, state, should_skip):
        grads = jax.grad(value_fn, allow_int=True)(params)
        grads |= {
            "complex": grads["complex"].conj(),
            "skipped": None if should_skip else grads["skipped"],
        }
        extra = {"value": value_fn(params), "value_fn": value_fn}
        updates, state = optimizer.update(grads, state, params, **extra)
        chex.assert_trees_all_equal_dtypes(updates, params)
        return optax.apply_updates(params, updates), state

    @jax.jit
    def run_steps(params):
        # Nonzero state, from which a step on a zero gradient would move the skipped leaf.
        first = take_mixed_step(params, optimizer.init(params), False)
        return first, take_mixed_step(*first, True)

    (first, first_state), (second, second_state) = run_steps(params)
    assert (second["int"], second["flag"]) == (100, True)
    assert_identical(second["skipped"], first["skipped"])
    before, after = (
        {jax.tree_util.keystr(keys): x for keys, x in jax.tree.leaves_with_path(state)}
        for state in (first_state, second_state)
    )
    for path in after:
        assert "'int'" not in path
        if "skipped" in path and ".average" not in path:
            assert_identical(after[path], before[path])
    assert abs(second["complex"][0] - 3) < abs(params["complex"][0] - 3)
    assert_close(np.float32(second["narrow"]), second["wide"], 0.02 if name in COMPACT else 0.005)


@for_each_variant
def test_traces_strictly_and_lowers_for_cuda_and_tpu_without_host_calls(name):
    optimizer, params = ALL_OPTIMIZERS[name](RATE), make_params()
    step = jax.jit(functools.partial(take_step, optimizer, compute_loss))
    with jax.numpy_dtype_promotion("strict"):
        state = jax.eval_shape(optimizer.init, params)
        exported = jax.export.export(step, platforms=["cuda", "tpu"])(params, state)
    assert "callback" not in exported.mlir_module()


@for_each_variant
def test_state_structure(name):
    optimizer, params = ALL_OPTIMIZERS[name](RATE), make_params()
    state = jax.eval_shape(optimizer.init, params)
    abstract_params = jax.eval_shape(lambda: params)
    assert jax.eval_shape(lambda: optimizer.init(abstract_params)) == state
    if name != "five_stages":
        assert optax.tree.get(state, "count").shape == ()
    if name not in ("polyak_heavy_ball", "triple_momentum", *AUTOMATIC):
        scheduled = ALL_OPTIMIZERS[name](optax.constant_schedule(RATE))
        assert jax.eval_shape(scheduled.init, params) == state

    def check_shape(x, weight):
        assert is_placeholder(x) or x.shape[x.ndim - weight.ndim :] == weight.shape
        return "mapped"

    mapped = optax.tree.map_params(optimizer, check_shape, state, params, is_leaf=is_placeholder)
    assert not any(getattr(x, "shape", None) == (2, 3) for x in jax.tree.leaves(mapped))
    extra = {"value": 0.0, "value_fn": lambda _: 0.0}
    assert jax.eval_shape(lambda: optimizer.update({}, optimizer.init({}), {}, **extra)[0]) == {}


@pytest.mark.parametrize("name", [*TAKES_STATE_DTYPE, "auto_full_batch", "normuon"])
def test_int8_state_covers_every_buffer_and_has_valid_partition_specs(name):
    options = {"state_dtype": jnp.int8} if name in TAKES_STATE_DTYPE else {}
    optimizer = ALL_OPTIMIZERS[name](RATE, **options)
    params = {
        "w": nn.Partitioned(jax.ShapeDtypeStruct((64, 32), jnp.bfloat16), ("rows", "columns"))
    }
    state = jax.eval_shape(optimizer.init, params)
    assert jax.eval_shape(optimizer.update, params, state, params)[1] == state
    nodes = jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, nn.Partitioned))
    boxed = [
        x.value for x in nodes if isinstance(x, nn.Partitioned) and not is_placeholder(x.value)
    ]
    assert {x.shape for x in boxed} == {(64, 32)}
    if options:
        assert {x.dtype.itemsize for x in boxed} == {1}


@pytest.mark.parametrize("name", ["five_stages", "bb", "gsgd_int8", "average_params", *AUTOMATIC])
def test_an_eager_step_shares_no_buffer(name):
    optimizer, params = OPTIMIZERS[name](RATE), make_params()
    grads = jax.grad(compute_loss)(params)
    _, state = optimizer.update(grads, optimizer.init(params), params)
    buffers = [x.unsafe_buffer_pointer() for x in jax.tree.leaves((params, grads, state))]
    assert len(set(buffers)) == len(buffers)


@pytest.mark.parametrize(
    "name",
    [
        "muon",
        "soap",
        "shampoo",
        "lion",
        "adafactor",
        "ademamix",
        "lamb",
        "lars",
        "schedule_free_adamw",
    ],
)
def test_inject_hyperparams_needs_no_static_args(name):
    params, make = make_params(), getattr(gx, name)
    options = {"max_size": 2} if name == "soap" else {}  # The longer side has a null space.
    actual, expected = (
        jax.jit(x.update)(params, x.init(params), params)[0]
        for x in (optax.inject_hyperparams(make)(RATE, **options), make(RATE, **options))
    )
    chex.assert_trees_all_close(actual, expected, rtol=1e-4)
