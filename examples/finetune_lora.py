"""Fine-tune the pretrained all-MiniLM-L6-v2 encoder as a text classifier, with LoRA and `auto`.

    python examples/finetune_lora.py
    python examples/finetune_lora.py --quick

It downloads the encoder (90 MB) and the 20 Newsgroups data set. With `--quick`, it uses only the
first two layers and downloads no data set. It then predicts which module of Python's standard
library a line of documentation comes from.
"""

import argparse
import pydoc
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from sklearn.datasets import fetch_20newsgroups
from tokenizers import Padding, Tokenizer, Truncation

import gsgd_optax as gx


class Config(NamedTuple):
    layer_count: int
    sequence_length: int
    batch_size: int
    step_count: int


FULL = Config(layer_count=6, sequence_length=256, batch_size=32, step_count=1500)
QUICK = Config(layer_count=2, sequence_length=16, batch_size=16, step_count=60)
MODEL_NAME = "sentence-transformers/all-MiniLM-L6-v2"
WIDTH, HEAD_COUNT, LORA_RANK, PADDING_TOKEN = 384, 12, 8, 0
Weights = dict[str, np.ndarray]
Batch = dict[str, jax.Array]


class PretrainedLinear(nnx.Module):
    def __init__(self, weights: Weights, name: str) -> None:
        self.kernel = nnx.Param(jnp.asarray(weights[f"{name}.weight"].T))
        self.bias = nnx.Param(jnp.asarray(weights[f"{name}.bias"]))

    def __call__(self, x: jax.Array) -> jax.Array:
        return x @ self.kernel + self.bias


class PretrainedNorm(nnx.Module):
    def __init__(self, weights: Weights, name: str) -> None:
        self.scale = nnx.Param(jnp.asarray(weights[f"{name}.weight"]))
        self.bias = nnx.Param(jnp.asarray(weights[f"{name}.bias"]))

    def __call__(self, x: jax.Array) -> jax.Array:
        return jax.nn.standardize(x, epsilon=1e-12) * self.scale + self.bias


class EncoderLayer(nnx.Module):
    """A BERT layer with LoRA adapters on the query and value projections."""

    def __init__(self, weights: Weights, name: str, rngs: nnx.Rngs) -> None:
        query, self.key, value = (
            PretrainedLinear(weights, f"{name}.attention.self.{projection}")
            for projection in ("query", "key", "value")
        )
        self.query = nnx.LoRA(WIDTH, LORA_RANK, WIDTH, base_module=query, rngs=rngs)
        self.value = nnx.LoRA(WIDTH, LORA_RANK, WIDTH, base_module=value, rngs=rngs)
        self.projection = PretrainedLinear(weights, f"{name}.attention.output.dense")
        self.attention_norm = PretrainedNorm(weights, f"{name}.attention.output.LayerNorm")
        self.up = PretrainedLinear(weights, f"{name}.intermediate.dense")
        self.down = PretrainedLinear(weights, f"{name}.output.dense")
        self.mlp_norm = PretrainedNorm(weights, f"{name}.output.LayerNorm")

    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        projections = self.query(x), self.key(x), self.value(x)
        heads = (y.reshape(*mask.shape, HEAD_COUNT, -1) for y in projections)
        attended = jax.nn.dot_product_attention(*heads, mask=mask[:, None, None, :])
        x = self.attention_norm(x + self.projection(attended.reshape(x.shape)))
        return self.mlp_norm(x + self.down(nnx.gelu(self.up(x), approximate=False)))


class TextClassifier(nnx.Module):
    def __init__(self, weights: Weights, layer_count: int, class_count: int) -> None:
        rngs = nnx.Rngs(0)
        self.tokens, self.positions, self.token_types = (
            nnx.Param(jnp.asarray(weights[f"embeddings.{name}_embeddings.weight"]))
            for name in ("word", "position", "token_type")
        )
        self.norm = PretrainedNorm(weights, "embeddings.LayerNorm")
        self.layers = nnx.List(
            EncoderLayer(weights, f"encoder.layer.{index}", rngs) for index in range(layer_count)
        )
        self.classifier = nnx.Linear(WIDTH, class_count, rngs=rngs)

    def encode_tokens(self, tokens: jax.Array) -> jax.Array:
        mask = tokens != PADDING_TOKEN
        x = self.norm(self.tokens[tokens] + self.positions[: tokens.shape[1]] + self.token_types[0])
        for layer in self.layers:
            x = layer(x, mask)
        return x.mean(axis=1, where=mask[..., None])

    def __call__(self, tokens: jax.Array) -> jax.Array:
        return self.classifier(self.encode_tokens(tokens))


@nnx.jit  # fit compiles the training step, but not eval_fn, which also calls this function.
def compute_loss(model: TextClassifier, batch: Batch) -> tuple[jax.Array, dict[str, jax.Array]]:
    logits = model(batch["tokens"])
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean()
    return loss, {"accuracy": jnp.mean(logits.argmax(-1) == batch["labels"])}


def load_newsgroups() -> tuple[list[str], np.ndarray]:
    posts = fetch_20newsgroups(subset="train", remove=("headers", "footers", "quotes"))
    return posts.data, posts.target


def load_documentation_lines() -> tuple[list[str], np.ndarray]:
    """Return up to 150 distinct lines of eight or more words for each module, and their labels."""
    texts = []
    for module in ("logging", "decimal", "socket", "statistics"):
        page = pydoc.render_doc(module, renderer=pydoc.plaintext)
        lines = dict.fromkeys(line.strip(" |") for line in page.splitlines())
        texts.append([line for line in lines if len(line.split()) >= 8][:150])
    labels = np.repeat(np.arange(len(texts)), [len(lines) for lines in texts])
    return [line for lines in texts for line in lines], labels


def tokenize_texts(texts: list[str], length: int) -> np.ndarray:
    tokenizer = Tokenizer.from_pretrained(MODEL_NAME).compile()
    padding = Padding(pad_id=PADDING_TOKEN, length=length)
    encodings = tokenizer.encode_batch(texts, padding=padding, truncation=Truncation(length))
    return np.array([encoding.ids for encoding in encodings], np.int32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--quick", action="store_true", help="two layers and a small local data set"
    )
    is_quick = parser.parse_args().quick
    config = QUICK if is_quick else FULL
    texts, labels = load_documentation_lines() if is_quick else load_newsgroups()
    tokens = tokenize_texts(texts, config.sequence_length)
    order = np.random.default_rng(0).permutation(len(labels))
    held_out, training = (
        {"tokens": tokens[indices], "labels": labels[indices]}
        for indices in np.split(order, [8 * config.batch_size])
    )
    weights = load_file(hf_hub_download(MODEL_NAME, "model.safetensors"))
    class_count = int(labels.max()) + 1
    model = TextClassifier(weights, config.layer_count, class_count)

    # Only the LoRA adapters and the classifier are trained. The frozen weights get no gradient and
    # no optimizer state, and are not copied.
    trainable = nnx.Any(nnx.LoRAParam, nnx.PathContains("classifier"))
    result = gx.fit(
        compute_loss,
        model,
        training,
        gx.auto(config.step_count),
        steps=config.step_count,
        batch_size=config.batch_size,
        trainable=trainable,
        has_aux=True,
        log_every=config.step_count // 12,
        eval_fn=lambda model: compute_loss(model, held_out)[1],
        eval_every=config.step_count // 3,
        best_metric="accuracy",
        best_mode="max",
    )

    adapters, frozen = nnx.state(result.best_params, trainable, ...)
    accuracy = np.nanmax(result.history["eval_accuracy"])
    print(f"Trained {optax.tree.size(adapters):,} of {optax.tree.size(model):,} weights.")
    print(f"Held-out accuracy {accuracy:.1%} at step {result.best_step}.")
    assert accuracy > 0.6
    assert result.history["loss"][-1] < np.log(class_count) / 2
    assert result.best_params.layers[0].query.lora_b[...].any(), "lora_b is still at its zero init"
    jax.tree.map(np.testing.assert_array_equal, frozen, nnx.state(model, nnx.Not(trainable)))


if __name__ == "__main__":
    main()
