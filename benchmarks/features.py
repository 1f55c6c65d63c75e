"""Each kind of optimizer through each interface, on trees that no code was tuned on."""

import jax
import jax.numpy as jnp

import gsgd_optax as gx
from benchmarks.interfaces import INTERFACES, STEP_COUNT
from benchmarks.runners import LEARNING_RATE, make_random_tree
from benchmarks.timing import format_table, publish_result, time_interleaved

# name -> (optimizer, dtype of the weights)
FEATURES = {
    "`adamw`": (gx.adamw(LEARNING_RATE), jnp.float32),
    "`adamw`, bfloat16, int8 state": (gx.adamw(LEARNING_RATE, state_dtype="int8"), jnp.bfloat16),
    "`schedule_free_adamw`": (gx.schedule_free_adamw(), jnp.float32),
    "`muon`": (gx.muon(LEARNING_RATE), jnp.float32),
    "`auto`": (gx.auto(10**6), jnp.float32),
    "`soap`": (gx.soap(LEARNING_RATE), jnp.float32),
    "`shampoo`": (gx.shampoo(LEARNING_RATE), jnp.float32),
}


def get_mlp_shapes(block_count, width):
    block = {"up": (width, 3 * width), "down": (3 * width, width), "bias": (width,)}
    return {f"{name}{i}": shape for i in range(block_count) for name, shape in block.items()}


TREES = {"10k weights": get_mlp_shapes(1, 40), "2M weights": get_mlp_shapes(4, 288)}


def measure_feature(optimizer, grads):
    runners = {name: make(optimizer, grads) for name, make in INTERFACES.items()}
    first_calls = [runner.first_call_seconds for runner in runners.values()]
    fit = runners.pop("`fit`")
    for runner in runners.values():
        runner(2 if runner is runners["`scan`"] else 12)  # The first steps refresh every basis.
    # Equal numbers of steps, which include one refresh.
    steps = {
        name: lambda n, run=run, name=name: run(n * (1 if name == "`scan`" else STEP_COUNT))
        for name, run in runners.items()
    }
    seconds = time_interleaved(steps, round_count=3)
    fit_seconds = time_interleaved({0: fit}, round_count=1)[0]
    reference = seconds.pop("`update`")
    return [
        f"{reference / STEP_COUNT * 1e3:.3g} ms",
        *(f"{x / reference:.1f}" for x in seconds.values()),
        f"{fit_seconds:.1f} s",
        f"{min(first_calls):.1f}–{max(first_calls):.1f} s",
    ]


def benchmark_features():
    others = [name for name in INTERFACES if name not in ("`update`", "`fit`")]
    tables = []
    for tree_name, shapes in TREES.items():
        rows = []
        for name, (optimizer, dtype) in FEATURES.items():
            rows.append([name, *measure_feature(optimizer, make_random_tree(shapes, dtype))])
            print(tree_name, *rows[-1], sep=" | ", flush=True)
            jax.clear_caches()
        header = [tree_name, "`update`", *others, "a `fit` call", "first call"]
        tables.append(format_table(header, rows))
    publish_result("features", "\n\n".join(tables))
