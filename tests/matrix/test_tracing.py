"""`trace_roles` through each kind of operation, and its result as `roles=`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen as nn
from flax import nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import gsgd_optax as gx
from gsgd_optax.core import trees
from tests.matrix.zoo import (
    DENSE,
    HEAD,
    OUTPUT_FIRST,
    STACKED,
    TABLE,
    TIED_TABLE,
    VECTOR,
    ZOO,
    make_matrix,
)


def make_abstract(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def trace_layer(layer, shape):
    """The role of `w` in `layer(x, w)`, between a first layer and a head. `x` has 8 features."""

    def loss(params, x):
        y = layer(x @ params["first"], params["w"]).ravel()
        return jnp.sum(y @ jnp.ones((y.size, 2)))

    params = {"first": make_abstract(3, 8), "w": make_abstract(*shape)}
    return gx.trace_roles(loss, params, make_abstract(4, 3))["w"]


@jax.custom_vjp
def multiply_with_vjp(x, w):
    return x @ w.T


multiply_with_vjp.defvjp(lambda x, w: (x @ w.T, (x, w)), lambda xw, g: (g @ xw[1], g.T @ xw[0]))
multiply_with_jvp = jax.custom_jvp(lambda x, w: x @ w.T)
multiply_with_jvp.defjvps(lambda t, _, x, w: t @ w.T, lambda t, _, x, w: x @ t.T)


def make_mesh():
    return jax.make_mesh(
        (1, 2), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2, devices=jax.devices("cpu")
    )


def multiply_shards(x, w):
    specs = {"in_specs": (jax.P(), jax.P("model")), "out_specs": jax.P(None, "model")}
    return jax.shard_map(lambda x, w: x @ w.T, mesh=make_mesh(), **specs)(x, w)


def multiply_constrained(x, w):
    return x @ lax.with_sharding_constraint(w, jax.NamedSharding(make_mesh(), jax.P("model"))).T


def multiply_with_spectral_norm(x, w):
    v = lax.stop_gradient(jnp.ones(6) @ w)
    return x @ (w / jnp.linalg.norm(w @ v)).T


# Each computes x @ w.T, which the shape (6, 8) and the name w do not suggest.
TRANSPOSED_LAYERS = {
    "cast": lambda x, w: x @ w.astype(jnp.bfloat16).T,
    "scaling": lambda x, w: x @ (0.5 * w / jnp.linalg.norm(w, axis=1, keepdims=True)).T,
    "mask": lambda x, w: x @ jnp.where(jnp.tri(6, 8, dtype=bool), w, 0).T,
    "straight-through rounding": lambda x, w: x @ (w + lax.stop_gradient(w.round() - w)).T,
    "reshape": lambda x, w: jnp.einsum("bij,hkij->bhk", x.reshape(4, 2, 4), w.reshape(3, 2, 2, 4)),
    "flatten and restore": lambda x, w: x @ w.ravel().reshape(6, 8).T,
    "left operand": lambda x, w: w @ x.T,
    "broadcast": lambda x, w: jnp.broadcast_to(w, (4, 6, 8)) @ x[..., None],
    "padding": lambda x, w: x @ jnp.pad(w, ((0, 2), (0, 0))).T,
    "vmap": jax.vmap(lambda x, w: w @ x, (0, None)),
    "jit": jax.jit(lambda x, w: x @ w.T),
    "checkpoint": jax.checkpoint(lambda x, w: x @ checkpoint_name(w, "w").T),
    "custom_vjp": multiply_with_vjp,
    "custom_jvp": multiply_with_jvp,
    "scan": lambda x, w: lax.map(lambda row: w @ row, x),
    "cond": lambda x, w: lax.cond(x.sum() > 0, lambda: x[:, :6], lambda: x @ w.T),
    "while": lambda x, w: lax.while_loop(lambda y: y.sum() < 1, lambda y: y + x @ w.T, x[:, :6]),
    "barrier": lambda x, w: jnp.inner(*lax.optimization_barrier((x, w))),
    "device_put": lambda x, w: x @ jax.device_put(w).T,
    "sharding constraint": multiply_constrained,
    "shard_map": multiply_shards,
    "spectral norm": multiply_with_spectral_norm,
    "weight penalty": lambda x, w: jnp.sum(w**2) + x @ w.T,
    "input gradient": lambda x, w: jax.grad(lambda x: jnp.tanh(x @ w.T).sum())(x),
}


@pytest.mark.parametrize("name", TRANSPOSED_LAYERS)
def test_a_matrix_is_followed_through(name):
    assert trace_layer(TRANSPOSED_LAYERS[name], (6, 8)) == OUTPUT_FIRST


def combine_parts(first, *others):
    return jnp.tanh(first).sum() * sum(jnp.tanh(part).sum() for part in others)


def rotate_pairs(x):
    a, b = jnp.unstack(x, axis=-1)
    return jnp.stack([0.6 * a - 0.8 * b, 0.6 * b + 0.8 * a], -1)


def multiply_blocks(x, w):
    return jnp.einsum("bgi,gio->bgo", x.reshape(4, 2, 4), w.reshape(2, 4, 6))


def convolve_each(x, w):
    return jax.vmap(lambda x, w: lax.conv(x, w, (1,), "SAME"))(x.reshape(2, 2, 1, 8), w)


LAYERS = {
    "unequal parts": (
        lambda x, w: combine_parts(*jnp.split(x @ w + 1, [8, 10], -1)),
        (8, 12),
        make_matrix([0], [1], 1, (8, 2, 2)),
    ),
    "parts of a reshaped product": (
        lambda x, w: combine_parts(*(x @ w).reshape(4, 3, 2, 2).transpose(1, 0, 2, 3)),
        (8, 12),
        make_matrix([0], [1], 1, (4, 4, 4)),
    ),
    "parts on their own axis": (
        lambda x, w: combine_parts(*jnp.unstack(jnp.einsum("bd,dnf->bnf", x, w), axis=1)),
        (8, 2, 5),
        make_matrix([0], [1, 2], 1, (1, 1)),
    ),
    "parts of the kernel's fan-in": (
        lambda x, w: jnp.tanh(x @ w[:8]) + x[:, :3] @ w[8:],
        (11, 6),
        make_matrix([0], [1], 0, (8, 3)),
    ),
    "interleaved parts": (
        lambda x, w: combine_parts(*jnp.split((x @ w).reshape(4, 2, 6), 3, -1)),
        (8, 12),
        DENSE,
    ),
    "overlapping slices": (
        lambda x, w: combine_parts((y := x @ w)[:, :8], y[:, 4:]),
        (8, 12),
        DENSE,
    ),
    "parts of one example": (
        lambda x, w: combine_parts(
            *jnp.split((y := x @ w)[3:, :8].reshape(8), 2), y[3:, 8:].reshape(4)
        ),
        (8, 12),
        make_matrix([0], [1], 1, (4, 4, 4)),
    ),
    "parts of the batch": (lambda x, w: combine_parts(*jnp.split(x @ w, 2)), (8, 12), DENSE),
    "rotated pairs": (
        lambda x, w: rotate_pairs(jnp.einsum("bd,dkp->bkp", x, w)),
        (8, 5, 2),
        make_matrix([0], [1, 2]),
    ),
    "diagonal blocks": (multiply_blocks, (8, 6), make_matrix([0], [1], 0, (4, 4))),
    "a Python loop over layers": (lambda x, w: jnp.tanh(x @ w[0]) @ w[1], (2, 8, 8), STACKED),
    "fori_loop over layers": (
        lambda x, w: lax.fori_loop(0, 3, lambda i, x: w[i] @ x, x.T),
        (3, 8, 8),
        make_matrix([2], [1]),
    ),
    "mapped convolutions of one channel": (convolve_each, (2, 5, 1, 3), make_matrix([2, 3], [1])),
    "a lookup of columns": (
        lambda x, w: x + w[:, jnp.arange(4) % 3].T,
        (8, 30),
        gx.ParamRole("embedding", (1,), (0,), is_tied=False),
    ),
    "a table with two feature axes": (
        lambda x, w: x + w[x.argmax(-1)].reshape(4, 8),
        (30, 2, 4),
        gx.ParamRole("embedding", (0,), (1, 2), is_tied=False),
    ),
    "a lookup of one row": (lambda x, w: x + w[x.argmax()], (32, 8), TABLE),
    "a gain": (lambda x, w: x * jnp.exp(w), (4, 8), VECTOR),
    "a slice of positions": (lambda x, w: x + w[:4], (16, 8), VECTOR),
    "a vector for each head": (
        lambda x, w: jnp.einsum("bhk,hk->bh", x.reshape(4, 2, 4), w),
        (2, 4),
        VECTOR,
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_the_role_of(name):
    layer, shape, expected = LAYERS[name]
    role = trace_layer(layer, shape)
    assert (role, role.source) == (expected, "traced")


@pytest.mark.parametrize("batch_size", [1, 4])
def test_positions_added_to_the_inputs_are_not_a_matrix(batch_size):
    def loss(params, x):
        return jnp.sum((x + params["positions"]) @ params["w"])

    params = {"positions": make_abstract(1, 5, 8), "w": make_abstract(8, 9)}
    roles = gx.trace_roles(loss, params, make_abstract(batch_size, 5, 8))
    assert roles == {"positions": VECTOR, "w": HEAD}


@pytest.mark.parametrize(
    "layer",
    [
        lambda x, w: x,
        lambda x, w: x @ lax.stop_gradient(w).T,
        lambda x, w: jnp.linalg.solve(w, x.T) + jnp.sum(w**2),
        lambda x, w: x[:, :4] @ w.reshape(4, 16),
    ],
    ids=["unused", "no gradient", "an unknown operation", "one axis in both fan-in and fan-out"],
)
def test_a_leaf_that_is_not_followed_keeps_its_inferred_role(layer):
    role = trace_layer(layer, (8, 8))
    assert (role, role.source) == (DENSE, "inferred")


def test_every_output_layer_is_a_head_and_auxiliary_outputs_are_ignored():
    def loss(params, x, labels, mode):
        assert mode == "train"
        h = jnp.tanh(x @ params["trunk"])
        logits, value = h @ params["policy"], h @ params["value"]
        total = jnp.einsum("bc,bc", labels, logits) + value[:, 0] @ value[:, 0]
        return total, {"probe": logits @ params["probe"], "mode": mode}

    shapes = {"trunk": (3, 8), "policy": (8, 5), "value": (8, 1), "probe": (5, 5)}
    params = {name: make_abstract(*shape) for name, shape in shapes.items()}
    roles = gx.trace_roles(loss, params, make_abstract(4, 3), make_abstract(4, 5), "train")
    assert roles == {"trunk": DENSE, "policy": HEAD, "value": HEAD, "probe": DENSE}


def test_layers_in_a_loop_are_not_a_head():
    def loss(w):
        return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), jnp.ones(8), w)[0].sum()

    assert gx.trace_roles(loss, make_abstract(3, 8, 8)) == STACKED


@pytest.mark.parametrize("is_merged", [False, True])
def test_an_adapter_before_a_frozen_head_is_not_a_head(is_merged):
    def loss(params, frozen, x):
        a, b, w = params["a"], params["b"], frozen["w"]
        h = x @ (w + (b @ a).T) if is_merged else x @ w + x @ a.T @ b.T
        return jnp.sum(jnp.tanh(h) @ frozen["head"])

    params = {"a": make_abstract(2, 8), "b": make_abstract(6, 2)}
    frozen = {"w": make_abstract(8, 6), "head": make_abstract(6, 5)}
    roles = gx.trace_roles(loss, params, frozen, make_abstract(4, 8))
    assert roles == {"a": OUTPUT_FIRST, "b": OUTPUT_FIRST}


def test_no_weights_are_allocated():
    params = {"w": make_abstract(2**20, 2**20)}
    roles = gx.trace_roles(lambda p, x: (p["w"] @ x).sum(), params, make_abstract(2**20))
    assert roles == {"w": gx.ParamRole("head", (1,), (0,))}


def test_an_nnx_model_is_not_mutated():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(3, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    )
    gx.trace_roles(lambda model, x: model(x).sum(), model, jnp.ones((2, 3)))
    assert not model.layers[1].mean[...].any()
    assert model.layers[2].rngs.count[...] == 0


def test_a_variable_that_two_nnx_modules_share_is_tied():
    rngs = nnx.Rngs(0)
    model = nnx.Dict(input=nnx.Embed(9, 4, rngs=rngs), output=nnx.Embed(9, 4, rngs=rngs))
    model.output.embedding = model.input.embedding
    graph, state = nnx.split(model)

    def loss(model):
        return model.output.attend(model.input(jnp.arange(3))).sum()

    assert jax.tree.leaves(gx.trace_roles(loss, model)) == [TIED_TABLE]
    roles = gx.trace_roles(lambda state: loss(nnx.merge(graph, state)), state)
    assert jax.tree.leaves(roles) == [TIED_TABLE]


def test_describe_params_shows_the_source_of_each_role(capsys):
    params = dict.fromkeys("abc", make_abstract(4, 4))
    roles = gx.trace_roles(lambda p: jnp.sum(p["a"][jnp.arange(2)] @ p["a"].T), params)
    gx.describe_params(params, roles | {"c": "vector"})
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[1:]] == [
        "a (4, 4) embedding (tied) 4 4 1 traced",
        "b (4, 4) matrix 4 4 1 inferred",
        "c (4, 4) vector override",
    ]


def test_bad_arguments_raise():
    with pytest.raises(TypeError, match=r"loss must be a function, got dict"):
        gx.trace_roles({"w": jnp.ones(2)}, jnp.sum)
    with pytest.raises(ValueError, match="loss must return an array"):
        gx.trace_roles(lambda _: None, jnp.ones(2))


# For each library, a model and a leaf that is a matrix by inference, and not by its trace.
RECLASSIFIED_LEAVES = {
    "linen_lstm_and_gru": "output/kernel",
    "grouped_query_decoder": "tokens",
    "equinox_mlp": "layers/2/weight",
    "haiku_lstm_and_gru": "linear/w",
}


@pytest.mark.parametrize("is_partitioned", [False, True])
@pytest.mark.parametrize("name", [*RECLASSIFIED_LEAVES, "boxed"])
def test_muon_applies_the_traced_roles(name, is_partitioned):
    case = ZOO["linen_lstm_and_gru" if name == "boxed" else name]()
    path, params = RECLASSIFIED_LEAVES.get(name, "output/kernel"), case.params
    if name == "boxed":
        params = jax.tree.map(lambda x: nn.Partitioned(x, (None,) * x.ndim), params)
    roles = gx.trace_roles(case.loss, params, case.inputs)
    params = nnx.state(params, nnx.Param) if isinstance(params, nnx.Module) else params
    params = eqx.filter(params, lambda x: isinstance(x, jax.ShapeDtypeStruct))
    params = jax.tree.map(lambda x: jnp.ones(x.shape), params)
    optimizer = gx.muon(1.0, nesterov=False, roles=roles)
    if is_partitioned:
        labels = jax.tree.map(lambda x: "muon" if x.ndim > 1 else "sgd", params)
        optimizer = optax.partition({"muon": optimizer, "sgd": optax.sgd(1.0)}, lambda _: labels)

    @jax.jit
    def compute_update(params):
        updates, _ = optimizer.update(params, optimizer.init(params), params)
        return trees.index_by_path(updates)[tuple(path.split("/"))]

    assert jnp.allclose(compute_update(params), -1)  # Adam's first step.
