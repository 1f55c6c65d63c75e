"""The donated step of each preset, beside its baseline."""

import functools

import jax.numpy as jnp
import optax

import gsgd_optax as gx
from benchmarks.runners import (
    LEARNING_RATE,
    count_bytes,
    get_gpt_shapes,
    make_random_tree,
    make_step_runner,
    make_torch_runner,
    make_tree,
)
from benchmarks.timing import format_ratio, format_table, publish_result, time_interleaved

OPTAX_NAMES = (
    "adam adamw amsgrad nadam nadamw radam adamax adabelief yogi adagrad adadelta rmsprop lion "
    "lamb lars adafactor"
)
_nesterov_baseline = optax.sgd(LEARNING_RATE, 0.9, nesterov=True)
# Each preset and the optax optimizer of its name, or else the nearest optax chain.
PAIRS = {
    "sgd": (gx.sgd(LEARNING_RATE), optax.sgd(LEARNING_RATE)),
    "sgd, momentum": (gx.sgd(LEARNING_RATE, 0.9), optax.sgd(LEARNING_RATE, 0.9)),
    "nesterov": (gx.nesterov(LEARNING_RATE), _nesterov_baseline),
    "triple_momentum": (gx.triple_momentum(1e3, 1), _nesterov_baseline),
    "gsgd, momentum": (
        gx.gsgd(LEARNING_RATE, momentum=0.5),
        optax.chain(optax.adam(LEARNING_RATE), optax.trace(0.5)),
    ),
    **{
        name: (getattr(gx, name)(LEARNING_RATE), getattr(optax, name)(LEARNING_RATE))
        for name in OPTAX_NAMES.split()
    },
    "ademamix": (gx.ademamix(LEARNING_RATE), optax.contrib.ademamix(LEARNING_RATE)),
    "schedule_free_adamw": (gx.schedule_free_adamw(), optax.contrib.schedule_free_adamw()),
    "pytorch.adamw": (gx.pytorch.adamw(LEARNING_RATE), optax.adamw(LEARNING_RATE)),
}
MANY_LEAF_NAMES = "sgd, momentum", "adamw", "rmsprop", "lion", "lamb", "adafactor", "ademamix"


def compare_steps(pair, grads):
    """The baseline's time over the preset's, and the runners."""
    runners = [make_step_runner(optimizer, grads) for optimizer in pair]
    seconds, baseline_seconds = time_interleaved(dict(enumerate(runners)), 9, 0.02).values()
    return format_ratio(baseline_seconds / seconds), runners


def benchmark_presets():
    rows, large_tree, small_tree = [], make_tree(24_000_000, 2), make_tree(900, 1)
    for name, pair in PAIRS.items():
        ratio, runners = compare_steps(pair, large_tree)
        memory = " / ".join(f"{runner.measure_temporary_memory():.1f}" for runner in runners)
        rows.append([f"`{name}`", ratio, compare_steps(pair, small_tree)[0], memory])
    header = [
        "preset",
        "24M weights, 2 leaves",
        "one 30 × 30 leaf",
        "temporary memory, ours / optax",
    ]
    publish_result("presets", format_table(header, rows))


def benchmark_leaves():
    rows, grads = [], make_tree(600 * 960, 600)
    for name in MANY_LEAF_NAMES:
        ratio, (runner, baseline) = compare_steps(PAIRS[name], grads)
        first_call = format_ratio(baseline.first_call_seconds / runner.first_call_seconds)
        rows.append([f"`{name}`", ratio, first_call])
    publish_result("leaves", format_table(["preset", "step", "first call"], rows))


def benchmark_compact():
    import torch

    rows = []
    for dtype, leaf_count in ("float32", 24), ("bfloat16", 24), ("bfloat16", 2):
        grads = make_tree(24_000_000, leaf_count, jnp.dtype(dtype))
        runners = {
            f"{leaf_count} {dtype} leaves, {state_dtype} state": make_step_runner(
                gx.adamw(LEARNING_RATE, state_dtype=state_dtype), grads
            )
            for state_dtype in ("float32", "bfloat16", "int8")
        }
        baseline = make_step_runner(optax.adamw(LEARNING_RATE), make_tree(24_000_000, leaf_count))
        fused = functools.partial(torch.optim.AdamW, fused=True)
        torch_runner = make_torch_runner(fused, [g.shape for g in grads.values()])
        seconds = time_interleaved({**runners, "optax": baseline, "torch": torch_runner})
        for name, runner in runners.items():
            ratios = [seconds[peer] / seconds[name] for peer in ("optax", "torch")]
            ratios.append(count_bytes(baseline.carry[1]) / count_bytes(runner.carry[1]))
            rows.append([name, f"{seconds[name] * 1e3:.0f} ms", *map(format_ratio, ratios)])
    header = ["`gx.adamw`", "step", "against optax", "against PyTorch, fused", "state smaller by"]
    publish_result("compact", format_table(header, rows))


def benchmark_matrix():
    """Muon's step on CPU, and how its first call grows with the number of layers."""
    optimizers = {
        "`gx.adamw`": gx.adamw(LEARNING_RATE),
        "`optax.contrib.muon`": optax.contrib.muon(LEARNING_RATE),
        "`gx.muon`": gx.muon(LEARNING_RATE),
    }

    def make_runners(layer_count, width):
        shapes = get_gpt_shapes(layer_count, width, has_biases=False)
        # Without the embeddings, both versions of Muon orthogonalize the same matrices.
        grads = make_random_tree({name: x for name, x in shapes.items() if "layer" in name})
        return {name: make_step_runner(x, grads) for name, x in optimizers.items()}

    steps = [time_interleaved(make_runners(4, width), 5) for width in (256, 512)]
    first_calls = [make_runners(layer_count, 64) for layer_count in (4, 48)]
    rows = [
        [
            name,
            *(f"{seconds[name] * 1e3:.0f} ms" for seconds in steps),
            *(f"{runners[name].first_call_seconds:.1f} s" for runners in first_calls),
        ]
        for name in optimizers
    ]
    header = [
        "optimizer",
        "step, width 256",
        "step, width 512",
        "first call, 4 layers",
        "48 layers",
    ]
    publish_result("matrix", format_table(header, rows))
