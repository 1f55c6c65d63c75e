"""Run the benchmarks and rewrite the figures of docs/performance.md."""

import argparse
import importlib
import os

import jax

from benchmarks.timing import describe_hardware, publish_result

# The module of each section, whose function is `benchmark_<section>`.
SECTIONS = {
    "first_step": "training_quality.first_step",
    "full_batch": "full_batch",
    "many_fits": "many_fits",
    "presets": "steps",
    "leaves": "steps",
    "compact": "steps",
    "matrix": "steps",
    "matrix_cost": "matrix_cost",
    "cpu_meshes": "matrix_cost",
    "large_meshes": "matrix_cost",
    "roles": "roles",
    "traffic": "traffic",
    "compact_compilation": "traffic",
    "gpu": "gpu",
    "interfaces": "interfaces",
    "features": "features",
    "policies": "interfaces",
    "fit": "loops",
    "fit_streams": "loops",
    "sweep": "loops",
    "fit_memory": "fit_memory",
    "checkpoint_cost": "fit_checkpoints",
    "kills": "fit_checkpoints",
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="+", choices=SECTIONS)
    parser.add_argument("--quick", action="store_true", help="try `gpu` on one small layer")
    arguments = parser.parse_args()
    if arguments.quick and arguments.sections != ["gpu"]:
        parser.error("--quick applies only to the section gpu")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Workers and PyTorch share the GPU.
    if jax.default_backend() == "cpu" and "gpu" not in arguments.sections:
        publish_result("hardware", describe_hardware())
    for name in arguments.sections:
        module = importlib.import_module(f"benchmarks.{SECTIONS[name]}")
        getattr(module, f"benchmark_{name}")(**({"is_quick": True} if arguments.quick else {}))
        jax.clear_caches()
