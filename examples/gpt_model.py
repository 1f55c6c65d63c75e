"""The byte-level GPT that `pretrain_gpt.py` trains and `serve_gpt.py` serves."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx


class ModelConfig(NamedTuple):
    width: int
    layer_count: int
    sequence_length: int


FULL_MODEL = ModelConfig(width=512, layer_count=8, sequence_length=512)
QUICK_MODEL = ModelConfig(width=64, layer_count=1, sequence_length=48)
VOCABULARY_SIZE = 256
BOUNDARY_TOKEN = 0  # The NUL byte starts and ends every document.
HEAD_SIZE = 32
DTYPE = jnp.bfloat16
# Every matrix is sharded over both mesh axes, and the optimizer's state follows the weights.
COLUMN_PARALLEL, ROW_PARALLEL = ("data", "model"), ("model", "data")
DEFAULT_CHECKPOINT_DIRECTORY = "runs/gpt"
# Training writes a held-out batch and its loss to this file, beside the checkpoints.
EVALUATION_FILE_NAME = "evaluation.npz"
Batch = dict[str, jax.typing.ArrayLike]


def make_mesh(shape: Sequence[int] | None) -> jax.sharding.Mesh:
    """Return a (data, model) mesh. By default, 4, 6, 8, ... devices get a model axis of size 2."""
    if shape is None:
        device_count = jax.device_count()
        model_axis_size = 2 if device_count >= 4 and device_count % 2 == 0 else 1
        shape = device_count // model_axis_size, model_axis_size
    return jax.make_mesh(shape, ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)


def make_initializer(spec: tuple[str, str]) -> Callable:
    return nnx.with_partitioning(nnx.initializers.normal(0.02), spec)


def make_linear(fan_in: int, fan_out: int, spec: tuple[str, str], rngs: nnx.Rngs) -> nnx.Linear:
    options = {"kernel_init": make_initializer(spec), "param_dtype": DTYPE, "rngs": rngs}
    return nnx.Linear(fan_in, fan_out, use_bias=False, **options)


class TransformerLayer(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.attention_norm = nnx.RMSNorm(width, param_dtype=DTYPE, rngs=rngs)
        self.qkv = make_linear(width, 3 * width, COLUMN_PARALLEL, rngs)
        self.projection = make_linear(width, width, ROW_PARALLEL, rngs)
        self.mlp_norm = nnx.RMSNorm(width, param_dtype=DTYPE, rngs=rngs)
        self.up = make_linear(width, 4 * width, COLUMN_PARALLEL, rngs)
        self.down = make_linear(4 * width, width, ROW_PARALLEL, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        heads = self.qkv(self.attention_norm(x)).reshape(*x.shape[:2], -1, HEAD_SIZE)
        attended = jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=2), is_causal=True)
        x += self.projection(attended.reshape(x.shape))
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x))))


class GPT(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        initializer = make_initializer(ROW_PARALLEL)
        options = {"embedding_init": initializer, "param_dtype": DTYPE, "rngs": rngs}
        self.tokens = nnx.Embed(VOCABULARY_SIZE, config.width, **options)
        self.positions = nnx.Embed(config.sequence_length, config.width, **options)
        self.layers = nnx.Sequential(
            *(TransformerLayer(config.width, rngs) for _ in range(config.layer_count))
        )
        self.norm = nnx.RMSNorm(config.width, param_dtype=DTYPE, rngs=rngs)
        self.lm_head = make_linear(config.width, VOCABULARY_SIZE, COLUMN_PARALLEL, rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.tokens(tokens) + self.positions(jnp.arange(tokens.shape[1]))
        return self.lm_head(self.norm(self.layers(x))).astype(jnp.float32)


def count_tokens(batch: Batch) -> jax.Array:
    """Return the number of targets in `batch` that are not padding."""
    return batch["mask"].sum()


@nnx.jit  # fit compiles the training step, but not eval_fn, which also calls this function.
def compute_loss(model: GPT, batch: Batch) -> jax.Array:
    """Return the mean cross-entropy of the targets that are not padding."""
    # Attention needs no padding mask, because it is causal and the padding comes last.
    logits = model(batch["tokens"][:, :-1])
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["tokens"][:, 1:])
    return jnp.sum(losses, where=batch["mask"]) / count_tokens(batch)
