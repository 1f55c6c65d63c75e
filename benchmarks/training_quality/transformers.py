"""Transformers, which compute in bfloat16 on an accelerator and in float32 on CPU."""

import functools

import jax
import jax.numpy as jnp
from flax import linen as nn

from benchmarks.training_quality.datasets import SECTION_COUNT


def get_compute_dtype():
    return jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16


def apply_rotary_positions(x):
    length, half = x.shape[1], x.shape[-1] // 2
    angles = jnp.arange(length)[:, None, None] * 10_000 ** (-jnp.arange(half) / half)
    cos, sin, (first, second) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, -1)
    rotated = [first * cos - second * sin, first * sin + second * cos]
    return jnp.concatenate(rotated, -1).astype(x.dtype)


def compute_attention(query, key, value, mask):
    logits = jnp.einsum("bqhd,bkhd->bhqk", query, key) * query.shape[-1] ** -0.5
    weights = nn.softmax(jnp.where(mask, logits.astype(jnp.float32), -1e9)).astype(value.dtype)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, value).reshape(*query.shape[:2], -1)


class RotaryGPT(nn.Module):
    """Pre-norm, with RMSNorm, rotary positions, no biases and Flax's default initializers."""

    layer_count: int
    width: int
    head_count: int
    vocabulary_size: int = 4096

    @nn.compact
    def __call__(self, tokens):
        dtype, mask = get_compute_dtype(), jnp.tri(tokens.shape[1], dtype=bool)
        dense = functools.partial(nn.Dense, use_bias=False, dtype=dtype)
        norm = functools.partial(nn.RMSNorm, dtype=dtype)
        x = nn.Embed(self.vocabulary_size, self.width)(tokens).astype(dtype)
        for _ in range(self.layer_count):
            y = norm()(x)
            query, key, value = (
                dense(self.width)(y).reshape(*tokens.shape, self.head_count, -1) for _ in range(3)
            )
            query, key = apply_rotary_positions(query), apply_rotary_positions(key)
            x += dense(self.width)(compute_attention(query, key, value, mask))
            y = nn.gelu(dense(4 * self.width)(norm()(x)))
            x += dense(self.width)(y)
        return dense(self.vocabulary_size, name="lm_head")(norm()(x))


class TiedGPT(nn.Module):
    """GPT-2's layout and initializers: tied embeddings, learned positions, one QKV matrix."""

    layer_count: int
    width: int
    head_count: int
    vocabulary_size: int = 4096

    @nn.compact
    def __call__(self, tokens):
        dtype, mask = get_compute_dtype(), jnp.tri(tokens.shape[1], dtype=bool)
        normal, norm = nn.initializers.normal, functools.partial(nn.LayerNorm, dtype=dtype)
        dense = functools.partial(nn.Dense, kernel_init=normal(0.02), dtype=dtype)
        project = functools.partial(dense, kernel_init=normal(0.02 / (2 * self.layer_count) ** 0.5))
        table = nn.Embed(self.vocabulary_size, self.width, embedding_init=normal(0.02)).embedding
        positions = nn.Embed(tokens.shape[1], self.width, embedding_init=normal(0.02)).embedding
        x = (table[tokens] + positions).astype(dtype)
        for _ in range(self.layer_count):
            qkv = dense(3 * self.width)(norm()(x)).reshape(*tokens.shape, 3, self.head_count, -1)
            x += project(self.width)(compute_attention(*jnp.unstack(qkv, axis=2), mask))
            y = nn.gelu(dense(4 * self.width)(norm()(x)))
            x += project(self.width)(y)
        return norm()(x) @ table.T.astype(dtype)


class CharacterTransformer(nn.Module):
    """Built from Flax's attention layer, whose kernels have three axes. Always float32."""

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(128, 64)(tokens)
        x += self.param("position", nn.initializers.normal(0.02), x.shape[1:])
        for _ in range(2):
            attention = nn.MultiHeadDotProductAttention(4)
            x += attention(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            y = nn.gelu(nn.Dense(128)(nn.LayerNorm()(x)))
            x += nn.Dense(64)(y)
        return nn.Dense(128)(nn.LayerNorm()(x))


class MiniLMClassifier(nn.Module):
    """all-MiniLM-L6-v2 with a new head. With `lora_rank`, only adapters and the head train."""

    lora_rank: int | None = None

    @nn.compact
    def __call__(self, tokens, pretrained):
        dtype = get_compute_dtype()
        if self.lora_rank is None:
            pretrained = self.variable("params", "encoder", lambda: pretrained).value

        def apply_dense(name, x):
            x, weights = x.astype(dtype), pretrained[name]
            y = x @ weights["kernel"].astype(dtype) + weights["bias"].astype(dtype)
            if self.lora_rank and name.endswith(("query", "value")):
                y += LoRA(self.lora_rank, name=name)(x)
            return y

        def apply_norm(name, x):
            x = nn.standardize(x.astype(jnp.float32), epsilon=1e-12)
            return x * pretrained[name]["scale"] + pretrained[name]["bias"]

        word, position, token_type = (
            pretrained[f"{name}_embeddings"]["embedding"]
            for name in ("word", "position", "token_type")
        )
        x, mask = apply_norm("LayerNorm", word[tokens] + position + token_type[0]), tokens > 0
        layer_count = sum(name.endswith("query") for name in pretrained)
        for layer in (f"layer.{index}" for index in range(layer_count)):
            query, key, value = (
                apply_dense(f"{layer}.attention.self.{name}", x).reshape(*tokens.shape, 12, -1)
                for name in ("query", "key", "value")
            )
            y = compute_attention(query, key, value, mask[:, None, None])
            x += apply_dense(f"{layer}.attention.output.dense", y)
            x = apply_norm(f"{layer}.attention.output.LayerNorm", x)
            y = nn.gelu(apply_dense(f"{layer}.intermediate.dense", x), approximate=False)
            x = apply_norm(f"{layer}.output.LayerNorm", x + apply_dense(f"{layer}.output.dense", y))
        return nn.Dense(SECTION_COUNT, name="classifier")(x.mean(1, where=mask[..., None]))


class LoRA(nn.Module):
    rank: int

    @nn.compact
    def __call__(self, x):
        a = self.param("lora_a", nn.initializers.lecun_normal(), (x.shape[-1], self.rank))
        b = self.param("lora_b", nn.initializers.zeros, (self.rank, x.shape[-1]))
        return x @ a.astype(x.dtype) @ b.astype(x.dtype)
