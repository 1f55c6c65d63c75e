"""Interleaved timing, and publishing results to docs/performance.md."""

import os
import platform
import re
import time
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import jax
import numpy as np

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"


def measure_seconds(function):
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def time_interleaved(runners, round_count=7, round_seconds=0.04):
    """The median seconds of one call of each runner. A runner takes the number of calls to make."""
    for run in runners.values():
        measure_seconds(lambda run=run: run(2))
    slowest = max(measure_seconds(lambda run=run: run(2)) / 2 for run in runners.values())
    call_count = max(1, int(round_seconds / slowest))
    samples = {name: [] for name in runners}
    for _ in range(round_count):
        for name, run in runners.items():
            if hasattr(run, "reallocate"):
                run.reallocate()
            samples[name].append(measure_seconds(lambda run=run: run(call_count)) / call_count)
    return {name: float(np.median(seconds)) for name, seconds in samples.items()}


def compute_geometric_mean(values):
    return float(np.exp(np.mean(np.log(list(values)))))


def format_ratio(ratio):
    return f"{ratio:.2f}x" if ratio < 10 else f"{ratio:.0f}x"


def format_table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def publish_result(name, text, is_printed=True):
    """Print a result, and put it between its markers in docs/performance.md."""
    if is_printed:
        print(f"\n{name}\n{text}", flush=True)
    page = DOCS_DIRECTORY / "performance.md"
    section = re.compile(f"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    page.write_text(
        section.sub(lambda match: f"{match[1]}\n{text}\n\n{match[2]}", page.read_text())
    )


def describe_hardware():
    device = jax.devices()[0]
    names = filter(find_spec, ("jax", "optax", "flax", "torch", "scipy"))
    versions = ", ".join(f"{name} {version(name)}" for name in names)
    return (
        f"Measured on the `{device.device_kind}` backend of an {platform.machine()} "
        f"{platform.system()} machine with {os.cpu_count()} cores, with Python "
        f"{platform.python_version()}, {versions}."
    )
