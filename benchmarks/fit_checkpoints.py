"""What a checkpoint costs, and whether a run survives kills and corrupt files."""

import itertools
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import gsgd_optax as gx
from benchmarks.fit_models import LEARNING_RATE, compute_mlp_loss, make_data, make_mlp_params
from benchmarks.timing import format_ratio, format_table, measure_seconds, publish_result
from gsgd_optax.training.checkpoints.checkpointer import Checkpointer
from gsgd_optax.training.checkpoints.storage import StepStore

KILL_COUNT = 20
KILLED_RUN_STEP_COUNT = 12_000


def measure_saves(widths, epochs, checkpoint_every, eval_fn=None):
    """For each save: the stall, the time to copy the state to the host, and the whole write."""
    samples, save = [], Checkpointer.save_run

    def measure_save(checkpointer, run, final_run):
        leaves = jax.block_until_ready(jax.tree.leaves(run.train_state))
        copy_seconds = measure_seconds(lambda: [np.array(x) for x in leaves])
        stall_seconds = measure_seconds(lambda: save(checkpointer, run, final_run))
        samples.append(
            (stall_seconds, copy_seconds, measure_seconds(checkpointer.wait_until_saved))
        )

    problem = compute_mlp_loss, make_mlp_params(widths), make_data(32), gx.adam(LEARNING_RATE)
    Checkpointer.save_run = measure_save
    try:
        with tempfile.TemporaryDirectory() as directory:
            options = {"checkpoint_dir": directory, "checkpoint_every": checkpoint_every}
            gx.fit(*problem, epochs=epochs, eval_fn=eval_fn, **options)
    finally:
        Checkpointer.save_run = save
    return np.array(samples)


def benchmark_checkpoint_cost():
    rows = []
    for name, widths in {"1.1M": (64, 1024, 1024, 10), "50M": (64, *[2048] * 13, 10)}.items():
        stall, copy, write = np.median(measure_saves(widths, 7, 1), 0)
        rows.append(
            [name, f"{stall * 1e3:.1f} ms", format_ratio(stall / copy), f"{write * 1e3:.0f} ms"]
        )
    header = ["weights", "stall", "stall / copy to the host", "write, in the background"]
    totals = measure_saves((64, 32, 10), 5000, 50, lambda _: np.arange(100.0))[:, [0, 2]].sum(1)
    early, late = np.median([totals[1:11], totals[-10:]], 1) * 1e3
    text = (
        f"With a 100-value evaluation each epoch, a whole save takes {early:.0f} ms in the first "
        f"550 epochs and {late:.0f} ms near epoch 5,000."
    )
    publish_result("checkpoint_cost", f"{format_table(header, rows)}\n\n{text}")


def train_killed_run(checkpoint_dir, callbacks=()):
    x, y = make_data(1000)
    rng = np.random.default_rng(0)
    indices = (rng.integers(len(x), size=32) for _ in itertools.count())
    result = gx.fit(
        compute_mlp_loss,
        make_mlp_params((64, 32, 10)),
        ((x[rows], y[rows]) for rows in indices),
        gx.adam(LEARNING_RATE),
        steps=KILLED_RUN_STEP_COUNT,
        log_every=30,
        callbacks=callbacks,
        checkpoint_dir=checkpoint_dir,
        checkpoint_every_steps=checkpoint_dir and 100,
    )
    return [
        np.asarray(x).tobytes()
        for x in jax.tree.leaves((result.params, result.opt_state, result.history))
    ]


def corrupt_newest_checkpoint(directory, rng):
    """Flip a bit in, truncate or delete one file if there are two checkpoints, and say so."""
    steps = [directory / "fit_checkpoints" / str(x) for x in StepStore(directory).list_steps()]
    if len(steps) < 2:
        return False
    files = [p for p in (steps[0] / "state").rglob("*") if p.is_file() and p.stat().st_size]
    path = rng.choice([*sorted(files), *sorted(directory.glob("*/history/0.json"))])
    content, damage = bytearray(path.read_bytes()), rng.choice(["flip", "truncate", "delete"])
    index = rng.randrange(len(content))
    content[index] ^= 1 << rng.randrange(8)
    path.write_bytes(content[:index] if damage == "truncate" else content)
    if damage == "delete":
        path.unlink()
    return True


def benchmark_kills():
    rng, corruption_count, callbacks = random.Random(0), 0, [lambda *_: None]
    program = (
        f"import sys, {__name__} as module; "
        "module.train_killed_run(sys.argv[1], [lambda step, _: print(step, flush=True)])"
    )
    with tempfile.TemporaryDirectory() as directory:
        for _ in range(KILL_COUNT):
            with subprocess.Popen(
                [sys.executable, "-c", program, directory], stdout=subprocess.PIPE
            ) as run:
                steps = [int(run.stdout.readline()) for _ in range(rng.randrange(8, 20))]
                time.sleep(rng.uniform(0, 0.05))
                assert run.poll() is None, "The run ended before it was killed."
                run.kill()
            corruption_count += corrupt_newest_checkpoint(Path(directory), rng)
        is_identical = train_killed_run(directory, callbacks) == train_killed_run(None, callbacks)
    verdict = "equal" if is_identical else "DIFFER FROM"
    publish_result(
        "kills",
        f"A run on a generator was killed {KILL_COUNT} times, last after step {steps[-1]:,} of "
        f"{KILLED_RUN_STEP_COUNT:,}, and a file was damaged after {corruption_count} kills. "
        f"Its weights, optimizer state and history {verdict} those of an "
        "uninterrupted run, bit for bit.",
    )
