"""The worst of 8 seeds of `auto`, as one condition of a small model's run goes to its extremes."""

import argparse
import functools
import json
from pathlib import Path

import jax
import numpy as np
from flax import linen as nn

from benchmarks.timing import format_table, publish_result
from benchmarks.training_quality import datasets, jobs
from benchmarks.training_quality.optimizers import ADAMW_START, OPTIMIZERS
from benchmarks.training_quality.small_models import MLP
from benchmarks.training_quality.trainer import Trainer
from benchmarks.training_quality.workloads import Regression, Workload

SAMPLE_COUNT, SEED_COUNT, MAX_TRIAL_COUNT = 8192, 8, 30
MODELS = {
    "softmax regression": (Workload, MLP((10,)), datasets.load_mnist1d),
    "ReLU classifier": (Workload, MLP((32, 32, 10)), datasets.load_mnist1d),
    "tanh regression": (Regression, MLP((24, 24, 1), nn.tanh), datasets.load_friedman),
}
DEFAULTS = {"initial_scale": 1, "batch_size": 32, "step_count": 500, "loss_scale": 1}
CASES = [
    *(("initial_scale", x) for x in (0, 0.001, 0.03, 1, 5, 30)),
    *(("batch_size", x) for x in (2, 256, SAMPLE_COUNT)),
    *(("step_count", x) for x in (50, 5000, 50_000)),
    *(("loss_scale", x) for x in (1e-20, 1e20)),
]


@functools.cache
def create_trainer(model_name, batch_size, create_optimizer):
    workload_type, model, load_dataset = MODELS[model_name]
    dataset = load_dataset()
    dataset = dataset._replace(train=jax.tree.map(lambda x: x[:SAMPLE_COUNT], dataset.train))
    workload = workload_type(
        model, lambda: dataset, batch_size, 0, parallel_run_count=1, seed_count=SEED_COUNT
    )
    return Trainer(workload, create_optimizer, 1)


def tune_adamw(model_name, initial_scale, batch_size, step_count, loss_scale):
    """The loss is not scaled, which is the same as tuning `eps` and the clipping to its scale."""
    trainer = create_trainer(model_name, batch_size, OPTIMIZERS["AdamW"])
    start = ADAMW_START | {"learning_rate": 0.016, "initial_scale": initial_scale}
    return jobs.search_settings(trainer, start, MAX_TRIAL_COUNT, step_count)


def train_auto(model_name, batch_size, step_count, **scales):
    trainer = create_trainer(model_name, batch_size, OPTIMIZERS["auto"])
    return {"losses": jobs.train_in_batches(trainer, [scales], SEED_COUNT, step_count)[0].tolist()}


def format_case(condition, value):
    return f"{condition.replace('_', ' ')} {value:,g}"


def format_ratios(entries):
    losses = np.array(entries["auto"]["losses"]) / np.mean(entries["AdamW"]["losses"])
    return f"{losses.mean():.2f} ({losses.max():.2f})"


def main():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.training_quality.robustness", description=__doc__
    )
    default_path = Path(__file__).parent / "results" / "robustness.json"
    parser.add_argument("--results", type=Path, default=default_path, help="AdamW's are reused")
    path = parser.parse_args().results
    results = json.loads(path.read_text()) if path.exists() else {}
    for model_name in MODELS:
        for condition, value in CASES:
            conditions, name = DEFAULTS | {condition: value}, format_case(condition, value)
            entries = results.setdefault(name, {}).setdefault(model_name, {})
            if "AdamW" not in entries:
                entries["AdamW"] = tune_adamw(model_name, **conditions)
            entries["auto"] = train_auto(model_name, **conditions)
            print(f"{model_name}, {name}: {format_ratios(entries)}", flush=True)
            path.write_text(json.dumps(results) + "\n")
    rows = [[name, *map(format_ratios, row.values())] for name, row in results.items()]
    publish_result("robustness", format_table(["condition", *MODELS], rows))


if __name__ == "__main__":
    main()
