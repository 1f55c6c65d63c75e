"""The kernels and bytes of a step compiled for an H100. Nothing is executed.

Without a GPU it needs JAX_PLATFORMS=cpu, `ptxas` on PATH, and the CUDA plugin for jaxlib V:
`pip install --no-deps jax-cuda13-plugin==V jax-cuda13-pjrt==V`.
"""

import math
import time

import jax
import jax.numpy as jnp
import optax
from jax.experimental import topologies

import gsgd_optax as gx
from benchmarks.cost_model import estimate_cost
from benchmarks.runners import (
    LEARNING_RATE,
    count_bytes,
    get_gpt_shapes,
    jit_step,
    make_random_tree,
)
from benchmarks.timing import format_table, publish_result

_H100_PROPERTIES = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "memory_bandwidth": 3_352_320_000_000,
    "device_memory_size": 85 * 10**9,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{ major: 9 }",
}
COMPILER_OPTIONS = {"xla_gpu_autotune_level": 0}

ADAMW_VARIANTS = {
    "default state": {},
    "`state_dtype=bfloat16`": {"state_dtype": jnp.bfloat16},
    "`state_dtype=int8`": {"state_dtype": jnp.int8},
    "int8, `residual_bits=0`": {"state_dtype": jnp.int8, "residual_bits": 0},
}


def get_abstract_h100s(count):
    """Devices to compile for, in hosts of eight."""
    jax.devices()  # Loads the plugin.
    properties = " ".join(f"{name}: {value}" for name, value in _H100_PROPERTIES.items())
    config = (
        f'gpu_device_info {{ {properties} }} platform_name: "CUDA" dnn_version_info {{ major: 9 }}'
    )
    shape = f"1x{math.ceil(count / 8)}x{min(count, 8)}"
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=config, topology=shape
    ).devices


def set_shardings(tree, shardings):
    return jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        tree,
        jax.tree.broadcast(shardings, tree),
    )


def compile_for_h100(optimizer, params):
    sharding = jax.sharding.SingleDeviceSharding(get_abstract_h100s(1)[0])
    arguments = set_shardings((params, jax.eval_shape(optimizer.init, params), params), sharding)
    return jit_step(optimizer).lower(*arguments).compile(COMPILER_OPTIONS)


def describe_traffic(optimizer, shape, dtype):
    """Bytes stored and moved for each weight, counting weights, gradients and state."""
    params = {"w": jax.ShapeDtypeStruct(shape, dtype)}
    stored = count_bytes((params, params, jax.eval_shape(optimizer.init, params)))
    moved = estimate_cost(compile_for_h100(optimizer, params).as_text()).byte_count
    return f"{stored / math.prod(shape):.1f} / {moved / math.prod(shape):.1f}"


def benchmark_traffic():
    shapes = (2048, 8192), (50257, 768), (768, 12, 64), (1001, 777)
    cases = {"`optax.adamw`, float32 weights": (optax.adamw(LEARNING_RATE), jnp.float32)}
    for name, options in ADAMW_VARIANTS.items():
        cases[f"`gx.adamw`, {name}"] = gx.adamw(LEARNING_RATE, **options), jnp.bfloat16
    rows = [
        [name, *(describe_traffic(optimizer, shape, dtype) for shape in shapes)]
        for name, (optimizer, dtype) in cases.items()
    ]
    header = ["bytes a weight, stored / moved", *(" × ".join(map(str, x)) for x in shapes)]
    publish_result("traffic", format_table(header, rows))

    names = (
        "nadamw radam adamax ademamix lion rmsprop adagrad yogi adabelief amsgrad adadelta nesterov"
    )
    rows = []
    for name in names.split():
        variants = (
            getattr(gx, name)(LEARNING_RATE, **options) for options in ADAMW_VARIANTS.values()
        )
        rows.append(
            [f"`{name}`", *(describe_traffic(x, shapes[0], jnp.bfloat16) for x in variants)]
        )
    publish_result("preset traffic", format_table(["preset", *ADAMW_VARIANTS], rows))


def benchmark_compact_compilation():
    params, narrow_params = (
        jax.eval_shape(lambda dtype=dtype: make_random_tree(get_gpt_shapes(12, 768), dtype))
        for dtype in (jnp.float32, jnp.bfloat16)
    )
    rows, seconds = [], []
    compile_for_h100(optax.sgd(1.0), jax.ShapeDtypeStruct((1,), "float32"))  # Loads the plugin.
    cases = {"`optax.adamw`, float32 weights": (optax.adamw(LEARNING_RATE), params)}
    for name, options in list(ADAMW_VARIANTS.items())[:3]:
        cases[f"`gx.adamw`, {name}"] = gx.adamw(LEARNING_RATE, **options), narrow_params
    for name, case in cases.items():
        jax.clear_caches()
        start = time.process_time()
        compiled = compile_for_h100(*case)
        seconds.append(time.process_time() - start)
        cost = estimate_cost(compiled.as_text())
        ratio, byte_count = seconds[-1] / seconds[0], cost.byte_count / optax.tree.size(params)
        cells = f"{ratio:.1f}x", f"{cost.kernel_count:.0f}", f"{byte_count:.1f}"
        rows.append([name, *cells, f"{cost.seconds * 1e3:.2f} ms"])
    header = ["optimizer", "compile time", "kernels", "bytes moved", "estimated step"]
    publish_result("compact compilation", format_table(header, rows))
