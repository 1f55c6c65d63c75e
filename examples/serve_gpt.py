"""Generate text from a checkpoint of `pretrain_gpt.py`, with `load_params`.

    python examples/serve_gpt.py --checkpoint-directory runs/gpt --prompt "def main("
    python examples/serve_gpt.py --checkpoint-directory runs/quick --quick --verify

It needs no optimizer and no training data, and its mesh may differ from that of the training run.
It reads the latest checkpoint, so the run may still be training.
"""

import argparse
import math

import fsspec
import jax
import numpy as np
from flax import nnx
from gpt_model import (
    BOUNDARY_TOKEN,
    DEFAULT_CHECKPOINT_DIRECTORY,
    EVALUATION_FILE_NAME,
    FULL_MODEL,
    GPT,
    QUICK_MODEL,
    ModelConfig,
    compute_loss,
    make_mesh,
)

import gsgd_optax as gx

# On another mesh, bfloat16 activations are summed in another order and round differently.
LOSS_TOLERANCE = 5e-3


def load_model(directory: str, config: ModelConfig, mesh: jax.sharding.Mesh) -> GPT:
    with jax.set_mesh(mesh):
        # The abstract model has shapes, dtypes and shardings, but allocates no weights.
        return gx.load_params(directory, nnx.eval_shape(lambda: GPT(config, nnx.Rngs(0))))


def verify_model(model: GPT, directory: str) -> None:
    """Assert that `model` has the held-out loss that training reported at its last step."""
    with fsspec.open(f"{directory}/{EVALUATION_FILE_NAME}") as file:
        batch = dict(np.load(file))
    expected_loss = batch.pop("loss")
    loss = float(compute_loss(model, batch))
    print(f"The held-out loss is {loss:.4f}, and training reported {expected_loss:.4f}.")
    np.testing.assert_allclose(loss, expected_loss, rtol=0, atol=LOSS_TOLERANCE)


@nnx.jit
def predict_logits(model: GPT, tokens: jax.Array, index: int) -> jax.Array:
    """Return the logits of the token that follows `tokens[index]`."""
    return model(tokens[None])[0, index]


def generate_text(model: GPT, prompt: str, token_count: int, temperature: float, seed: int) -> str:
    """Continue `prompt` to the end of the document, or by at most `token_count` bytes."""
    rng = np.random.default_rng(seed)
    sequence_length = model.positions.num_embeddings
    tokens = [BOUNDARY_TOKEN, *prompt.encode()]
    for _ in range(token_count):
        # There is no key-value cache. The context is padded so that the model is compiled once.
        context = np.array(tokens[-sequence_length:], np.int32)
        padded_context = np.pad(context, (0, sequence_length - len(context)))
        logits = np.asarray(predict_logits(model, padded_context, len(context) - 1))
        # With Gumbel noise, the argmax is a sample from softmax(logits / temperature).
        token = np.argmax(logits + temperature * rng.gumbel(size=logits.shape))
        if token == BOUNDARY_TOKEN:
            break
        tokens.append(int(token))
    return bytes(tokens[1:]).decode(errors="replace")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--checkpoint-directory", default=DEFAULT_CHECKPOINT_DIRECTORY)
    parser.add_argument("--quick", action="store_true", help="the run was trained with --quick")
    parser.add_argument("--mesh", type=int, nargs=2, metavar=("DATA", "MODEL"), help="axis sizes")
    parser.add_argument("--verify", action="store_true", help="check a finished run's loss")
    parser.add_argument("--prompt", default="def ", help="the text to continue")
    parser.add_argument("--token-count", type=int, default=200, help="maximum bytes to generate")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 for greedy decoding")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    config = QUICK_MODEL if arguments.quick else FULL_MODEL
    if arguments.quick:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", math.prod(arguments.mesh or (1, 1)))

    model = load_model(arguments.checkpoint_directory, config, make_mesh(arguments.mesh))
    if arguments.verify:
        verify_model(model, arguments.checkpoint_directory)
    options = arguments.token_count, arguments.temperature, arguments.seed
    print(generate_text(model, arguments.prompt, *options))


if __name__ == "__main__":
    main()
