"""MLPs, CNNs and embedding models of under two million weights."""

import itertools
from collections.abc import Callable

import jax.numpy as jnp
from flax import linen as nn


class MLP(nn.Module):
    widths: tuple[int, ...]
    activation: Callable = nn.relu

    @nn.compact
    def __call__(self, x):
        for width in self.widths[:-1]:
            x = self.activation(nn.Dense(width)(x))
        return nn.Dense(self.widths[-1])(x)


class Conv(nn.Module):
    """`nn.Conv` as one matrix product, because XLA's convolution is slow in `scan` and `vmap`."""

    features: int
    window: tuple[int, ...]
    stride: int = 1

    @nn.compact
    def __call__(self, x):
        shape = (*self.window, x.shape[-1], self.features)
        kernel = self.param("kernel", nn.initializers.lecun_normal(), shape)
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        padded = jnp.pad(x, [(0, 0), *((size // 2,) * 2 for size in self.window), (0, 0)])
        slices = [
            [slice(offset, offset + length, self.stride) for offset in range(size)]
            for size, length in zip(self.window, x.shape[1:-1], strict=True)
        ]
        patches = jnp.concatenate([padded[:, *tap] for tap in itertools.product(*slices)], -1)
        return patches @ kernel.reshape(-1, self.features) + bias


class SequenceCNN(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = x[..., None]
        for size in (5, 3, 3):
            x = nn.relu(Conv(32, (size,), stride=2)(x))
        return nn.Dense(10)(x.reshape(len(x), -1))


class ImageCNN(nn.Module):
    @nn.compact
    def __call__(self, x):
        for features in (32, 64):
            x = nn.relu(nn.LayerNorm()(Conv(features, (3, 3), stride=2)(x)))
            x += nn.relu(nn.LayerNorm()(Conv(features, (3, 3))(x)))
        return nn.Dense(10)(x.mean((1, 2)))


class Denoiser(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(2):
            x = nn.relu(Conv(24, (3, 3))(x))
        return Conv(3, (3, 3))(x)


class CharacterMLP(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(128, 16)(tokens).reshape(len(tokens), -1)
        x = nn.tanh(nn.Dense(192)(x))
        return nn.Dense(128)(x)


class MatrixFactorization(nn.Module):
    @nn.compact
    def __call__(self, pairs):
        return jnp.sum(nn.Embed(2000, 16)(pairs[:, 0]) * nn.Embed(1000, 16)(pairs[:, 1]), -1)
