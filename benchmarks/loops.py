"""Whole `fit` and `sweep` calls, compilation included, beside hand-written loops and Keras."""

import functools
import importlib
import itertools
import os

import jax
import jax.numpy as jnp
import numpy as np
import torch

import gsgd_optax as gx
from benchmarks.fit_models import (
    LEARNING_RATE,
    compute_cnn_loss,
    compute_mlp_loss,
    make_cnn_params,
    make_data,
    make_mlp_params,
    run_optax_loop,
)
from benchmarks.timing import format_ratio, format_table, measure_seconds, publish_result
from gsgd_optax.training import compilation

SMALL_WIDTHS = 64, 32, 10
MEDIUM_WIDTHS = 64, 1024, 1024, 10
LARGE_WIDTHS = 64, 2048, 2048, 2048, 10


def time_cold_calls(calls, round_count=2):
    """The mean seconds of each call, interleaved, with nothing compiled beforehand."""

    def measure_cold(call):
        jax.clear_caches()
        compilation.clear_cache()
        return measure_seconds(call)

    return np.mean([[measure_cold(call) for call in calls] for _ in range(round_count)], 0)


def generate_indices(size, batch_size, epochs):
    rng = np.random.default_rng(0)
    for _ in range(epochs):
        yield from np.split(rng.permutation(size), range(batch_size, size, batch_size))


def train_with_fit(loss_fn, params, data, batch_size, epochs, learning_rate=LEARNING_RATE):
    optimizer = gx.adam(learning_rate)
    return gx.fit(loss_fn, params, data, optimizer, epochs=epochs, batch_size=batch_size).params


def train_with_optax(loss_fn, params, data, batch_size, epochs):
    batches = ((data[0][i], data[1][i]) for i in generate_indices(len(data[0]), batch_size, epochs))
    return run_optax_loop(loss_fn, jax.tree.map(jnp.copy, params), batches)


def train_with_torch(_, params, data, batch_size, epochs):
    layers = [(torch.nn.Linear(*layer["kernel"].shape), torch.nn.ReLU()) for layer in params]
    model = torch.nn.Sequential(*itertools.chain(*layers))[:-1]
    x, y = torch.tensor(data[0]), torch.tensor(data[1]).long()
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)
    for rows in map(torch.from_numpy, generate_indices(len(x), batch_size, epochs)):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()


def stream_with_fit(params, batches, step_count):
    stream, optimizer = itertools.cycle(batches), gx.adam(LEARNING_RATE)
    return gx.fit(compute_mlp_loss, params, stream, optimizer, steps=step_count).params


def stream_with_optax(params, batches, step_count):
    stream = itertools.islice(itertools.cycle(batches), step_count)
    return run_optax_loop(compute_mlp_loss, jax.tree.map(jnp.copy, params), stream)


def import_keras():
    os.environ["KERAS_BACKEND"] = "jax"
    return importlib.import_module("keras")


def stream_with_keras(steps_per_execution, params, batches, step_count):
    keras = import_keras()
    sizes = [layer["kernel"].shape[1] for layer in params]
    hidden = [keras.layers.Dense(size, "relu") for size in sizes[:-1]]
    model = keras.Sequential([keras.Input((64,)), *hidden, keras.layers.Dense(sizes[-1])])
    model.compile(
        keras.optimizers.Adam(LEARNING_RATE),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        steps_per_execution=steps_per_execution,
    )
    stream = (batch for batch in itertools.cycle(batches))
    model.fit(stream, steps_per_epoch=step_count, shuffle=False, verbose=0)
    return [weight.value for weight in model.weights]


def format_row(name, fit_seconds, *baseline_seconds):
    return [
        name,
        f"{fit_seconds:.2f} s",
        *(format_ratio(x / fit_seconds) for x in baseline_seconds),
    ]


def benchmark_fit():
    small = compute_mlp_loss, make_mlp_params(SMALL_WIDTHS), make_data(1797)
    medium = compute_mlp_loss, make_mlp_params(MEDIUM_WIDTHS), make_data(8192)
    cnn = compute_cnn_loss, make_cnn_params(), make_data(8192)
    train_with_torch(*small, 512, 1)  # PyTorch loads its optimizer's modules on first use.
    cases = {
        "2.4k weights, batch 32, 1,140 steps": (*small, 32, 20),
        "2.4k weights, batch 8, 45,000 steps": (*small, 8, 200),
        "1.1M weights, batch 512, 96 steps": (*medium, 512, 6),
        "CNN, batch 128, 192 steps": (*cnn, 128, 3),
    }
    rows = []
    for name, case in cases.items():
        loops = [train_with_fit, train_with_optax] + [train_with_torch] * ("CNN" not in name)
        seconds = time_cold_calls([functools.partial(loop, *case) for loop in loops])
        rows.append([*format_row(name, *seconds), "–"][:4])
    header = ["model", "`fit`", "against the optax loop", "against the PyTorch loop"]
    publish_result("fit", format_table(header, rows))


def benchmark_fit_streams():
    import_keras()
    cases = {
        "2.4k weights, batch 32, 20,000 steps": (SMALL_WIDTHS, 32, 20_000, 32),
        "2.4k weights, batch 32, 100,000 steps": (SMALL_WIDTHS, 32, 100_000, 32),
        "8.5M weights, batch 256, 50 steps": (LARGE_WIDTHS, 256, 50, 1),
        "8.5M weights, batch 256, 300 steps": (LARGE_WIDTHS, 256, 300, 1),
    }
    rows = []
    for name, (widths, batch_size, step_count, steps_per_execution) in cases.items():
        batches = list(zip(*(np.split(x, 32) for x in make_data(32 * batch_size)), strict=True))
        keras_loop = functools.partial(stream_with_keras, steps_per_execution)
        arguments = make_mlp_params(widths), batches, step_count
        loops = stream_with_fit, stream_with_optax, keras_loop
        seconds = time_cold_calls([functools.partial(loop, *arguments) for loop in loops])
        rows.append(format_row(name, *seconds))
    header = ["model", "`fit`", "against the optax loop", "against Keras 3"]
    publish_result("fit_streams", format_table(header, rows))


def benchmark_sweep():
    problem = compute_mlp_loss, make_mlp_params(SMALL_WIDTHS), make_data(1797)
    learning_rates = np.geomspace(1e-4, 1e-1, 16).tolist()

    def train_with_sweep():
        grid = {"learning_rate": learning_rates}
        return gx.sweep(*problem, gx.adam, grid, epochs=200, batch_size=32).losses

    def train_separately():
        return [train_with_fit(*problem, 32, 200, rate) for rate in learning_rates]

    row = format_row("11,400", *time_cold_calls([train_with_sweep, train_separately]))
    header = ["steps", "`sweep` of 16 learning rates", "against 16 `fit` calls"]
    publish_result("sweep", format_table(header, [row]))
