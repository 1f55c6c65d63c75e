"""The roles and axes of real Flax and Equinox layers."""

import collections
import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from flax import nnx

import gsgd_optax as gx
from gsgd_optax.matrix.roles import infer_roles


@pytest.fixture
def describe(capsys):
    def get_table(params, roles=None):
        """path -> "role fan-in fan-out batch", for the leaves that are not vectors."""
        gx.describe_params(params, roles)
        lines = capsys.readouterr().out.splitlines()[1:]
        lines = [line.replace("(tied)", "") for line in lines]
        rows = {line.split()[0]: " ".join(line.split(")")[1].split()[:-1]) for line in lines}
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


def make_abstract(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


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
            "g": eqx.nn.Conv1d(5, 7, 3, key=key),
        }

    assert describe(eqx.filter_eval_shape(make_model, jax.random.key(0))) == {
        "a/weight": "embedding 30 8 1",
        "b/weight": "matrix 8 5 1",
        "c/weight": "matrix 12 7 1",
        "e/weight": "matrix 8 9 4",
        "f/weight": "head 8 30 1",
        "g/weight": "matrix 15 7 1",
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
        (
            {"c": gx.ParamRole("matrix", (0,), (1,), 1, (2, 3))},
            "split_sizes that sum to its length",
        ),
        ({"c": gx.ParamRole("matrix", (0,), (1,), 1, (7, -1))}, "positive integer split_sizes"),
        ({"c": gx.ParamRole("matrix", (0,), (1,), None, (3, 3))}, "must have a split_axis"),
        ({"a": gx.ParamRole("matrix", (1,), (2,), 0, (1, 1))}, "among the fan-in and fan-out"),
        ({"c": gx.ParamRole("head", is_tied=True)}, "is_tied, which needs kind='embedding'"),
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
        "qkv/kernel": ((64, 3, 4, 8), "matrix 64 32 3"),
        "query_key_value/kernel": ((64, 4, 24), "matrix 64 96 1"),
        "kv_einsum/w": ((2, 4, 64, 8), "matrix 64 8 8"),
        "c_fc/kernel": ((32, 8), "matrix 8 32 1"),
        "c_fc/bias": ((32,), None),
        "cls_token": ((1, 1, 8), "embedding 1 8 1"),
        "lora/a": ((8, 2), "matrix 8 2 1"),
        "lora/b": ((2, 8), "matrix 2 8 1"),
    },
    "convolutions without a bias or a telling name": {
        "layers/0/kernel": ((5, 4, 64), "matrix 20 64 1"),
        "layers/1/kernel": ((7, 1, 4, 64), "matrix 28 64 1"),
        "layers/2/kernel": ((4, 4, 64), "matrix 16 64 1"),
        "stem/kernel": ((3, 4, 64), "matrix 12 64 1"),
        "moe_net/patches/kernel": ((8, 8, 3, 64), "matrix 192 64 1"),
        "w1": ((3, 3, 16, 32), "matrix 144 32 1"),
        "blocks/kernel": ((3, 4, 64), "matrix 4 64 3"),
    },
    "depthwise kernels, and matrices with an axis of length 1": {
        "mixer/kernel": ((4, 1, 256), None),
        "conv1d.weight": ((256, 1, 4), None),
        "dwconv/kernel": ((7, 7, 1, 32), None),
        "Conv_0/kernel": ((3, 3, 1, 32), "matrix 9 32 1"),
        "key/kernel": ((2048, 1, 256), "matrix 2048 256 1"),
    },
    "experts stacked by layer": {
        "moe/kernel": ((8, 8, 16, 32), "matrix 16 32 64"),
        "dense/kernel": ((8, 8, 16, 32), "matrix 16 32 64"),
        "dense/bias": ((8, 8, 32), None),
        "w_up": ((8, 8, 16, 32), "matrix 16 32 64"),
        "experts/weight": ((3, 8, 32, 16), "matrix 16 32 24"),
    },
    "an expert's bias, and Mamba's decay rates": {
        "w1": ((8, 16, 32), "matrix 16 32 8"),
        "b1": ((8, 32), None),
        "A_log": ((1536, 16), None),
    },
    "Qwen3-MoE, whose experts have the output first": {
        "mlp.experts.gate_up_proj": ((128, 1536, 2048), "matrix 2048 1536 128"),
        "mlp.experts.down_proj": ((128, 2048, 768), "matrix 768 2048 128"),
    },
    "experts with the same names and the input first": {
        "mlp.experts.gate_up_proj": ((16, 2048, 1536), "matrix 2048 1536 16"),
        "mlp.experts.down_proj": ((16, 768, 2048), "matrix 768 2048 16"),
    },
    "Flax experts with the same names": {
        "router/kernel": ((64, 4), "matrix 64 4 1"),
        "experts/down_proj": ((4, 96, 64), "matrix 96 64 4"),
    },
    "T5": {
        "shared.weight": ((32128, 512), "embedding 32128 512 1"),
        "attention.relative_attention_bias.weight": ((32, 8), "embedding 32 8 1"),
        "trunk.shared.weight": ((64, 16), "matrix 16 64 1"),
        "trunk.shared.bias": ((64,), None),
    },
    "GPT-2, whose weights have the input first": {
        "mlp.c_fc.weight": ((768, 3072), "matrix 768 3072 1"),
        "mlp.c_fc.bias": ((3072,), None),
        "attn.c_attn.weight": ((768, 2304), "matrix 768 768 3"),
        "attn.c_attn.bias": ((2304,), None),
    },
    "grouped queries in one kernel": {
        "qkv/kernel": ((64, 96), "matrix 64 64+16+16 1"),
        "qkv_proj/kernel": ((64, 12, 8), "matrix 64 64+16+16 1"),
        "wqkv": ((64, 100), "matrix 64 100 1"),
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
    params = {path: make_abstract(*shape) for path, (shape, _) in LAYOUTS[name].items()}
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


@pytest.mark.parametrize(("qkv_shape", "fan_in_axis"), [((8, 24), 0), ((24, 8), 1)])
def test_a_square_weight_has_the_layout_of_its_fused_sibling(qkv_shape, fan_in_axis):
    shapes = {"c_attn.weight": qkv_shape, "c_proj.weight": (8, 8), "c_proj.bias": (8,)}
    roles = infer_roles({path: make_abstract(*shape) for path, shape in shapes.items()})
    assert roles["c_proj.weight"].fan_in_axes == (fan_in_axis,)


NAMED_AXES = {
    "a": ({"vocab": 50, "embed": 16}, "embedding 50 16 1"),
    "b": ({"embed": 16, "layers": 3, "heads": 2, "kv": 4}, "matrix 16 8 3"),
    "c": ({"heads": 2, "kv": 4, "embed": 16}, "matrix 8 16 1"),
    "d": ({"layers": 3, "embed": 16}, None),
    "e": ({"embed": 16, "vocab": 51}, "head 16 51 1"),
    "f": ({"experts": 4, "mlp": 32, "embed": 16}, "matrix 32 16 4"),
    "g": ({"embed": 16, "experts": 4}, "matrix 16 4 1"),
}


@pytest.mark.parametrize(
    "make_box",
    [nn.Partitioned, lambda x, names: nnx.Param(x, out_sharding=names, eager_sharding=False)],
    ids=["linen", "nnx"],
)
def test_logical_axis_names(make_box, describe):
    params = {
        path: make_box(jnp.zeros(tuple(axes.values())), tuple(axes))
        for path, (axes, _) in NAMED_AXES.items()
    }
    assert describe(params) == {path: row for path, (_, row) in NAMED_AXES.items() if row}


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class NamedArray:
    """The fields of Penzai's class of this name, which is not a test dependency."""

    data_array: jax.Array
    named_axes: dict = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class ParameterValue:
    """The fields of Penzai's class of this name."""

    value: NamedArray
    label: str = dataclasses.field(metadata={"static": True})

    def unfreeze_as_copy(self):
        return dataclasses.replace(self)


def test_penzai_labels_and_axis_names(describe):
    heads = {"head_groups": 2, "query_heads": 3, "projection": 32}
    weights = {
        "embedder.embeddings": {"vocabulary": 100, "embedding": 64},
        "block_0/attention/query.weights": {"embedding": 64, **heads},
        "block_0/attention/output.weights": {**heads, "embedding": 64},
        "blocks/pre_ffw_norm/scale.weights": {"blocks": 4, "embedding": 64},
        "lm_head.weights": {"embedding": 64, "vocabulary": 100},
    }
    params = [
        ParameterValue(NamedArray(make_abstract(*axes.values()), axes), label)
        for label, axes in weights.items()
    ]
    assert describe(params) == {
        "0/value/data_array": "embedding 100 64 1",
        "1/value/data_array": "matrix 64 192 1",
        "2/value/data_array": "matrix 192 64 1",
        "4/value/data_array": "head 64 100 1",
    }


@pytest.mark.parametrize(
    ("roles", "is_tied"),
    [
        ({"x": "embedding"}, True),
        ({"x": gx.ParamRole("embedding", (0,), (1,))}, True),
        ({"x": "embedding", "y": "head"}, False),
        ({"x": gx.ParamRole("embedding", is_tied=False)}, False),
        ({"x": gx.ParamRole("embedding", is_tied=True), "y": "head"}, True),
    ],
)
def test_an_embedding_is_tied_without_a_head_unless_its_role_states_otherwise(roles, is_tied):
    result = infer_roles({"x": make_abstract(9, 4), "y": make_abstract(4, 5)}, roles)
    assert (result["x"].is_tied, result["y"].is_tied) == (is_tied, False)


def test_a_split_override_gets_non_negative_axes_and_is_hashable():
    role = infer_roles(make_abstract(4, 6), gx.ParamRole("matrix", [-2], [-1], -1, [4, 2]))
    assert {role} == {gx.ParamRole("matrix", (0,), (1,), 1, (4, 2), source="traced")}
    assert role.get_part_shapes((4, 6)) == [(4, 4), (4, 2)]


def test_a_kind_as_override_removes_an_inferred_split(describe):
    assert describe({"qkv": make_abstract(8, 24)}, "matrix") == {"qkv": "matrix 8 24 1"}
