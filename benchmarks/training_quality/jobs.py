"""The measurements. Each returns a JSON object, and holds the device lock only while it runs."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.job_pool import lock_device
from benchmarks.timing import time_interleaved
from benchmarks.training_quality import tuning
from benchmarks.training_quality.optimizers import (
    GRIDS,
    OPTIMIZERS,
    PRECISION_OPTIONS,
    is_embedding,
)
from benchmarks.training_quality.trainer import CHUNK_STEP_COUNT, Trainer
from benchmarks.training_quality.workloads import WORKLOADS

MAX_SPEEDUP = 8


def create_trainer(workload_name, optimizer_name, run_count):
    """On CPU, runs go one at a time: `vmap` is no faster there."""
    run_count = 1 if jax.default_backend() == "cpu" else run_count
    dtype = jnp.bfloat16 if optimizer_name in PRECISION_OPTIONS else jnp.float32
    return Trainer(WORKLOADS[workload_name], OPTIMIZERS[optimizer_name], run_count, dtype)


def list_tuned_names(trainer, start):
    shapes, _ = jax.eval_shape(trainer.workload.init_variables, 0, trainer.dataset)
    is_table = [is_embedding(path) for path, _ in jax.tree.leaves_with_path(shapes)]
    unused_names = () if any(is_table) and not all(is_table) else ("embedding_multiplier",)
    return [name for name in GRIDS if name in start and name not in unused_names]


def train_runs(trainer, runs, step_count=None):
    batches = [runs[i : i + trainer.run_count] for i in range(0, len(runs), trainer.run_count)]
    return [loss for batch in batches for loss in trainer.train_models(batch, step_count)]


def train_in_batches(trainer, settings_list, seed_count, step_count=None):
    """Return the held-out losses, with one row for each settings and one column for each seed."""
    runs = list(itertools.product(settings_list, range(seed_count)))
    return np.reshape(train_runs(trainer, runs, step_count), (-1, seed_count))


def tune_baseline(workload_name, optimizer_name, start, max_round_count):
    workload = WORKLOADS[workload_name]
    trainer = create_trainer(workload_name, optimizer_name, workload.parallel_run_count)
    trainer.compile_functions(start)
    return search_settings(trainer, start, max_round_count)


def search_settings(trainer, start, max_round_count, step_count=None):
    """Search from `start` until the best trial is a local optimum or for `max_round_count` batches.

    The search always continues until both neighbors of the best learning rate have been tried.
    """
    workload = trainer.workload
    seed_count = workload.seed_count if workload.parallel_run_count >= 72 else 1
    names = list_tuned_names(trainer, start)
    trials, batch_size = [], max(trainer.run_count // seed_count, 1)
    with lock_device():
        while not trials or tuning.list_untried_neighbors(
            trials, names if len(trials) < max_round_count * batch_size else ["learning_rate"]
        ):
            proposals = tuning.propose_settings(trials, start, names, batch_size)
            rows = train_in_batches(trainer, proposals, seed_count, step_count)
            trials += [
                {"settings": settings, "loss": row.mean(), "losses": row.tolist()}
                for settings, row in zip(proposals, rows, strict=True)
            ]
        best = tuning.get_best_trial(trials)
        if seed_count < workload.seed_count:
            runs = [(best["settings"], seed) for seed in range(1, workload.seed_count)]
            best["losses"] += train_runs(trainer, runs, step_count)
    return {
        "settings": best["settings"],
        "losses": best["losses"],
        "trial_count": len(trials),
        "is_local_optimum": not tuning.list_untried_neighbors(trials, names),
    }


def train_optimizer(workload_name, optimizer_name, settings, target_losses=()):
    """Train every seed. With `target_losses`, also halve or double the run to bracket them."""
    workload = WORKLOADS[workload_name]
    trainer = create_trainer(workload_name, optimizer_name, workload.seed_count).compile_functions(
        settings
    )

    def train_seeds(speedup):
        step_count = round(workload.step_count / speedup / CHUNK_STEP_COUNT) * CHUNK_STEP_COUNT
        losses = train_in_batches(trainer, [settings], workload.seed_count, step_count)[0]
        curve[step_count] = float(losses.mean())
        return losses

    curve, speedup = {}, 1
    with lock_device():
        losses = last_losses = train_seeds(1)
        if not target_losses:
            return {"losses": losses.tolist()}
        if losses.mean() > min(target_losses):
            train_seeds(0.5)
        while last_losses.mean() <= max(target_losses) and speedup < MAX_SPEEDUP:
            last_losses = train_seeds(speedup := 2 * speedup)
    return {"losses": losses.tolist(), "curve": sorted(curve.items())}


def time_steps(workload_name, settings_by_optimizer):
    """Return the seconds of a training step with each optimizer, from step 20 on, interleaved."""

    def create_runner(optimizer_name, settings):
        trainer = create_trainer(workload_name, optimizer_name, 1)
        chunks = trainer.iterate_chunks([(settings, 0)], 20_000)
        jax.block_until_ready(next(chunks))
        return lambda chunk_count: [next(chunks) for _ in range(chunk_count)][-1]

    runners = {name: create_runner(name, x) for name, x in settings_by_optimizer.items()}
    with lock_device():
        seconds = time_interleaved(runners, round_count=3)
    return {name: chunk_seconds / CHUNK_STEP_COUNT for name, chunk_seconds in seconds.items()}
