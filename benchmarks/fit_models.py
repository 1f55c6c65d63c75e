"""The models, the data and the hand-written loop of the `fit` benchmarks."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

LEARNING_RATE = 1e-3


def make_data(sample_count):
    """64 features and 10 classes. Noisy labels keep the gradients far from subnormal numbers."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((sample_count, 64), np.float32)
    return x, np.argmax(x[:, :10] + rng.standard_normal((sample_count, 10)), 1).astype(np.int32)


def make_layer(rng, *shape):
    kernel = rng.standard_normal(shape, np.float32) * np.float32(np.prod(shape[:-1]) ** -0.5)
    return {"kernel": jnp.array(kernel), "bias": jnp.zeros(shape[-1])}


def make_mlp_params(widths):
    rng = np.random.default_rng(0)
    return [make_layer(rng, *shape) for shape in itertools.pairwise(widths)]


def make_cnn_params():
    rng = np.random.default_rng(0)
    return [make_layer(rng, 3, 3, 1, 32), make_layer(rng, 3, 3, 32, 32), make_layer(rng, 2048, 10)]


def compute_mlp_loss(params, batch):
    x, labels = batch
    for layer in params[:-1]:
        x = jax.nn.relu(x @ layer["kernel"] + layer["bias"])
    logits = x @ params[-1]["kernel"] + params[-1]["bias"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def compute_cnn_loss(params, batch):
    x, layout = batch[0].reshape(-1, 8, 8, 1), ("NHWC", "HWIO", "NHWC")
    for layer in params[:-1]:
        x = jax.lax.conv_general_dilated(x, layer["kernel"], (1, 1), "SAME", None, None, layout)
        x = jax.nn.relu(x + layer["bias"])
    return compute_mlp_loss(params[-1:], (x.reshape(len(x), -1), batch[1]))


def run_optax_loop(loss_fn, params, batches):
    """A jitted Adam step that donates `params` and its state, in a Python loop."""
    optimizer = optax.adam(LEARNING_RATE)

    def take_step(params, state, batch):
        loss, grads = jax.value_and_grad(loss_fn)(params, batch)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    take_step, state = jax.jit(take_step, donate_argnums=(0, 1)), optimizer.init(params)
    for batch in batches:
        params, state, _ = take_step(params, state, batch)
    return params
