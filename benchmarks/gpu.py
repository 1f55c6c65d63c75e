"""Step time, compile time and peak memory on a GPU, beside optax and PyTorch.

Each case has a process of its own. A tree's cases compile side by side, and are then timed one at
a time. `rollfast`, `flashoptim` and `flashoptim-jax` join the tables if they are installed.
"""

import math
import os
import signal
import sys
import time
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import optax

import gsgd_optax as gx
from benchmarks import runners
from benchmarks.job_pool import lock_device, run_jobs
from benchmarks.runners import LEARNING_RATE
from benchmarks.timing import describe_hardware, format_table, publish_result, time_interleaved

TIMEOUT, MAX_COMPILE_TIMEOUT = 450, 120  # In seconds, for the whole section and for one case.
STEP_COUNT = 10  # In one timed call, so that it includes a refresh of every basis.
TREES = {
    "GPT-2 small, 124M": runners.get_gpt_shapes(12, 768),
    "GPT, 1.0B": runners.get_gpt_shapes(18, 2048, has_biases=False),
    "ResNet-50, 26M": runners.get_resnet50_shapes(),
}
QUICK_TREES = {"one layer": {"dense": {"kernel": (64, 96), "bias": (96,)}}}
QUICK_CASES = "`optax.contrib.muon`", "`gx.adamw`, bfloat16, int8 state", "PyTorch AdamW, fused"


def is_hidden_kernel(keys):
    """Whether `gx.muon` orthogonalizes the leaf, so that its peers do the same work."""
    return keys[-1].key == "kernel" and keys[0].key != "head"


def get_muon_dimension_numbers(params):
    def get_entry(keys, x):
        axes = tuple(range(x.ndim - 1)), x.ndim - 1
        return optax.contrib.MuonDimensionNumbers(*axes) if is_hidden_kernel(keys) else None

    return jax.tree.map_with_path(get_entry, params)


def get_jax_cases():
    """name -> (optimizer, dtype of weights and gradients)."""
    make_adamw = partial(gx.adamw, LEARNING_RATE)
    optax_muon = optax.contrib.muon(
        LEARNING_RATE, muon_weight_dimension_numbers=get_muon_dimension_numbers
    )
    cases = {
        "`gx.adamw`": (make_adamw(), "float32"),
        "`gx.adamw`, bfloat16": (make_adamw(state_dtype="bfloat16"), "bfloat16"),
        "`gx.adamw`, bfloat16, int8 state": (make_adamw(state_dtype="int8"), "bfloat16"),
        "`optax.contrib.muon`": (optax_muon, "float32"),
        "`gx.muon`": (gx.muon(LEARNING_RATE), "float32"),
        "`gx.auto`": (gx.auto(10_000), "float32"),
        "`gx.soap`": (gx.soap(LEARNING_RATE), "float32"),
        "`gx.shampoo`": (gx.shampoo(LEARNING_RATE), "float32"),
    }
    if find_spec("flashoptim_jax"):
        optimizer = import_module("flashoptim_jax").flash_adamw(LEARNING_RATE)
        cases["FlashOptim, JAX"] = optimizer, "bfloat16"
    if find_spec("rollfast"):
        cases["`rollfast.adamw`"] = import_module("rollfast").adamw(LEARNING_RATE), "float32"
    return cases


def get_torch_cases():
    """name -> (module, optimizer class, its options, dtype)."""
    cases = {
        "PyTorch AdamW, fused": ("torch.optim", "AdamW", {"fused": True}, "float32"),
        "PyTorch Muon, matrices only": ("torch.optim", "Muon", {}, "float32"),
        "FlashOptim, PyTorch": ("flashoptim", "FlashAdamW", {}, "bfloat16"),
    }
    return {name: case for name, case in cases.items() if find_spec(case[0].partition(".")[0])}


def compile_jax_case(optimizer, dtype, shapes):
    """A function that allocates the runner, the seconds to compile its step, and its peak bytes."""
    params = runners.make_abstract_tree(shapes, dtype)
    state, start = jax.eval_shape(optimizer.init, params), time.perf_counter()
    # FlashOptim is not an optax transformation, and has a `step` of its own.
    step = getattr(optimizer, "step", partial(runners.apply_step, optimizer))
    step = jax.jit(step, donate_argnums=(0, 1)).lower(params, state, params).compile()
    compile_seconds = time.perf_counter() - start

    def make_arguments():
        def make_tree(seed):  # Leaves of one shape have equal values, and share their kernels.
            key = jax.random.key(seed, impl="rbg")
            values = {x.shape: x for x in jax.tree.leaves(params)}
            values = {shape: 0.02 * jax.random.normal(key, shape, dtype) for shape in values}
            return jax.tree.map(lambda x: jnp.copy(values[x.shape]), params)

        weights = make_tree(0)
        return (weights, optimizer.init(weights)), make_tree(1)

    allocate_arguments = jax.jit(make_arguments).lower().compile()
    return (
        lambda: runners.StepRunner(step, *allocate_arguments()),
        compile_seconds,
        runners.get_peak_bytes(step),
    )


def import_torch_case(module_name, class_name, options, dtype, shapes):
    """A function that allocates the runner. PyTorch compiles nothing."""
    leaves = jax.tree.leaves_with_path(shapes, is_leaf=runners.is_shape)
    sizes = [shape for _, shape in leaves]
    if class_name == "Muon":
        sizes = [(x[-1], math.prod(x[:-1])) for keys, x in leaves if is_hidden_kernel(keys)]
    make_optimizer = partial(getattr(import_module(module_name), class_name), **options)
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    return partial(runners.make_torch_runner, make_optimizer, sizes, dtype, device)


def measure_case(name, shapes, compile_timeout):
    """The cells of one row. Times are interleaved with those of `optax.adamw`."""
    is_torch = name in get_torch_cases()
    with lock_device(is_shared=True):
        signal.alarm(compile_timeout)  # It ends the process, which no exception can do inside XLA.
        make_baseline, baseline_compile_seconds, _ = compile_jax_case(
            optax.adamw(LEARNING_RATE), "float32", shapes
        )
        if is_torch:
            make_runner = import_torch_case(*get_torch_cases()[name], shapes)
        else:
            make_runner, compile_seconds, peak_bytes = compile_jax_case(
                *get_jax_cases()[name], shapes
            )
        signal.alarm(0)
    with lock_device():
        steps = {
            index: lambda call_count, run=run: run(STEP_COUNT * call_count)
            for index, run in enumerate((make_runner(), make_baseline()))
        }
        seconds, baseline_seconds = time_interleaved(steps, 3, 0.1).values()
    if is_torch:
        peak_bytes = sys.modules["torch"].cuda.max_memory_allocated()
    weight_count = optax.tree.size(runners.make_abstract_tree(shapes, "float32"))
    return [
        f"{seconds / STEP_COUNT * 1e3:.2f} ms",
        f"{seconds / baseline_seconds:.2f}",
        "–" if is_torch else f"{compile_seconds:.0f} s",
        "–" if is_torch else f"{compile_seconds / baseline_compile_seconds:.1f}",
        f"{peak_bytes / weight_count:.1f}",
    ]


def benchmark_gpu(is_quick=False):
    """With `is_quick`, time a few cases on one small layer, on any backend, and publish nothing."""
    if jax.default_backend() != "gpu" and not is_quick:
        sys.exit("JAX has no GPU. Pass --quick to try this section on the CPU.")
    names = QUICK_CASES if is_quick else [*get_jax_cases(), *get_torch_cases()]
    header = "step", "over AdamW's", "compile", "over AdamW's", "peak bytes a weight"
    deadline, tables, failure_count = time.monotonic() + TIMEOUT, {}, 0
    for tree_name, shapes in (QUICK_TREES if is_quick else TREES).items():
        timeout = max(deadline - time.monotonic(), 0)
        # A slow compilation must leave time for the other cases, which wait for it.
        compile_timeout = min(math.ceil(0.6 * timeout), MAX_COMPILE_TIMEOUT)
        jobs, rows = [partial(measure_case, name, shapes, compile_timeout) for name in names], {}
        for job, cells in run_jobs(jobs, os.cpu_count(), timeout):
            if isinstance(cells, str):
                print(f"{job.args[0]} failed on {tree_name}: {cells}", file=sys.stderr)
                cells, failure_count = ["failed", "", "", "", ""], failure_count + 1
            rows[job.args[0]] = cells
            print(tree_name, job.args[0], *cells, sep=" | ", flush=True)
            sorted_rows = [[name, *rows[name]] for name in names if name in rows]
            tables[tree_name] = format_table([tree_name, *header], sorted_rows)
            if not is_quick:
                text = "\n\n".join([describe_hardware(), *tables.values()])
                publish_result("gpu", text, is_printed=False)
    if failure_count:
        sys.exit(f"{failure_count} cases failed.")
