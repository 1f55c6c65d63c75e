"""The peak memory of `fit`, each case in a process of its own."""

import itertools
import resource
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import psutil

import gsgd_optax as gx
from benchmarks.fit_models import (
    LEARNING_RATE,
    compute_mlp_loss,
    make_data,
    make_mlp_params,
    run_optax_loop,
)
from benchmarks.timing import format_ratio, format_table, publish_result

WIDTHS = 64, *[2048] * 13, 10


def train_large_model(loop, keeps_params, step_count):
    """Return the peak memory as a multiple of the weights' size, the weights included."""
    batch = make_data(32)

    def train(params):
        if loop == "optax":
            params = jax.tree.map(jnp.copy, params) if keeps_params else params
            return run_optax_loop(compute_mlp_loss, params, [batch] * step_count)
        data = itertools.repeat(batch) if loop == "stream" else make_data(64)
        options = (
            {"steps": step_count}
            if loop == "stream"
            else {"epochs": step_count // 2, "batch_size": 32}
        )
        optimizer = gx.adam(LEARNING_RATE)
        return gx.fit(
            compute_mlp_loss, params, data, optimizer, donate=not keeps_params, **options
        ).params

    train(make_mlp_params((64, *[16] * 13, 10)))  # Loads the compiler.
    baseline = psutil.Process().memory_info().rss
    params = make_mlp_params(WIDTHS)
    weight_bytes = sum(x.nbytes for x in jax.tree.leaves(params))
    jax.block_until_ready(train(params))
    return (get_peak_bytes() - baseline) / weight_bytes


def train_long_stream(step_count):
    """Return the process's peak memory in MiB, for new batches and a history row every 10 steps."""
    x, y = make_data(32)
    batches = ((x + np.float32(0), y) for _ in itertools.count())
    params, optimizer = make_mlp_params((64, 32, 10)), gx.adam(LEARNING_RATE)
    gx.fit(compute_mlp_loss, params, batches, optimizer, steps=step_count, log_every=10)
    return get_peak_bytes() / 2**20


def get_peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def run_in_process(function, *arguments):
    program = f"from {__name__} import {function.__name__} as f; print(f(*{arguments}))"
    return float(subprocess.check_output([sys.executable, "-c", program]))


def benchmark_fit_memory():
    rows = []
    for keeps_params, name in ((False, "donated"), (True, "kept by the caller")):
        baseline, *peaks = (
            run_in_process(train_large_model, loop, keeps_params, 4)
            for loop in ("optax", "arrays", "stream")
        )
        cells = (f"{peak:.2f}x ({peak / baseline - 1:+.0%})" for peak in peaks)
        rows.append([name, format_ratio(baseline), *cells])
    table = format_table(
        ["initial weights", "optax loop", "`fit` on arrays", "`fit` on a stream"], rows
    )
    short, long = (run_in_process(train_long_stream, count) for count in (20_000, 200_000))
    text = (
        f"With 2.4k weights and a history row every 10 steps, the process peaks at {short:.0f} MiB "
        f"after 20,000 steps and at {long:.0f} MiB after 200,000."
    )
    publish_result("fit_memory", f"{table}\n\n{text}")
