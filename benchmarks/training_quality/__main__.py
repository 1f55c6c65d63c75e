"""Measure `auto` against tuned baselines, store the results, and rewrite the tables of the docs."""

import argparse
import json
import sys
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.job_pool import run_jobs
from benchmarks.training_quality import jobs, report
from benchmarks.training_quality.optimizers import OPTIMIZERS, SETTINGS_SOURCES, TUNING_STARTS
from benchmarks.training_quality.workloads import WORKLOADS

RESULTS_DIRECTORY = Path(__file__).parent / "results"


def get_settings(entries, optimizer_name):
    return entries.get(SETTINGS_SOURCES.get(optimizer_name, optimizer_name), {}).get("settings", {})


def list_jobs(action, workload_name, entries, arguments):
    """By default, repeat the measurements that the workload's stored `entries` hold."""
    names = arguments.optimizers or [name for name in OPTIMIZERS if name in entries]
    if action == "time":
        timed_names = ["AdamW", "auto", *["gx.muon"] * ("Muon" in entries)]
        settings = {name: get_settings(entries, name) for name in timed_names}
        return [partial(jobs.time_steps, workload_name, settings)]
    if action == "tune":
        starts = {n: get_settings(entries, n) or x for n, x in TUNING_STARTS.items() if n in names}
        return [
            partial(jobs.tune_baseline, workload_name, name, start, arguments.rounds)
            for name, start in starts.items()
        ]
    targets = [np.mean(entries[name]["losses"]) for name in ("AdamW", "Muon") if name in entries]
    return [
        partial(
            jobs.train_optimizer,
            workload_name,
            name,
            get_settings(entries, name),
            targets if name == "auto" else (),
        )
        for name in names
    ]


def parse_arguments():
    parser = argparse.ArgumentParser("python -m benchmarks.training_quality", description=__doc__)
    actions = "tune", "train", "time", "report"
    parser.add_argument("--actions", nargs="+", choices=actions, default=actions[1:])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, help="default: those stored")
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, help="default: those stored")
    parser.add_argument("--results", type=Path, default=RESULTS_DIRECTORY / "cpu.json")
    parser.add_argument("--rounds", type=int, default=30, help="batches of trials for each search")
    parser.add_argument("--workers", type=int, default=1, help="processes that compile at once")
    parser.add_argument("--timeout", type=float, default=86_400, help="seconds for each action")
    return parser.parse_args()


def main():
    arguments, failure_count = parse_arguments(), 0
    path = arguments.results
    results = json.loads(path.read_text()) if path.exists() else {}
    for action in arguments.actions:
        if action == "report":
            report.publish_report(results)
            continue
        job_list = [
            job
            for name in arguments.workloads or results
            for job in list_jobs(action, name, results.setdefault(name, {}), arguments)
        ]
        for job, result in run_jobs(job_list, arguments.workers, arguments.timeout):
            key = "step_seconds" if action == "time" else job.args[1]
            print(f"{job.args[0]}, {key}: {result}", flush=True)
            if isinstance(result, str):
                failure_count += 1
                continue
            results[job.args[0]].setdefault(key, {}).update(result)
            path.write_text(json.dumps(results, indent=1) + "\n")
    return min(failure_count, 1)


if __name__ == "__main__":
    sys.exit(main())
