"""Estimates for the matrix optimizers, from steps that are compiled and not run.

The sections that compile for an H100 need the setup that `benchmarks/traffic.py` describes.
"""

import functools
import gc
import math
import statistics
import time

import jax
import numpy as np
import optax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import gsgd_optax as gx
from benchmarks import runners, traffic
from benchmarks.cost_model import estimate_cost
from benchmarks.timing import format_table, publish_result

BASELINE = "`optax.adamw`"
OPTIMIZERS = {
    BASELINE: optax.adamw(runners.LEARNING_RATE),
    "`muon`": gx.muon(runners.LEARNING_RATE),
    "`auto`": gx.auto(1000),
    "`soap`": gx.soap(runners.LEARNING_RATE),
}
REFRESH_SHARE = 0.1
TREES = {
    "GPT-2 small, 124M": runners.get_gpt_shapes(12, 768),
    "Llama, 1.1B": runners.get_llama_shapes(22, 2048, 5632, 256),
}
LARGE_TREES = {
    "7B": runners.get_llama_shapes(32, 4096, 11008, 4096),
    "70B": runners.get_llama_shapes(80, 8192, 28672, 1024),
}


def benchmark_matrix_cost(round_count=3):
    rows = []
    traffic.compile_for_h100(optax.sgd(1.0), jax.ShapeDtypeStruct((1,), "float32"))
    for tree_name, shapes in TREES.items():
        params, ratios, cells = runners.make_abstract_tree(shapes, "float32"), {}, {}
        for _ in range(round_count):
            seconds = {}
            for name, optimizer in OPTIMIZERS.items():
                jax.clear_caches()
                gc.collect()
                start = time.process_time()
                compiled = traffic.compile_for_h100(optimizer, params)
                seconds[name] = time.process_time() - start
                ratios.setdefault(name, []).append(seconds[name] / seconds[BASELINE])
                cells[name] = describe_step(compiled, optax.tree.size(params))
        rows += [
            [tree_name, name, *cells[name], f"{statistics.median(ratios[name]):.1f}x"]
            for name in OPTIMIZERS
        ]
    header = ["tree", "optimizer", "estimated step", "with refreshes", "kernels", "bytes moved"]
    publish_result("matrix cost", format_table([*header, "temporary", "compile time"], rows))


def describe_step(compiled, weight_count):
    cost, mean = (estimate_cost(compiled.as_text(), share) for share in (0, REFRESH_SHARE))
    byte_counts = cost.byte_count, compiled.memory_analysis().temp_size_in_bytes
    return [
        *(f"{x.seconds * 1e3:.1f} ms" for x in (cost, mean)),
        f"{cost.kernel_count:.0f}",
        *(f"{count / weight_count:.1f}" for count in byte_counts),
    ]


def shard_as_in_megatron(shapes, devices, mesh_shape):
    """Abstract weights, with each matrix split over the last mesh axis and over the others."""
    names = ("replica", "fsdp", "tensor")[-len(mesh_shape) :]
    mesh = Mesh(np.reshape(devices, mesh_shape), names)

    def shard_leaf(keys, shape):
        spec = (names[:-1], "tensor") if len(shape) == 2 else ()
        is_reversed = "_out" in jax.tree_util.keystr(keys) or keys[-1].key == "embedding"
        sharding = NamedSharding(mesh, PartitionSpec(*(spec[::-1] if is_reversed else spec)))
        return jax.ShapeDtypeStruct(shape, "float32", sharding=sharding)

    return jax.tree.map_with_path(shard_leaf, shapes, is_leaf=runners.is_shape)


def get_abstract_state(optimizer, params):
    """The state with its shardings, which abstract devices report only for explicit axes."""

    def move_to_mesh(tree, mesh):
        specs = jax.tree.map(lambda x: x.sharding.spec if x.sharding else PartitionSpec(), tree)
        return traffic.set_shardings(
            tree, jax.tree.map(functools.partial(NamedSharding, mesh), specs)
        )

    mesh = jax.tree.leaves(params)[0].sharding.mesh
    explicit = mesh.abstract_mesh.update(axis_types=(AxisType.Explicit,) * len(mesh.shape))
    return move_to_mesh(jax.eval_shape(optimizer.init, move_to_mesh(params, explicit)), mesh)


def describe_sharded_step(optimizer, params, options=None):
    """Bytes received, temporary bytes and bytes of state, for each weight that a device owns."""

    def count_local(tree, get_weight):
        leaves = jax.tree.leaves(tree)
        return sum(math.prod(x.sharding.shard_shape(x.shape)) * get_weight(x) for x in leaves)

    state = get_abstract_state(optimizer, params)
    shardings = jax.tree.map(lambda x: x.sharding, (params, state))
    step = jax.jit(
        functools.partial(runners.apply_step, optimizer),
        donate_argnums=(0, 1),
        out_shardings=shardings,
    )
    compiled = step.lower(params, state, params).compile(options)
    byte_counts = (
        estimate_cost(compiled.as_text(), REFRESH_SHARE).received_byte_count,
        compiled.memory_analysis().temp_size_in_bytes,
        count_local(state, lambda x: x.dtype.itemsize),
    )
    return " / ".join(f"{count / count_local(params, lambda _: 1):.1f}" for count in byte_counts)


def format_mesh(mesh_shape):
    return " × ".join(map(str, mesh_shape))


def benchmark_cpu_meshes():
    """Run it with JAX_NUM_CPU_DEVICES=8."""
    rows, names = [], list(OPTIMIZERS)[1:]
    for layer_count, mesh_shape in (
        (8, (8, 1)),
        (8, (4, 2)),
        (8, (2, 2, 2)),
        (7, (4, 2)),
        (4, (4, 2)),
    ):
        shapes = runners.get_gpt_shapes(layer_count, 256, has_biases=False)
        shapes = {name: x for name, x in shapes.items() if name.startswith("layer")}
        params = shard_as_in_megatron(shapes, jax.devices("cpu"), mesh_shape)
        cells = [describe_sharded_step(OPTIMIZERS[name], params) for name in names]
        rows.append([format_mesh(mesh_shape), layer_count, *cells])
    publish_result("cpu meshes", format_table(["mesh", "layers", *names], rows))


def benchmark_large_meshes():
    rows, names = [], list(OPTIMIZERS)[1:]
    for tree_name, shapes in LARGE_TREES.items():
        for mesh_shape in (8, 1), (8, 8), (64, 8):
            devices = traffic.get_abstract_h100s(math.prod(mesh_shape))
            params = shard_as_in_megatron(shapes, devices, mesh_shape)
            local_count = f"{optax.tree.size(params) / len(devices) / 1e6:,.0f}M"
            options = traffic.COMPILER_OPTIONS
            cells = [describe_sharded_step(OPTIMIZERS[name], params, options) for name in names]
            rows.append([tree_name, format_mesh(mesh_shape), local_count, *cells])
            print(rows[-1], flush=True)
    header = ["model", "mesh", "weights a device", *names]
    publish_result("large meshes", format_table(header, rows))
