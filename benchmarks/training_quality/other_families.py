"""Small models of families other than MLPs, CNNs and GPTs."""

import jax
import jax.numpy as jnp
from flax import linen as nn

from benchmarks.training_quality.small_models import MLP, Conv
from benchmarks.training_quality.transformers import compute_attention


def split_patches(images, size):
    count, height, width, _ = images.shape
    blocks = images.reshape(count, height // size, size, width // size, -1)
    return blocks.swapaxes(2, 3).reshape(count, height * width // size**2, -1)


class Siren(nn.Module):
    """Sine activations at ω = 30, with the initialization of Sitzmann et al. (2020)."""

    widths: tuple[int, ...] = (64, 64, 64, 3)

    @nn.compact
    def __call__(self, x):
        def make_uniform(limit):
            return lambda key, shape, dtype: jax.random.uniform(key, shape, dtype, -limit, limit)

        for index, width in enumerate(self.widths):
            fan_in = x.shape[-1]
            kernel_init = make_uniform((6 / fan_in) ** 0.5 / 30 if index else 1 / fan_in)
            x = jnp.sin(30 * x) if index else x
            x = nn.Dense(width, kernel_init=kernel_init, bias_init=make_uniform(fan_in**-0.5))(x)
        return x


class VisionTransformer(nn.Module):
    @nn.compact
    def __call__(self, images):
        x = nn.Dense(32)(split_patches(images, 2))
        x += self.param("position", nn.initializers.normal(0.02), x.shape[1:])
        for _ in range(2):
            qkv = nn.Dense(96)(nn.LayerNorm()(x)).reshape(*x.shape[:2], 3, 2, -1)
            x += nn.Dense(32)(compute_attention(*jnp.unstack(qkv, axis=2), True))
            x += MLP((64, 32), nn.gelu)(nn.LayerNorm()(x))
        x = nn.LayerNorm()(x).mean(1)
        return nn.Dense(10, kernel_init=nn.initializers.zeros, name="head")(x)


class CharacterLSTM(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.RNN(nn.OptimizedLSTMCell(64))(nn.Embed(128, 16)(tokens))
        return nn.Dense(128)(x)


class BatchNormCNN(nn.Module):
    """Each convolution has a bias, whose gradient BatchNorm reduces to rounding error."""

    @nn.compact
    def __call__(self, x):
        x, is_training = x[..., None], self.is_mutable_collection("batch_stats")
        for size in (5, 3, 3):
            x = nn.relu(nn.BatchNorm(not is_training, momentum=0.9)(Conv(24, (size,), 2)(x)))
        return nn.Dense(10)(x.reshape(len(x), -1))


class ExpertMLP(nn.Module):
    """Four experts, of which a router chooses two for each sample."""

    @nn.compact
    def __call__(self, x):
        x, init = nn.Dense(48)(x), nn.initializers.lecun_normal(batch_axis=0)
        up = self.param("experts_up", init, (4, 48, 48))
        down = self.param("experts_down", init, (4, 48, 48))
        y = nn.RMSNorm()(x)
        logits = nn.Dense(4, name="router")(y)
        gates = nn.softmax(logits, where=logits >= jax.lax.top_k(logits, 2)[0][:, -1:])
        hidden = nn.gelu(jnp.einsum("bi,eio->beo", y, up)) * gates[..., None]
        return nn.Dense(10)(nn.RMSNorm()(x + jnp.einsum("bei,eio->bo", hidden, down)))


class VariationalAutoencoder(nn.Module):
    """Takes 64 pixels and 8 normal deviates, and returns the negative evidence lower bound."""

    @nn.compact
    def __call__(self, inputs):
        pixels, noise = inputs[:, :64], inputs[:, 64:]
        mean, log_scale = jnp.split(MLP((96, 16), nn.elu)(pixels), 2, -1)
        logits = MLP((96, 64), nn.elu)(mean + jnp.exp(log_scale) * noise)
        divergence = (mean**2 + jnp.exp(2 * log_scale) - 1) / 2 - log_scale
        return (nn.softplus(logits) - pixels * logits).sum(-1) + divergence.sum(-1)


class Mixer(nn.Module):
    @nn.compact
    def __call__(self, images):
        x = nn.Dense(32)(split_patches(images, 2))
        for _ in range(2):
            x += MLP((32, 16), nn.gelu)(nn.LayerNorm()(x).mT).mT
            x += MLP((64, 32), nn.gelu)(nn.LayerNorm()(x))
        return nn.Dense(10)(nn.LayerNorm()(x).mean(1))


class GraphNetwork(nn.Module):
    """Passes messages between all pairs of particles, and returns a force for each particle."""

    @nn.compact
    def __call__(self, particles):
        pairs = jnp.broadcast_arrays(particles[:, :, None], particles[:, None])
        messages = MLP((48, 48, 24), nn.silu)(jnp.concatenate(pairs, -1))
        return MLP((48, 2), nn.silu)(jnp.concatenate([particles, messages.sum(2)], -1))


class TwoTowers(nn.Module):
    """Returns the contrastive loss of matching each sequence's halves within the batch."""

    @nn.compact
    def __call__(self, x):
        left, right = (
            nn.RMSNorm(use_scale=False)(MLP((128, 128, 16))(half)) for half in jnp.split(x, 2, -1)
        )
        temperature = jnp.exp(self.param("log_temperature", nn.initializers.zeros, ()))
        return -jnp.diag(nn.log_softmax(left @ right.T / (4 * temperature)))


class GatedConvolutionalLM(nn.Module):
    """Mixes tokens by a causal depthwise convolution, and channels by SwiGLU."""

    @nn.compact
    def __call__(self, tokens):
        normal = nn.initializers.normal(0.02)
        x = nn.Embed(128, 48, embedding_init=normal)(tokens)
        for index in range(2):
            y = jnp.pad(nn.RMSNorm()(x), [(0, 0), (3, 0), (0, 0)])
            taps = self.param(f"depthwise_{index}", nn.initializers.normal(0.5), (4, 1, 48))
            y = sum(taps[tap] * y[:, tap : tap + x.shape[1]] for tap in range(4))
            gate, value = (nn.Dense(96, False, kernel_init=normal)(y) for _ in range(2))
            x += nn.Dense(48, False, kernel_init=normal)(nn.silu(gate) * value)
        return nn.Dense(128, False, kernel_init=normal, name="lm_head")(nn.RMSNorm()(x))
