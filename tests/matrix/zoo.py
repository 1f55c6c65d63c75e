"""Abstract models from four libraries, each with the roles that its definition implies.

A model's `expected` maps a pattern of paths to a role. Every other leaf is a vector.
"""

import fnmatch
import functools
from typing import Any, NamedTuple

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from flax import nnx

import gsgd_optax as gx

KEY = jax.random.key(0)
TOKENS = jax.ShapeDtypeStruct((2, 6), jnp.int32)
IMAGES = jax.ShapeDtypeStruct((2, 8, 8, 3), jnp.float32)
SIGNALS = jax.ShapeDtypeStruct((2, 6, 4), jnp.float32)
NORMAL = nn.initializers.normal()


def make_matrix(fan_in_axes, fan_out_axes, *split):
    return gx.ParamRole("matrix", tuple(fan_in_axes), tuple(fan_out_axes), *split)


DENSE = make_matrix([0], [1])
STACKED = make_matrix([1], [2])
OUTPUT_FIRST = make_matrix([1], [0])
CONV_1D = make_matrix([0, 1], [2])
CONV_2D = make_matrix([0, 1, 2], [3])
HEAD = gx.ParamRole("head", (0,), (1,))
OUTPUT_FIRST_HEAD = gx.ParamRole("head", (1,), (0,))
TABLE = gx.ParamRole("embedding", (0,), (1,), is_tied=False)
TIED_TABLE = gx.ParamRole("embedding", (0,), (1,), is_tied=True)
VECTOR = gx.ParamRole("vector")


class Case(NamedTuple):
    loss: Any
    params: Any
    inputs: Any
    expected: dict

    def get_expected_role(self, path):
        matches = (role for x, role in self.expected.items() if fnmatch.fnmatchcase(path, x))
        return next(matches, VECTOR)


def compute_loss(outputs):
    labels = jnp.zeros(outputs.shape[:-1], int)
    return optax.softmax_cross_entropy_with_integer_labels(outputs, labels).mean()


def make_linen_case(model, inputs, expected):
    variables = jax.eval_shape(model.init, KEY, inputs)
    params = variables.pop("params")

    def loss(params, inputs):
        x, state = inputs
        outputs, state = model.apply({"params": params, **state}, x, mutable=list(state))
        return compute_loss(outputs), state

    return Case(loss, params, (inputs, variables), expected)


def make_nnx_case(model_type, inputs, expected):
    model = nnx.eval_shape(lambda: model_type(nnx.Rngs(0)))
    return Case(lambda model, x: compute_loss(model(x)), model, inputs, expected)


def make_equinox_case(make_model, inputs, expected):
    model = eqx.filter_eval_shape(make_model, KEY)
    return Case(lambda model, x: compute_loss(jax.vmap(model)(x)), model, inputs, expected)


def make_haiku_case(forward, inputs, expected):
    model = hk.without_apply_rng(hk.transform(forward))
    params = jax.eval_shape(model.init, KEY, inputs)
    return Case(lambda params, x: compute_loss(model.apply(params, x)), params, inputs, expected)


def rotate_halves(x):
    angles = jnp.arange(x.shape[1])[:, None, None] * jnp.ones(x.shape[-1] // 2)
    a, b = jnp.split(x, 2, axis=-1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


class LlamaBlock(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        h = nn.RMSNorm()(x)
        q, k, v = (
            nn.DenseGeneral((head_count, 4), use_bias=False, name=name)(h)
            for name, head_count in {"q": 4, "k": 2, "v": 2}.items()
        )
        h = jax.nn.dot_product_attention(rotate_halves(q), rotate_halves(k), v, is_causal=True)
        x += nn.DenseGeneral(16, axis=(-2, -1), use_bias=False, name="o")(h)
        h = nn.RMSNorm()(x)
        dense = functools.partial(nn.Dense, use_bias=False, dtype=jnp.bfloat16)
        h = nn.silu(dense(40, name="gate")(h)) * dense(40, name="up")(h)
        return x + dense(16, name="down")(h), None


class Llama(nn.Module):
    layer_axis: int

    @nn.compact
    def __call__(self, tokens):
        layers = nn.scan(
            nn.remat(LlamaBlock),
            variable_axes={"params": self.layer_axis},
            split_rngs={"params": True},
            length=3,
        )
        x, _ = layers(name="layers")(nn.Embed(50, 16)(tokens), None)
        return nn.Dense(50, use_bias=False)(nn.RMSNorm()(x))


def make_scanned_llama():
    expected = {
        "Embed_0/embedding": TABLE,
        "layers/[qkv]/kernel": make_matrix([1], [2, 3]),
        "layers/o/kernel": make_matrix([1, 2], [3]),
        "layers/*/kernel": STACKED,
        "Dense_0/kernel": HEAD,
    }
    return make_linen_case(Llama(0), TOKENS, expected)


def make_llama_scanned_on_axis_1():
    expected = {
        "Embed_0/embedding": TABLE,
        "layers/[qkv]/kernel": make_matrix([0], [2, 3]),
        "layers/o/kernel": make_matrix([0, 2], [3]),
        "layers/*/kernel": make_matrix([0], [2]),
        "Dense_0/kernel": HEAD,
    }
    return make_linen_case(Llama(1), TOKENS, expected)


class Gpt(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        boxed = nn.with_logical_partitioning(NORMAL, ("embed", "mlp"))
        embed = nn.Embed(50, 16, name="wte")
        x = embed(tokens) + nn.Embed(12, 16, name="wpe")(jnp.arange(6))
        parts = jnp.split(nn.Dense(48, name="c_attn")(nn.LayerNorm()(x)), 3, axis=-1)
        h = nn.dot_product_attention(*(part.reshape(2, 6, 4, 4) for part in parts))
        x += nn.Dense(16, name="c_proj")(h.reshape(x.shape))
        h = nn.gelu(nn.Dense(64, kernel_init=boxed, name="c_fc")(nn.LayerNorm()(x)))
        return embed.attend(nn.LayerNorm()(x + nn.Dense(16, name="mlp_proj")(h)))


def make_tied_gpt():
    expected = {
        "wte/embedding": TIED_TABLE,
        "wpe/embedding": TABLE,
        "c_attn/kernel": make_matrix([0], [1], 1, (16, 16, 16)),
        "*/kernel": DENSE,
    }
    return make_linen_case(Gpt(), TOKENS, expected)


class VisionTransformer(nn.Module):
    @nn.compact
    def __call__(self, images):
        x = nn.Conv(16, (4, 4), 4, name="patches")(images).reshape(2, 4, 16)
        x = jnp.concatenate([jnp.tile(self.param("cls", NORMAL, (1, 1, 16)), (2, 1, 1)), x], 1)
        x += self.param("pos_embedding", NORMAL, (1, 5, 16))
        x += nn.MultiHeadDotProductAttention(2, name="attention")(nn.LayerNorm()(x))
        x += nn.Dense(16)(nn.gelu(nn.Dense(32)(nn.LayerNorm()(x))))
        return nn.Dense(10, name="head")(x[:, 0])


def make_vision_transformer():
    expected = {
        "patches/kernel": CONV_2D,
        "attention/out/kernel": make_matrix([0, 1], [2]),
        "attention/*/kernel": make_matrix([0], [1, 2]),
        "Dense_?/kernel": DENSE,
        "head/kernel": HEAD,
    }
    return make_linen_case(VisionTransformer(), IMAGES, expected)


class MobileNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu6(nn.BatchNorm(False)(nn.Conv(12, (3, 3), use_bias=False, name="stem")(x)))
        x = nn.Conv(12, (3, 3), feature_group_count=12, name="depthwise")(x)
        x = nn.relu6(nn.Conv(24, (1, 1), name="pointwise")(x))
        x = nn.Conv(18, (3, 3), feature_group_count=3, name="grouped")(x)
        return nn.Dense(10, name="classifier")(x.mean((1, 2)))


def make_mobile_net():
    expected = {
        "stem/kernel": CONV_2D,
        "pointwise/kernel": CONV_2D,
        "grouped/kernel": make_matrix([0, 1, 2], [3], 3, (6, 6, 6)),
        "classifier/kernel": HEAD,
    }
    return make_linen_case(MobileNet(), IMAGES, expected)


class UNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        skip = nn.relu(nn.WeightNorm(nn.Conv(8, (3, 3), name="down"))(x))
        x = nn.Conv(16, (3, 3), name="middle")(nn.max_pool(skip, (2, 2), (2, 2)))
        x = nn.ConvTranspose(12, (2, 2), (2, 2), name="up")(nn.GroupNorm(4)(x))
        x = nn.ConvTranspose(6, (3, 3), transpose_kernel=True, name="flipped")(x)
        return nn.Conv(3, (1, 1), name="output")(jnp.concatenate([x, skip], -1))


def make_u_net():
    expected = {
        "flipped/kernel": make_matrix([0, 1, 3], [2]),
        "output/kernel": gx.ParamRole("head", (0, 1, 2), (3,)),
        "*/kernel": CONV_2D,
    }
    return make_linen_case(UNet(), IMAGES, expected)


class RecurrentNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.RNN(nn.OptimizedLSTMCell(8))(x)
        return nn.Dense(3, name="output")(nn.RNN(nn.GRUCell(10))(x)[:, -1])


def make_linen_lstm_and_gru():
    return make_linen_case(RecurrentNet(), SIGNALS, {"output/kernel": HEAD, "*/kernel": DENSE})


class MixtureOfExperts(nn.Module):
    """Experts that are dispatched to by sorting, by indexing, and by evaluating all of them."""

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(50, 16)(tokens.ravel())
        gates = nn.softmax(nn.Dense(4, use_bias=False, name="router")(x))
        indices = gates.argmax(-1)
        sizes, order = jnp.bincount(indices, length=4), jnp.argsort(indices)
        h = jax.lax.ragged_dot(x[order], self.param("gate_up", NORMAL, (4, 16, 48)), sizes)
        gate, up = jnp.split(h, 2, axis=-1)
        down = self.param("down", NORMAL, (4, 16, 24)).swapaxes(1, 2)
        x += jax.lax.ragged_dot(nn.silu(gate) * up, down, sizes)[jnp.argsort(order)]
        x += jnp.einsum("td,tdf->tf", x, self.param("w1", NORMAL, (4, 16, 16))[indices])
        x += self.param("b1", NORMAL, (4, 16))[indices]
        h = nn.gelu(jnp.einsum("td,edf->tef", x, self.param("wi", NORMAL, (4, 16, 24))))
        h = jnp.einsum("tef,efd->ted", h, self.param("wo", NORMAL, (4, 24, 16)))
        return nn.Dense(50, name="logits")(x + jnp.einsum("ted,te->td", h, gates))


def make_mixture_of_experts():
    expected = {
        "Embed_0/embedding": TABLE,
        "router/kernel": DENSE,
        "gate_up": make_matrix([1], [2], 2, (24, 24)),
        "down": make_matrix([2], [1]),
        "w[1io]": STACKED,
        "logits/kernel": HEAD,
    }
    return make_linen_case(MixtureOfExperts(), TOKENS, expected)


class AudioNet(nnx.Module):
    def __init__(self, rngs):
        self.encoder = nnx.Sequential(
            nnx.Conv(4, 64, 5, use_bias=False, rngs=rngs),
            nnx.BatchNorm(64, rngs=rngs),
            nnx.relu,
            nnx.Dropout(0.1, rngs=rngs),
            nnx.ConvTranspose(64, 8, 4, 2, rngs=rngs),
        )
        self.readout = nnx.Linear(8, 1, rngs=rngs)

    def __call__(self, x):
        return self.readout(self.encoder(x))


def make_audio_net():
    return make_nnx_case(AudioNet, SIGNALS, {"encoder/*/kernel": CONV_1D, "readout/kernel": HEAD})


class Mamba(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(50, 16, rngs=rngs)
        self.in_proj = nnx.Linear(16, 256, use_bias=False, rngs=rngs)
        self.conv = nnx.Conv(128, 128, 4, feature_group_count=128, padding="CAUSAL", rngs=rngs)
        self.x_proj = nnx.Linear(128, 18, use_bias=False, rngs=rngs)
        self.dt_proj = nnx.Linear(2, 128, rngs=rngs)
        self.A_log = nnx.Param(jnp.zeros((128, 8)))
        self.out_proj = nnx.Linear(128, 16, use_bias=False, rngs=rngs)

    def __call__(self, tokens):
        x, z = jnp.split(self.in_proj(self.embed(tokens.T)), 2, axis=-1)
        x = nnx.silu(self.conv(x.swapaxes(0, 1))).swapaxes(0, 1)
        dt, b, c = jnp.split(self.x_proj(x), [2, 10], axis=-1)
        dt = nnx.softplus(self.dt_proj(dt))
        decay = jnp.exp(jnp.einsum("tbd,dn->tbdn", dt, -jnp.exp(self.A_log[...])))
        drive = jnp.einsum("tbd,tbn->tbdn", dt * x, b)
        _, h = jax.lax.scan(lambda h, x: (h * x[0] + x[1],) * 2, drive[0], (decay, drive))
        return self.embed.attend(self.out_proj(jnp.einsum("tbdn,tbn->tbd", h, c) * nnx.silu(z)))


def make_mamba():
    expected = {
        "embed/embedding": TIED_TABLE,
        "in_proj/kernel": make_matrix([0], [1], 1, (128, 128)),
        "x_proj/kernel": make_matrix([0], [1], 1, (2, 8, 8)),
        "*_proj/kernel": DENSE,
    }
    return make_nnx_case(Mamba, TOKENS, expected)


class LoraNet(nnx.Module):
    """One adapter beside its layer, and one that is merged into the layer's kernel."""

    def __init__(self, rngs):
        self.adapted = nnx.LoRALinear(4, 12, lora_rank=2, rngs=rngs)
        self.merged = nnx.LoRALinear(12, 10, lora_rank=2, use_bias=False, rngs=rngs)
        self.head = nnx.Linear(10, 3, rngs=rngs)

    def __call__(self, x):
        lora = self.merged.lora
        kernel = self.merged.kernel[...] + 0.5 * lora.lora_a[...] @ lora.lora_b[...]
        return self.head(nnx.relu(nnx.relu(self.adapted(x)) @ kernel))


def make_lora_net():
    return make_nnx_case(
        LoraNet, SIGNALS, {"head/kernel": HEAD, "*/kernel": DENSE, "*/lora_[ab]": DENSE}
    )


class ExpertStack(nnx.Module):
    """Four scanned layers of four mapped experts each."""

    def __init__(self, rngs):
        make_experts = nnx.vmap(nnx.vmap(lambda key: nnx.Linear(4, 4, rngs=nnx.Rngs(key))))
        self.experts = make_experts(jax.random.split(rngs(), (4, 4)))
        self.head = nnx.Linear(4, 3, rngs=rngs)

    def __call__(self, x):
        @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        def apply_layers(x, experts):
            return x + nnx.vmap(lambda expert, x: nnx.relu(expert(x)))(experts, x)

        return self.head(apply_layers(x.reshape(4, 3, 4), self.experts))


def make_scanned_experts():
    expected = {"experts/kernel": make_matrix([2], [3]), "head/kernel": HEAD}
    return make_nnx_case(ExpertStack, SIGNALS, expected)


class GroupedQueryDecoder(nnx.Module):
    def __init__(self, rngs):
        self.tokens = nnx.Param(jnp.zeros((50, 16)))
        self.qkv = nnx.Linear(16, 32, use_bias=False, rngs=rngs)
        self.out = nnx.Einsum("bthk,dhk->btd", (16, 4, 4), rngs=rngs)
        self.cell = nnx.RNN(nnx.GRUCell(16, 10, rngs=rngs), rngs=False)
        self.output = nnx.Linear(10, 50, rngs=rngs)

    def __call__(self, tokens):
        x = jax.nn.one_hot(tokens, 50) @ self.tokens[...]
        heads = self.qkv(x).reshape(2, 6, 8, 4)
        q, k, v = heads[:, :, :4], heads[:, :, 4:6], heads[:, :, 6:]
        x += self.out(jax.nn.dot_product_attention(rotate_halves(q), rotate_halves(k), v))
        return self.output(self.cell(x, initial_carry=jnp.zeros((2, 10))))


def make_grouped_query_decoder():
    expected = {
        "tokens": TABLE,
        "qkv/kernel": make_matrix([0], [1], 1, (16, 8, 8)),
        "out/kernel": make_matrix([1, 2], [0]),
        "cell/*/kernel": make_matrix([0], [1], 1, (10, 10, 10)),
        "output/kernel": HEAD,
    }
    return make_nnx_case(GroupedQueryDecoder, TOKENS, expected)


def make_equinox_mlp():
    expected = {"layers/2/weight": OUTPUT_FIRST_HEAD, "layers/[01]/weight": OUTPUT_FIRST}
    inputs = jax.ShapeDtypeStruct((1, 4), jnp.float32)
    return make_equinox_case(lambda key: eqx.nn.MLP(4, 3, 8, 2, key=key), inputs, expected)


def make_equinox_autoencoder():
    def make_model(key):
        return eqx.nn.Sequential(
            [
                eqx.nn.Conv2d(8, 6, 3, padding=1, key=key),
                eqx.nn.Conv2d(6, 12, 3, padding=1, groups=6, key=key),
                eqx.nn.LayerNorm((12, 8, 3)),
                eqx.nn.ConvTranspose2d(12, 5, 2, 2, key=key),
                eqx.nn.Lambda(lambda x: jax.nn.relu(x).reshape(5, -1)),
                eqx.nn.Conv1d(5, 7, 3, key=key),
            ]
        )

    expected = {
        "layers/[03]/weight": make_matrix([1, 2, 3], [0]),
        "layers/5/weight": gx.ParamRole("head", (1, 2), (0,)),
    }
    return make_equinox_case(make_model, IMAGES, expected)


class EquinoxLanguageModel(eqx.Module):
    table: eqx.nn.Embedding
    layers: eqx.nn.MultiheadAttention
    lstm: eqx.nn.LSTMCell
    projection: eqx.nn.Linear

    def __init__(self, key):
        self.table = eqx.nn.Embedding(50, 16, key=key)
        make_layers = eqx.filter_vmap(lambda key: eqx.nn.MultiheadAttention(2, 16, key=key))
        self.layers = make_layers(jax.random.split(key, 3))
        self.lstm = eqx.nn.LSTMCell(16, 10, key=key)
        self.projection = eqx.nn.Linear(10, 50, key=key)

    def __call__(self, tokens):
        arrays, static = eqx.partition(self.layers, eqx.is_array)

        def apply_layer(x, arrays):
            return x + eqx.combine(arrays, static)(x, x, x), None

        x, _ = jax.lax.scan(apply_layer, jax.vmap(self.table)(tokens), arrays)
        (h, _), _ = jax.lax.scan(lambda h, x: (self.lstm(x, h), None), (jnp.zeros(10),) * 2, x)
        return self.projection(h)


def make_equinox_language_model():
    expected = {
        "table/weight": TABLE,
        "layers/*/weight": make_matrix([2], [1]),
        "lstm/weight_?h": make_matrix([1], [0], 0, (10, 10, 10, 10)),
        "projection/weight": OUTPUT_FIRST_HEAD,
    }
    return make_equinox_case(EquinoxLanguageModel, TOKENS, expected)


def make_haiku_transformer():
    def apply_layer(x):
        h = hk.LayerNorm(-1, True, True)(x)
        x += hk.MultiHeadAttention(2, 4, w_init=jnp.zeros, model_size=16)(h, h, h)
        return x + hk.nets.MLP([32, 16])(x)

    def forward(tokens):
        embed = hk.Embed(50, 16, lookup_style="ONE_HOT")
        return hk.layer_stack(3)(apply_layer)(embed(tokens)) @ embed.embeddings.T

    return make_haiku_case(forward, TOKENS, {"embed/embeddings": TIED_TABLE, "*/w": STACKED})


def make_haiku_convolutions():
    def forward(x):
        x = hk.DepthwiseConv2D(2, 3)(jax.nn.relu(hk.Conv2D(8, 3)(x)))
        x = hk.Conv1D(6, 5)(hk.Conv2DTranspose(10, 2, 2)(x).mean(1))
        return hk.Linear(10, name="logits")(hk.Flatten()(x))

    expected = {
        "conv2_d/w": CONV_2D,
        "conv2_d_transpose/w": make_matrix([0, 1, 3], [2]),
        "conv1_d/w": CONV_1D,
        "logits/w": HEAD,
    }
    return make_haiku_case(forward, IMAGES, expected)


def make_haiku_lstm_and_gru():
    def forward(tokens):
        x, lstm, gru = hk.Embed(50, 16)(tokens.T), hk.LSTM(8), hk.GRU(10)
        x, _ = hk.static_unroll(lstm, x, lstm.initial_state(2))
        return hk.Linear(50)(hk.dynamic_unroll(gru, x, gru.initial_state(2))[0])

    expected = {
        "embed/embeddings": TABLE,
        "lstm/linear/w": make_matrix([0], [1], 1, (8, 8, 8, 8)),
        "gru/w_[ih]": make_matrix([0], [1], 1, (10, 10, 10)),
        "linear/w": HEAD,
    }
    return make_haiku_case(forward, TOKENS, expected)


ZOO = {
    make_case.__name__.removeprefix("make_"): functools.cache(make_case)
    for make_case in (
        make_scanned_llama,
        make_llama_scanned_on_axis_1,
        make_tied_gpt,
        make_vision_transformer,
        make_mobile_net,
        make_u_net,
        make_linen_lstm_and_gru,
        make_mixture_of_experts,
        make_audio_net,
        make_mamba,
        make_lora_net,
        make_scanned_experts,
        make_grouped_query_decoder,
        make_equinox_mlp,
        make_equinox_autoencoder,
        make_equinox_language_model,
        make_haiku_transformer,
        make_haiku_convolutions,
        make_haiku_lstm_and_gru,
    )
}
