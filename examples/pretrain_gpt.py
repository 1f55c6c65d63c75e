"""Pretrain a byte-level GPT with `auto`, on a two-axis mesh and a stream of padded documents.

    python examples/pretrain_gpt.py --text corpus.txt --checkpoint-directory runs/gpt
    python examples/pretrain_gpt.py --quick

After an interruption, run the same command again to resume. Without `--text`, it trains on Python's
standard library. The model is in `gpt_model.py`, and `serve_gpt.py` generates text from the result.
"""

import argparse
import functools
import math
import sysconfig
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import fsspec
import grain
import jax
import numpy as np
from flax import nnx
from gpt_model import (
    BOUNDARY_TOKEN,
    DEFAULT_CHECKPOINT_DIRECTORY,
    DTYPE,
    EVALUATION_FILE_NAME,
    FULL_MODEL,
    GPT,
    QUICK_MODEL,
    Batch,
    compute_loss,
    count_tokens,
    make_mesh,
)

import gsgd_optax as gx


class TrainingConfig(NamedTuple):
    document_separator: bytes
    batch_size: int
    accumulation_steps: int
    step_count: int


# A document is a paragraph in the full run and a line in the quick run, whose sequences are short.
FULL_TRAINING = TrainingConfig(b"\n\n", batch_size=32, accumulation_steps=2, step_count=2000)
QUICK_TRAINING = TrainingConfig(b"\n", batch_size=8, accumulation_steps=2, step_count=40)
HELD_OUT_SEQUENCE_COUNT = 64


def load_sequences(paths: Sequence[Path], separator: bytes, target_count: int) -> list[bytes]:
    """Return the files' shuffled documents, cut into sequences of up to `target_count` targets."""
    documents = [part for path in paths for part in path.read_bytes().split(separator) if part]
    np.random.default_rng(0).shuffle(documents)
    boundary = bytes([BOUNDARY_TOKEN])
    # Consecutive sequences overlap by one token, because a sequence's first token is not a target.
    return [
        document[start : start + target_count + 1]
        for document in (boundary + document + boundary for document in documents)
        for start in range(0, len(document) - 1, target_count)
    ]


def pad_sequence(sequence: bytes, target_count: int) -> Batch:
    """Pad every sequence to one length, so that the training step is compiled only once."""
    tokens = np.zeros(target_count + 1, np.int32)
    tokens[: len(sequence)] = np.frombuffer(sequence, np.uint8)
    return {"tokens": tokens, "mask": np.arange(target_count) < len(sequence) - 1}


def compute_unigram_entropy(sequences: list[bytes]) -> float:
    """Return the lowest loss on `sequences` of any model that ignores the context."""
    targets = np.frombuffer(b"".join(sequence[1:] for sequence in sequences), np.uint8)
    frequencies = np.unique(targets, return_counts=True)[1] / len(targets)
    return -np.sum(frequencies * np.log(frequencies))


def print_metrics(step: int, metrics: dict[str, float]) -> None:
    print(f"step {step}:", ", ".join(f"{name} {value:.3g}" for name, value in metrics.items()))


def verify_resume(train: Callable[..., gx.FitResult], expected: gx.FitResult) -> None:
    """Stop a second run halfway, resume it from its checkpoint, and compare it with `expected`."""
    stop_step, resumed_steps = expected.steps // 2, []
    with tempfile.TemporaryDirectory() as directory:
        train(checkpoint_dir=directory, callbacks=[lambda step, _: step >= stop_step])
        result = train(
            checkpoint_dir=directory, callbacks=[lambda step, _: resumed_steps.append(step)]
        )
    assert min(resumed_steps) > stop_step, f"the run restarted, and logged steps {resumed_steps}"
    jax.tree.map(np.testing.assert_array_equal, result.params, expected.params)
    print(f"Resumed from step {stop_step} to the same weights as the uninterrupted run.")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="a small model on simulated devices")
    parser.add_argument("--mesh", type=int, nargs=2, metavar=("DATA", "MODEL"), help="axis sizes")
    parser.add_argument("--text", type=Path, nargs="+", help="the files to train on")
    parser.add_argument(
        "--checkpoint-directory",
        help=f"by default {DEFAULT_CHECKPOINT_DIRECTORY}, or none with --quick",
    )
    arguments = parser.parse_args()
    if arguments.checkpoint_directory is None and not arguments.quick:
        arguments.checkpoint_directory = DEFAULT_CHECKPOINT_DIRECTORY
    return arguments


def main() -> None:
    arguments = parse_arguments()
    model_config, config = FULL_MODEL, FULL_TRAINING
    if arguments.quick:
        model_config, config = QUICK_MODEL, QUICK_TRAINING
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", math.prod(arguments.mesh or (2, 2)))

    paths = arguments.text or sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    sequences = load_sequences(paths, config.document_separator, model_config.sequence_length)
    if len(sequences) <= HELD_OUT_SEQUENCE_COUNT:
        raise SystemExit(
            f"--text has {len(sequences)} sequences, and {HELD_OUT_SEQUENCE_COUNT} are held out. "
            "Pass more text."
        )
    dataset = grain.MapDataset.source(sequences).map(
        functools.partial(pad_sequence, target_count=model_config.sequence_length)
    )
    held_out = dataset.batch(HELD_OUT_SEQUENCE_COUNT)[0]
    # A checkpoint stores the position in a Grain stream, so a resumed run reads the same batches.
    stream = dataset[HELD_OUT_SEQUENCE_COUNT:].shuffle(seed=0).repeat().batch(config.batch_size)

    mesh = make_mesh(arguments.mesh)
    print(f"Mesh: {dict(mesh.shape)}. Padding: {1 - held_out['mask'].mean():.0%} of the targets.")
    with jax.set_mesh(mesh):  # Under jit, each device creates only its own shard of the weights.
        model = nnx.jit(lambda: GPT(model_config, nnx.Rngs(0)))()

    # The trace finds the embeddings, the output layer, and the three matrices in each qkv kernel.
    roles = gx.trace_roles(compute_loss, model, held_out)
    gx.describe_params(model, roles)

    train = functools.partial(
        gx.fit,
        compute_loss,
        model,
        stream,
        gx.auto(config.step_count, roles=roles),
        steps=config.step_count,
        accumulation_steps=config.accumulation_steps,
        # Batches differ in their number of tokens. This weight makes every token count equally.
        batch_weight=count_tokens,
        mesh=mesh,
        log_every=config.step_count // 10,
        eval_fn=lambda model: {"loss": compute_loss(model, held_out)},
        eval_every=config.step_count // 5,
    )
    # This call starts a run, or resumes the one in the directory.
    result = train(checkpoint_dir=arguments.checkpoint_directory, callbacks=[print_metrics])

    held_out_loss = result.history["eval_loss"][-1]
    if arguments.checkpoint_directory:
        with fsspec.open(f"{arguments.checkpoint_directory}/{EVALUATION_FILE_NAME}", "wb") as file:
            np.savez(file, loss=held_out_loss, **held_out)
    entropy = compute_unigram_entropy(sequences[:HELD_OUT_SEQUENCE_COUNT])
    print(f"The held-out loss is {held_out_loss:.4f}, and the unigram entropy is {entropy:.4f}.")
    assert held_out_loss < 0.9 * entropy
    kernel = result.params.lm_head.kernel[...]
    assert kernel.dtype == DTYPE
    assert kernel.addressable_data(0).size == kernel.size // mesh.size
    if arguments.quick:
        verify_resume(train, expected=result)


if __name__ == "__main__":
    main()
