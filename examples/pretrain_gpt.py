"""Pretrain a byte-level GPT with `auto`: a Grain stream, sharded bfloat16 weights and checkpoints.

    python examples/pretrain_gpt.py --text corpus.txt --checkpoint-directory runs/gpt
    python examples/pretrain_gpt.py --quick --mesh 2 2

Run the same command again to resume. Without `--text` it trains on Python's standard library.
"""

import argparse
import functools
import math
import sysconfig
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import gsgd_optax as gx


class Config(NamedTuple):
    width: int
    layer_count: int
    sequence_length: int
    batch_size: int
    step_count: int


FULL = Config(width=512, layer_count=8, sequence_length=512, batch_size=64, step_count=2000)
QUICK = Config(width=64, layer_count=1, sequence_length=32, batch_size=16, step_count=100)
VOCABULARY_SIZE = 256
HEAD_SIZE = 32
DTYPE = jnp.bfloat16
# Every matrix is sharded over both mesh axes, and the optimizer's state follows the weights.
COLUMN_PARALLEL, ROW_PARALLEL = ("data", "model"), ("model", "data")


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
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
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


@nnx.jit  # fit compiles the training step, but calls eval_fn as it is.
def compute_loss(model: GPT, sequences: jax.Array) -> jax.Array:
    tokens = sequences.astype(jnp.int32)
    logits = model(tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def load_sequences(paths: Sequence[Path], length: int) -> np.ndarray:
    """Return the files' bytes as shuffled rows of `length` tokens."""
    tokens = np.frombuffer(b"".join(path.read_bytes() for path in paths), np.uint8)
    rows = tokens[: len(tokens) // length * length].reshape(-1, length)
    return np.random.default_rng(0).permutation(rows)


def print_metrics(step: int, metrics: dict[str, float]) -> None:
    print(f"step {step}:", ", ".join(f"{name} {value:.3g}" for name, value in metrics.items()))


def train_model(
    model: GPT,
    mesh: jax.sharding.Mesh,
    config: Config,
    sequences: np.ndarray,
    directory: str | None,
    callback: Callable,
) -> gx.FitResult:
    """Start a run, or resume the one in `directory`."""
    held_out, training = np.split(sequences, [4 * config.batch_size])
    stream = grain.MapDataset.source(training).shuffle(seed=0).repeat().batch(config.batch_size)
    return gx.fit(
        compute_loss,
        model,
        stream,
        gx.auto(config.step_count),
        steps=config.step_count,
        mesh=mesh,
        eval_fn=lambda model: {"loss": compute_loss(model, held_out)},
        eval_every=config.step_count // 5,
        log_every=config.step_count // 10,
        callbacks=[callback],
        checkpoint_dir=directory,
    )


def train_with_restart(train: Callable[..., gx.FitResult], stop_step: int) -> gx.FitResult:
    """Stop at `stop_step`, resume from the checkpoint, and compare with an uninterrupted run."""
    resumed_steps = []
    with tempfile.TemporaryDirectory() as directory:
        train(directory, lambda step, _: step >= stop_step)
        result = train(directory, lambda step, _: resumed_steps.append(step))
    expected = train(None, print_metrics)
    assert min(resumed_steps) > stop_step, f"the run restarted, and logged {resumed_steps}"
    jax.tree.map(np.testing.assert_array_equal, result.params, expected.params)
    print(f"Resumed from step {stop_step} to the same weights as the uninterrupted run.")
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="a small model on CPU devices")
    parser.add_argument("--mesh", type=int, nargs=2, metavar=("DATA", "MODEL"), help="axis sizes")
    parser.add_argument("--text", type=Path, nargs="+", help="the files to train on")
    parser.add_argument("--checkpoint-directory", default="runs/gpt", help="unused with --quick")
    arguments = parser.parse_args()
    config = QUICK if arguments.quick else FULL
    if arguments.quick:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", math.prod(arguments.mesh or [1]))
    paths = arguments.text or sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    sequences = load_sequences(paths, config.sequence_length + 1)

    mesh_shape = arguments.mesh or (jax.device_count(), 1)
    mesh = jax.make_mesh(mesh_shape, ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)
    with jax.set_mesh(mesh):
        model = nnx.jit(lambda: GPT(config, nnx.Rngs(0)))()
    train = functools.partial(train_model, model, mesh, config, sequences)
    if arguments.quick:
        result = train_with_restart(train, stop_step=config.step_count // 2)
    else:
        result = train(arguments.checkpoint_directory, print_metrics)

    # A model that ignores the context cannot do better than the entropy of the byte frequencies.
    entropy = jax.scipy.special.entr(np.bincount(sequences.ravel()) / sequences.size).sum()
    held_out_loss = result.history["eval_loss"][-1]
    print(f"Held-out loss {held_out_loss:.3f}, against a unigram entropy of {entropy:.3f}.")
    assert held_out_loss < 0.9 * entropy
    kernel = result.params.lm_head.kernel[...]
    assert kernel.dtype == DTYPE
    assert kernel.addressable_data(0).size == kernel.size // mesh.size


if __name__ == "__main__":
    main()
