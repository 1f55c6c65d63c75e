"""Step time, compile time and peak memory on a GPU. Without one, kernels and bytes for an H100.

PyTorch shares the GPU, so set XLA_PYTHON_CLIENT_PREALLOCATE=false. `rollfast`, `flashoptim` and
`flashoptim-jax` join the tables if they are installed.
"""

import functools
import gc
import math
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import optax

import gsgd_optax as gx
from benchmarks import runners, traffic
from benchmarks.cost_model import estimate_cost
from benchmarks.runners import LEARNING_RATE
from benchmarks.steps import PAIRS
from benchmarks.timing import (
    describe_hardware,
    format_ratio,
    format_table,
    publish_result,
    time_interleaved,
)

TREES = {
    "GPT-2 small, 124M": runners.get_gpt_shapes(12, 768),
    "GPT, 1.0B": runners.get_gpt_shapes(18, 2048, has_biases=False),
    "ResNet-50, 26M": runners.get_resnet50_shapes(),
}
ADAMW_BASELINE, MUON_BASELINE = "`optax.adamw`", "`optax.contrib.muon`"


def get_muon_dimension_numbers(params):
    """The matrices that `gx.muon` orthogonalizes, so that optax's version does the same work."""

    def get_entry(keys, x):
        if keys[-1].key != "kernel" or keys[0].key == "head":
            return None
        return optax.contrib.MuonDimensionNumbers(tuple(range(x.ndim - 1)), x.ndim - 1)

    return jax.tree.map_with_path(get_entry, params)


def get_jax_cases():
    """name -> (optimizer, dtype of weights and gradients, name of its baseline)."""
    optax_muon = optax.contrib.muon(
        LEARNING_RATE, muon_weight_dimension_numbers=get_muon_dimension_numbers
    )
    cases = {
        ADAMW_BASELINE: (optax.adamw(LEARNING_RATE), "float32", ADAMW_BASELINE),
        "`gx.adamw`": (gx.adamw(LEARNING_RATE), "float32", ADAMW_BASELINE),
    }
    for name, options in traffic.ADAMW_VARIANTS.items():
        optimizer = gx.adamw(LEARNING_RATE, **options)
        cases[f"`gx.adamw`, bfloat16 weights, {name}"] = optimizer, "bfloat16", ADAMW_BASELINE
    if find_spec("flashoptim_jax"):
        optimizer = import_module("flashoptim_jax").flash_adamw(LEARNING_RATE)
        cases["FlashOptim, JAX"] = optimizer, "bfloat16", ADAMW_BASELINE
    if find_spec("rollfast"):
        optimizer = import_module("rollfast").adamw(LEARNING_RATE)
        cases["`rollfast.adamw`"] = optimizer, "float32", ADAMW_BASELINE
    return cases | {
        MUON_BASELINE: (optax_muon, "float32", MUON_BASELINE),
        "`gx.muon`": (gx.muon(LEARNING_RATE), "float32", MUON_BASELINE),
    }


def get_torch_cases(shapes):
    """name -> (a function that makes the runner, name of its baseline)."""
    import torch

    leaves = jax.tree.leaves(shapes, is_leaf=runners.is_shape)
    kernels = [
        (shape[-1], math.prod(shape[:-1]))
        for keys, shape in jax.tree.leaves_with_path(shapes, is_leaf=runners.is_shape)
        if keys[-1].key == "kernel" and keys[0].key != "head"
    ]
    make = functools.partial(functools.partial, runners.make_torch_runner, device="cuda")
    fused_adamw = functools.partial(torch.optim.AdamW, fused=True)
    cases = {
        "PyTorch AdamW, fused": (make(fused_adamw, leaves), ADAMW_BASELINE),
        "PyTorch Muon, matrices only": (make(torch.optim.Muon, kernels), MUON_BASELINE),
    }
    if find_spec("flashoptim"):
        flash_adamw = import_module("flashoptim").FlashAdamW
        cases["FlashOptim, PyTorch"] = make(flash_adamw, leaves, "bfloat16"), ADAMW_BASELINE
    return cases


def make_abstract_tree(shapes, dtype):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x, dtype), shapes, is_leaf=runners.is_shape)


def compile_steps(cases, shapes):
    """Futures of (compiled step, seconds to trace and compile). Compilations run side by side."""

    def compile_lowered(lowered, trace_seconds):
        start = time.perf_counter()
        return lowered.compile(), trace_seconds + time.perf_counter() - start

    futures, executor = {}, ThreadPoolExecutor(len(cases))
    for name, (optimizer, dtype, *_) in cases.items():
        params = make_abstract_tree(shapes, dtype)
        state, start = jax.eval_shape(optimizer.init, params), time.perf_counter()
        has_own_step = hasattr(optimizer, "step")  # FlashOptim is not an optax transformation.
        step = (
            jax.jit(optimizer.step, donate_argnums=(0, 1))
            if has_own_step
            else runners.jit_step(optimizer)
        )
        lowered = step.lower(params, state, params)
        futures[name] = executor.submit(compile_lowered, lowered, time.perf_counter() - start)
    return futures


def make_runner(optimizer, compiled, grads):
    params = jax.tree.map(jnp.copy, grads)
    return runners.StepRunner(
        compiled, (params, jax.tree.map(jnp.copy, optimizer.init(params))), grads
    )


def get_peak_bytes(compiled):
    """Weights, gradients, state and temporary memory."""
    memory = compiled.memory_analysis()
    outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + memory.temp_size_in_bytes + outputs


def measure_tree(tree_name, cases, futures):
    import torch

    shapes, rows = TREES[tree_name], []
    grads = {dtype: runners.make_random_tree(shapes, dtype) for dtype in ("float32", "bfloat16")}
    weight_count, torch_cases = optax.tree.size(grads["float32"]), get_torch_cases(shapes)
    for baseline_name in (ADAMW_BASELINE, MUON_BASELINE):
        baseline = make_runner(
            cases[baseline_name][0], futures[baseline_name].result()[0], grads["float32"]
        )
        for name in [
            name for name, case in (cases | torch_cases).items() if case[-1] == baseline_name
        ]:
            torch.cuda.reset_peak_memory_stats()
            if name in cases:
                compiled, compile_seconds = futures[name].result()
                runner = make_runner(cases[name][0], compiled, grads[cases[name][1]])
            else:
                runner, compile_seconds = torch_cases[name][0](), None
            seconds, baseline_seconds = time_interleaved({0: runner, 1: baseline}, 5, 0.05).values()
            peak_bytes = (
                get_peak_bytes(compiled) if name in cases else torch.cuda.max_memory_allocated()
            )
            rows.append(
                [
                    name,
                    f"{seconds * 1e3:.2f} ms",
                    format_ratio(baseline_seconds / seconds),
                    "–" if compile_seconds is None else f"{compile_seconds:.0f} s",
                    f"{peak_bytes / weight_count:.1f}",
                ]
            )
            del runner
            gc.collect(0)
            torch.cuda.empty_cache()
    header = [tree_name, "step", "against optax", "compile", "peak bytes a weight"]
    publish_result(f"gpu {tree_name}", format_table(header, rows))


def measure_bandwidth(cases, futures, shapes):
    """The least bytes that each step must move, over its time and the speed of a copy."""
    grads = {dtype: runners.make_random_tree(shapes, dtype) for dtype in ("float32", "bfloat16")}
    negate = jax.jit(lambda x, _: (jax.tree.map(jnp.negative, x),), donate_argnums=0)
    copy = runners.StepRunner(negate, (jax.tree.map(jnp.copy, grads["float32"]),), None)
    rows = {}
    for key, (optimizer, dtype) in cases.items():
        runner = make_runner(optimizer, futures[key].result()[0], grads[dtype])
        seconds, copy_seconds = time_interleaved({0: runner, 1: copy}, 3, 0.02).values()
        bandwidth = (
            2 * runners.count_bytes(runner.carry) + runners.count_bytes(runner.grads)
        ) / seconds
        copy_bandwidth = 2 * runners.count_bytes(copy.carry) / copy_seconds
        rows.setdefault(key[0], []).append(f"{bandwidth / copy_bandwidth:.0%}")
    header = [
        f"share of {copy_bandwidth / 1e12:.1f} TB/s",
        "float32",
        "bfloat16 weights",
        "and int8 state",
    ]
    publish_result(
        "gpu bandwidth", format_table(header, [[f"`{k}`", *row] for k, row in rows.items()])
    )


def get_bandwidth_cases():
    cases = {}
    for name in (
        "sgd",
        "nesterov",
        *(n for n in PAIRS if hasattr(gx, n) and hasattr(optax, n)),
        "ademamix",
    ):
        if name not in ("lamb", "lars", "adafactor", "adam", "nadam"):
            make = functools.partial(getattr(gx, name), LEARNING_RATE, *[0.9] * (name == "sgd"))
            cases[name, "float32"], cases[name, "bfloat16"] = (
                (make(), "float32"),
                (make(), "bfloat16"),
            )
            cases[name, "int8"] = make(state_dtype=jnp.int8), "bfloat16"
    return cases


def describe_compiled_step(optimizer, params):
    compiled = traffic.compile_for_h100(optimizer, params)
    cost = estimate_cost(compiled.as_text())
    moved, peak = (
        size / optax.tree.size(params) for size in (cost.byte_count, get_peak_bytes(compiled))
    )
    return f"{cost.kernel_count:.0f} / {moved:.1f} / {peak:.1f}"


def report_compiled_steps():
    rows = [
        [name]
        + [describe_compiled_step(optimizer, make_abstract_tree(x, dtype)) for x in TREES.values()]
        for name, (optimizer, dtype, _) in get_jax_cases().items()
        if not hasattr(optimizer, "step")
    ]
    header = ["kernels / bytes moved / peak bytes", *TREES]
    publish_result("gpu compiled", format_table(header, rows))


def benchmark_gpu():
    if jax.default_backend() != "gpu":
        return report_compiled_steps()
    publish_result("gpu hardware", describe_hardware())
    cases, bandwidth_cases = get_jax_cases(), get_bandwidth_cases()
    bandwidth_shapes = [(8192, 16384)] * 2
    futures = {name: compile_steps(cases, shapes) for name, shapes in TREES.items()}
    bandwidth_futures = compile_steps(bandwidth_cases, bandwidth_shapes)
    for group in (*futures.values(), bandwidth_futures):  # Nothing compiles during a timing.
        for future in group.values():
            future.result()
    measure_bandwidth(bandwidth_cases, bandwidth_futures, bandwidth_shapes)
    for tree_name in TREES:
        measure_tree(tree_name, cases, futures[tree_name])
    return None
