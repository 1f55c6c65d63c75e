"""The roles and axes of real Flax and Equinox layers."""

import collections

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from flax import nnx

import gsgd_optax as gx


@pytest.fixture
def describe(capsys):
    def get_table(params, roles=None):
        """path -> "role fan-in fan-out batch", for the leaves that are not vectors."""
        gx.describe_params(params, roles)
        lines = capsys.readouterr().out.splitlines()[1:]
        rows = {line.split()[0]: " ".join(line.split(")")[1].split()) for line in lines}
        return {path: row for path, row in rows.items() if row != "vector"}

    return get_table


class Block(nn.Module):
    use_bias: bool

    @nn.compact
    def __call__(self, x, _=None):
        attention = nn.MultiHeadDotProductAttention(
            2, qkv_features=12, use_bias=self.use_bias, name="mix"
        )
        x = x + attention(nn.RMSNorm()(x))
        up = nn.Dense(50, self.use_bias, name="up")
        return nn.Dense(12, self.use_bias, name="down")(up(x)), None


class Transformer(nn.Module):
    use_bias: bool
    is_scanned: bool
    is_tied: bool = False

    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(50, 12)
        block = Block
        if self.is_scanned:
            block = nn.scan(
                Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=3
            )
        x = block(self.use_bias, name="block")(embed(tokens), None)[0]
        return embed.attend(x) if self.is_tied else nn.Dense(50)(x)


def init_linen(model, x):
    return jax.eval_shape(model.init, jax.random.key(0), x)["params"]


@pytest.mark.parametrize("use_bias", [False, True])
@pytest.mark.parametrize("is_scanned", [False, True])
@pytest.mark.parametrize("is_tied", [False, True])
def test_linen_transformer(use_bias, is_scanned, is_tied, describe):
    params = init_linen(Transformer(use_bias, is_scanned, is_tied), jnp.zeros((1, 4), int))
    batch_size = 3 if is_scanned else 1
    attention = (f"block/mix/{name}/kernel" for name in ("query", "key", "value", "out"))
    assert describe(params) == {
        "Embed_0/embedding": "embedding 50 12 1",
        **({} if is_tied else {"Dense_0/kernel": "head 12 50 1"}),
        **dict.fromkeys(attention, f"matrix 12 12 {batch_size}"),
        "block/up/kernel": f"matrix 12 50 {batch_size}",
        "block/down/kernel": f"matrix 50 12 {batch_size}",
    }


@pytest.mark.parametrize("use_bias", [False, True])
@pytest.mark.parametrize(("kernel_size", "fan_in"), [((5,), 15), ((2, 4), 24)])
def test_linen_convolution(use_bias, kernel_size, fan_in, describe):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Conv(7, kernel_size, use_bias=use_bias)(x)

    params = init_linen(Net(), jnp.zeros((1, *kernel_size, 3)))
    assert describe(params) == {"Conv_0/kernel": f"matrix {fan_in} 7 1"}


def test_nnx_layers(describe):
    def make_model():
        rngs = nnx.Rngs(0)
        return nnx.Dict(
            tokens=nnx.Embed(30, 8, rngs=rngs),
            attention=nnx.MultiHeadAttention(2, 8, 6, rngs=rngs),
            adapter=nnx.LoRA(8, 2, 5, rngs=rngs),
            layers=nnx.vmap(lambda key: nnx.Linear(8, 9, rngs=nnx.Rngs(key)))(
                jax.random.split(rngs(), 4)
            ),
            patch_embed=nnx.Conv(3, 8, (2, 2), rngs=rngs),
            lm_head=nnx.Linear(8, 11, rngs=rngs),
        )

    assert describe(nnx.eval_shape(make_model)) == {
        "tokens/embedding": "embedding 30 8 1",
        **{f"attention/{name}/kernel": "matrix 8 6 1" for name in ("query", "key", "value")},
        "attention/out/kernel": "matrix 6 8 1",
        "adapter/lora_a": "matrix 8 2 1",
        "adapter/lora_b": "matrix 2 5 1",
        "layers/kernel": "matrix 8 9 4",
        "patch_embed/kernel": "matrix 12 8 1",
        "lm_head/kernel": "head 8 11 1",
    }


def test_equinox_layers(describe):
    def make_model(key):
        return {
            "a": eqx.nn.Embedding(30, 8, key=key),
            "b": eqx.nn.Linear(8, 5, key=key),
            "c": eqx.nn.Conv2d(3, 7, 2, key=key),
            "d": eqx.nn.LayerNorm((4, 4)),
            "e": eqx.filter_vmap(lambda key: eqx.nn.Linear(8, 9, key=key))(
                jax.random.split(key, 4)
            ),
            "f": eqx.nn.Linear(8, 30, key=key),
        }

    assert describe(eqx.filter_eval_shape(make_model, jax.random.key(0))) == {
        "a/weight": "embedding 30 8 1",
        "b/weight": "matrix 8 5 1",
        "c/weight": "matrix 12 7 1",
        "e/weight": "matrix 8 9 4",
        "f/weight": "head 8 30 1",
    }


PARAMS = {"a": {"w": jnp.ones((2, 3, 4)), "b": jnp.ones(4)}, "c": jnp.ones((5, 6))}


def test_overrides_by_tree_and_by_path(describe):
    assert describe(PARAMS) == {"a/w": "matrix 3 4 2", "c": "matrix 5 6 1"}
    expected = {"a/w": "matrix 8 3 1", "c": "head 5 6 1"}
    overrides = {"a/w": gx.ParamRole("matrix", (0, -1), (1,)), "c": "head"}
    assert describe(PARAMS, overrides.get) == expected
    assert describe(PARAMS, {"a": overrides["a/w"], "c": "head"}) == expected
    assert describe(PARAMS, {"a": "vector"}) == {"c": "matrix 5 6 1"}


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ({"c": "conv"}, "roles at c must be one of .* got 'conv'"),
        ({"c": gx.ParamRole("matrix", (0,), (2,))}, r"distinct axes of \(5, 6\)"),
        ({"c": "head", "typo": "head"}, "roles names typo, which params lacks"),
    ],
)
def test_a_bad_override_raises(roles, message):
    with pytest.raises(ValueError, match=message):
        gx.muon(0.1, roles=roles).init(PARAMS)


def test_muon_gives_embeddings_and_heads_to_adamw():
    params = dict.fromkeys(("embed", "lm_head", "w"), jnp.array([[1.0, 2.0], [2.0, 4.0]]))
    optimizer = gx.muon(1.0, nesterov=False)
    updates, state = jax.jit(optimizer.update)(params, optimizer.init(params), params)
    assert jnp.allclose(jnp.stack([updates["embed"], updates["lm_head"]]), -1)
    assert jnp.allclose(updates["w"] / updates["w"][0, 0], params["w"], rtol=0.1)
    assert gx.diagnostics(state) == {"step": 1, "learning_rate": 1}


LAYOUTS = {
    "MaxText, with layers on axis 1": (
        {
            "layers/norm/scale": ((64, 6), None),
            "layers/mlp/wi_0/kernel": ((64, 6, 96), "matrix 64 96 6"),
            "layers/mlp/wo/kernel": ((96, 6, 64), "matrix 96 64 6"),
            "layers/self_attention/query/kernel": ((64, 6, 4, 8), "matrix 64 32 6"),
            "layers/self_attention/out/kernel": ((4, 6, 8, 64), "matrix 32 64 6"),
        }
    ),
    "a PyTorch state dict": {
        "transformer.wte.weight": ((50, 8), "embedding 50 8 1"),
        "transformer.h.0.fc.weight": ((32, 8), "matrix 8 32 1"),
        "lm_head.weight": ((50, 8), "head 8 50 1"),
    },
    "Haiku": {
        "net/~/embedding_mlp/linear_0/w": ((8, 9), "matrix 8 9 1"),
        "net/stack/w": ((3, 8, 9), "matrix 8 9 3"),
        "net/stack/b": ((3, 9), None),
        "net/stack/input_layernorm/weight": ((3, 8), None),
        "net/logits/w": ((9, 5), "head 9 5 1"),
    },
    "fused, stacked and transposed kernels": {
        "qkv/kernel": ((64, 3, 4, 8), "matrix 64 96 1"),
        "query_key_value/kernel": ((64, 4, 24), "matrix 64 96 1"),
        "kv_einsum/w": ((2, 4, 64, 8), "matrix 64 8 8"),
        "c_fc/kernel": ((32, 8), "matrix 8 32 1"),
        "c_fc/bias": ((32,), None),
        "cls_token": ((1, 1, 8), "embedding 1 8 1"),
        "lora/a": ((8, 2), "matrix 8 2 1"),
        "lora/b": ((2, 8), "matrix 2 8 1"),
    },
    "more positions than tokens": {
        "Embed_0/embedding": ((13, 8), "embedding 13 8 1"),
        "Embed_1/embedding": ((64, 8), "embedding 64 8 1"),
        "Dense_0/kernel": ((8, 13), "head 8 13 1"),
    },
    "a tied embedding as wide as a gated MLP": {
        "embed/embedding": ((32, 8), "embedding 32 8 1"),
        "mlp/gate/kernel": ((8, 32), "matrix 8 32 1"),
        "mlp/up/kernel": ((8, 32), "matrix 8 32 1"),
        "mlp/down/kernel": ((32, 8), "matrix 32 8 1"),
    },
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts_of_other_libraries(name, describe):
    params = {path: jnp.zeros(shape) for path, (shape, _) in LAYOUTS[name].items()}
    assert describe(params) == {path: row for path, (_, row) in LAYOUTS[name].items() if row}


def test_an_override_of_a_field_named_value_leaves_its_siblings(describe):
    attention = collections.namedtuple("Attention", ["query", "value"])
    params = attention(jnp.ones((2, 3)), jnp.ones((2, 3)))
    assert describe(params, attention(None, "vector")) == {"query": "matrix 2 3 1"}


def test_muon_accepts_an_equinox_model_and_a_subtree_without_gradients():
    params = eqx.filter(eqx.nn.MLP(4, 2, 8, 1, key=jax.random.key(0)), eqx.is_array)
    grads, optimizer = eqx.tree_at(lambda x: x.layers[0], params, None), gx.muon(1.0)
    updates, _ = jax.jit(optimizer.update)(grads, optimizer.init(params), params)
    assert not updates.layers[0].weight.any()
    assert 0.6 < jnp.linalg.norm(updates.layers[1].weight, 2) < 1.25
