"""Runs that are killed, and runs across processes."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

import gsgd_optax as gx
from tests.training.support import (
    assert_close,
    assert_same_run,
    fit,
    make_shuffled_batches,
    run_reference,
)
from tests.training.worker import BATCHES


def start_worker(**options):
    command = [sys.executable, "-m", "tests.training.worker", json.dumps(options, default=str)]
    # Results are bit-identical only under equal compiler options.
    names = "jax_disable_most_optimizations", "jax_default_matmul_precision"
    environment = os.environ | {name.upper(): str(jax.config.values[name]) for name in names}
    root = Path(__file__).parents[2]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=root, env=environment)


def test_a_run_killed_during_a_save_and_then_corrupted_ends_identically(tmp_path):
    options = {"steps": 20, "log_every": 3, "checkpoint_every_steps": 4, "checkpoint_dir": tmp_path}
    with start_worker(kill=("os.remove", "fit_checkpoints/12.incomplete"), **options) as worker:
        assert worker.wait(300) == -signal.SIGKILL
    directory = tmp_path / "fit_checkpoints"
    assert {path.name for path in directory.glob("[0-9]*")} == {"4", "8", "12", "12.incomplete"}
    assert_close(gx.load_params(tmp_path), run_reference((BATCHES * 2)[:8])[0])
    (directory / "8/state/manifest.ocdbt").write_bytes(b"")
    assert_same_run(fit(BATCHES, **options), fit(BATCHES, steps=20, log_every=3))
    assert sorted(path.name for path in directory.glob("[0-9]*")) == ["16", "20", "8.corrupt"]


def test_two_processes_train_save_and_resume_like_one(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    workers = [start_worker(process_index=i, port=port, checkpoint_dir=tmp_path) for i in (0, 1)]
    try:
        outputs = [worker.communicate(timeout=300)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    first, second = (json.loads(re.search(r"weights:(\[\[.*?\]\])", text)[1]) for text in outputs)
    assert first == second
    verified = [set(json.loads(re.search(r"verified:(\[.*?\])", text)[1])) for text in outputs]
    assert all(verified)
    assert set.isdisjoint(*verified)
    references = (run_reference(b) for b in ((BATCHES * 2)[:9], make_shuffled_batches(8, 2)))
    assert_close(np.array(first), np.array([params["w"] for params, *_ in references]))
