"""The time from `init` to the end of the first step, on trees of many leaves."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gsgd_optax as gx
from benchmarks.timing import format_ratio, format_table, measure_seconds, publish_result

LAYER_SHAPES = ((64, 192), (64, 64), (64, 256), (256, 64))


def compute_loss(layers, x):
    """A transformer of width 64, with one block for each four layers."""

    def apply_dense(layer, x):
        return x @ layer["kernel"] + layer["bias"]

    for index in range(0, len(layers), len(LAYER_SHAPES)):
        qkv, out, up, down = layers[index : index + len(LAYER_SHAPES)]
        query, key, value = jnp.split(apply_dense(qkv, jax.nn.standardize(x)), 3, -1)
        x += apply_dense(out, jax.nn.softmax(query @ key.T) @ value)
        x += apply_dense(down, jax.nn.gelu(apply_dense(up, jax.nn.standardize(x))))
    return jnp.mean(x**2)


def measure_first_step(optimizer, params, compute_grads, inputs):
    @jax.jit
    def take_step(params, state, inputs):
        updates, state = optimizer.update(compute_grads(params, inputs), state, params)
        return optax.apply_updates(params, updates), state

    jax.clear_caches()
    return measure_seconds(lambda: take_step(params, optimizer.init(params), inputs))


def benchmark_first_step(leaf_counts=(40, 304, 1000)):
    rows, rng = [], np.random.default_rng(0)
    optimizers = optax.adamw(1e-3), gx.auto(1000)
    for leaf_count in leaf_counts:
        shapes = (LAYER_SHAPES * leaf_count)[: leaf_count // 2]
        kernels = [rng.standard_normal(shape, np.float32) for shape in shapes]
        params = jax.device_put([{"kernel": kernel, "bias": kernel[0]} for kernel in kernels])
        steps = {
            "optimizer alone": (lambda _, grads: grads, params),
            "with the model": (jax.grad(compute_loss), kernels[1]),
        }
        for name, step in steps.items():
            baseline, seconds = (measure_first_step(x, params, *step) for x in optimizers)
            ratio = format_ratio(seconds / baseline)
            rows.append([leaf_count, name, f"{baseline:.1f} s", f"{seconds:.1f} s", ratio])
    header = ["leaves", "step", "`optax.adamw`", "`auto`", "`auto` over AdamW"]
    publish_result("first step", format_table(header, rows))
