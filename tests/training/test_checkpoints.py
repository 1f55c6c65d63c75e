"""Saving and resuming within one process."""

import errno
import functools
import itertools
import shutil
import signal
import threading
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import gsgd_optax as gx
from gsgd_optax.training.checkpoints import checkpointer, identity, store
from tests.training.support import (
    PARAMS,
    X,
    Y,
    assert_close,
    assert_same_run,
    compute_loss,
    fit,
    make_batches,
)

BATCHES = make_batches(10)
fit_batches = functools.partial(fit, batch_size=8)


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and path.name != "lock")
    return {path: path.read_bytes() for path in paths}


def list_steps(directory):
    return sorted(path.name for path in (directory / "fit_checkpoints").iterdir() if path.is_dir())


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.fixture(scope="module")
def saved_template(tmp_path_factory):
    directory = tmp_path_factory.mktemp("template")
    fit_batches(epochs=2, checkpoint_dir=directory)
    return directory


@pytest.fixture
def saved(saved_template, tmp_path):
    """A directory with the checkpoints of steps 7 and 14."""
    return shutil.copytree(saved_template, tmp_path / "run")


def test_resuming_is_exact_and_keeps_two_steps(saved):
    assert_same_run(fit_batches(epochs=3, checkpoint_dir=saved), fit_batches(epochs=3))
    assert list_steps(saved) == ["14", "21"]


def test_a_stream_resumes_with_its_metrics_and_best_params(tmp_path, any_model_size):
    options = {
        "log_every": 4,
        "eval_every": 2,
        "eval_fn": lambda params: abs(params["b"] - 0.4),
        "best_metric": "eval",
        "early_stopping_rounds": 5,
    }
    fit(BATCHES, steps=9, checkpoint_dir=tmp_path, **options)
    result = fit(BATCHES, steps=99, checkpoint_dir=tmp_path, **options)
    expected = fit(BATCHES, steps=99, **options)
    assert_same_run(result, expected)
    assert result.best_step == expected.best_step < 9 < result.steps
    chex.assert_trees_all_equal(result.best_params, expected.best_params)


def test_a_generator_resumes_after_the_batches_already_used(tmp_path):
    fit(iter(BATCHES), steps=3, checkpoint_dir=tmp_path)
    with pytest.raises(ValueError, match="values of data differ"):
        fit(iter(BATCHES[1:]), steps=9, checkpoint_dir=tmp_path)
    for _ in range(2):
        result = fit(iter(BATCHES), steps=9, checkpoint_dir=tmp_path)
        assert_same_run(result, fit(iter(BATCHES), steps=9))
        assert result.stop_reason == "data_exhausted"


def test_a_source_that_reshuffles_resumes(tmp_path):
    class RotatingBatches:
        offsets = itertools.count()

        def __iter__(self):
            return itertools.islice(
                itertools.cycle(BATCHES), offset := next(self.offsets), offset + 5
            )

    fit(RotatingBatches(), steps=2, checkpoint_dir=tmp_path)
    assert fit(RotatingBatches(), epochs=1, checkpoint_dir=tmp_path).steps == 5


def test_grain_resumes_exactly_without_reading_earlier_batches(tmp_path):
    grain, reads = pytest.importorskip("grain"), []
    indices = grain.MapDataset.range(50).shuffle(seed=0).repeat().batch(10)
    dataset = indices.map_with_index(lambda i, rows: reads.append(i) or (X[rows], Y[rows]))
    dataset = dataset.to_iter_dataset(grain.ReadOptions(0, 0))
    fit(dataset, steps=43, log_every=10, checkpoint_dir=tmp_path)
    reads.clear()
    result = fit(dataset, steps=50, log_every=10, checkpoint_dir=tmp_path)
    assert not set(reads) & set(range(1, 40))
    assert_same_run(result, fit(dataset, steps=50, log_every=10))


def test_keys_and_empty_arrays_resume_on_another_number_of_devices(tmp_path):
    def compute_noisy_loss(params, state, batch, key):
        noise = 0.1 * jax.random.normal(state["key"], (4,))
        return compute_loss(params, (batch[0] + noise, batch[1])), {"key": key}

    options = {
        "loss_fn": compute_noisy_loss,
        "params": PARAMS | {"unused": np.zeros(0)},
        "model_state": {"key": jax.random.key(0)},
        "batch_size": 25,
    }
    for epochs, mesh in ((1, None), (2, jax.make_mesh((4,), ("data",))), (3, None)):
        result = fit(epochs=epochs, mesh=mesh, checkpoint_dir=tmp_path, **options)
    assert_close(result.params, fit(epochs=3, **options).params)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 1}, "seed=0 stored, seed=1 passed"),
        ({"batch_size": 10}, "batch_size=8 stored, batch_size=10 passed"),
        ({"data": (X[:40], Y[:40])}, "data size=50 stored"),
        ({"data": (X, -Y)}, r"values of data differ.*allow_changes=\['data'\]"),
        ({"loss_fn": lambda p, b: 2 * compute_loss(p, b)}, "loss_fn.* differs"),
        ({"loss_fn": lambda p, b: jnp.mean((b[0] @ p["w"] + p["b"] - b[1]) ** 4) / 2}, "loss_fn"),
        ({"optimizer": optax.sgd(0.05, 0.5, nesterov=True)}, "update rule differs"),
        ({"optimizer": optax.adam(0.1)}, "opt_state"),
        ({"params": PARAMS | {"b": np.zeros(1)}}, r"params\['b'\]=float32\[\] stored"),
        ({"params": PARAMS | {"table": np.arange(3)}}, "not trained differ"),
        ({"allow_changes": "data"}, "allow_changes must be a list"),
    ],
)
def test_another_run_raises_and_changes_no_file(changes, message, saved):
    before = read_files(saved)
    with pytest.raises(ValueError, match=message):
        fit_batches(epochs=3, checkpoint_dir=saved, **changes)
    assert read_files(saved) == before


@pytest.mark.parametrize(
    "changes",
    [
        {"optimizer": optax.sgd(0.01, 0.9)},
        {"loss_fn": lambda p, b: (jax.jit(compute_loss)(p, b), {"b": p["b"]}), "has_aux": True},
        {"data": (X, -Y), "allow_changes": ["data"]},
    ],
    ids=["hyperparameters", "equivalent loss", "allow_changes"],
)
def test_a_permitted_change_resumes(changes, saved):
    result = fit_batches(epochs=2, checkpoint_dir=saved, **changes)
    assert_same_run(result, fit_batches(epochs=2))


def test_optimizer_fingerprints_ignore_only_hyperparameters():
    def fingerprint(optimizer):
        return str(identity.optimizer_state.label_updates(optimizer, jnp.zeros(3), ""))

    presets = gx.adagrad, gx.rmsprop, gx.adam, gx.adamw, gx.nadam, gx.adamax, gx.yogi
    assert len({fingerprint(preset(0.1)) for preset in presets}) == len(presets)
    scheduled = gx.adamw(optax.cosine_decay_schedule(0.5, 10), b1=0.5, weight_decay=0.3)
    assert fingerprint(scheduled) == fingerprint(gx.adamw(0.1))


def test_a_flipped_bit_in_any_file_is_detected(saved):
    steps = store.StepStore(saved / "fit_checkpoints")
    files = read_files(steps.directory / "14/state")
    files.pop(steps.directory / "14/state/commit_success.txt", None)  # A marker that is not read.
    assert len(files) > 4
    for path, content in files.items():
        flip_bit(path)
        with pytest.raises(store.CorruptCheckpointError):
            steps.read_metadata(14)
        path.write_bytes(content)
    assert steps.read_metadata(14)["position"] == [14, 2, 0]


@pytest.mark.parametrize("damage", ["flipped", "truncated", "empty", "history"])
def test_a_corrupt_checkpoint_falls_back_to_the_previous(damage, saved):
    newest = saved / "fit_checkpoints/14"
    files = read_files(newest / "state")
    largest = max(files, key=lambda path: len(files[path]))
    if damage == "flipped":
        flip_bit(largest)
    elif damage == "truncated":
        largest.write_bytes(files[largest][:10])
    elif damage == "empty":
        shutil.rmtree(newest)
        newest.mkdir()
    else:
        flip_bit(saved / "fit_checkpoints/history.jsonl")
    assert_same_run(fit_batches(epochs=3, checkpoint_dir=saved), fit_batches(epochs=3))
    assert list_steps(saved) == ["14", *["14.corrupt"] * (damage != "history"), "21"]
    assert len(set(map(Path.read_bytes, saved.glob("*/history*")))) == 1


def test_only_corrupt_checkpoints_raise(saved):
    for path in saved.glob("*/*/state/run.json"):
        flip_bit(path)
    before = read_files(saved)
    with pytest.raises(ValueError, match=r"Every checkpoint in .* is corrupt.*run.json"):
        fit_batches(epochs=3, checkpoint_dir=saved)
    assert read_files(saved) == before


def test_the_users_own_directories_are_untouched(tmp_path):
    for name in ("epoch_1", "7"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "notes.txt").write_text("mine")
    ocp.PyTreeCheckpointer().save(tmp_path / "epoch_2", {"w": np.ones(1)})
    before = read_files(tmp_path)
    assert_same_run(fit_batches(epochs=3, checkpoint_dir=tmp_path), fit_batches(epochs=3))
    assert before.items() <= read_files(tmp_path).items()


def test_a_second_run_on_the_directory_raises(tmp_path):
    def start_second_run(_):
        with pytest.raises(RuntimeError, match="in use by another run"):
            fit_batches(epochs=1, checkpoint_dir=tmp_path)
        return 1

    assert (
        fit_batches(epochs=1, checkpoint_dir=tmp_path, eval_fn=start_second_run).history["eval"]
        == 1
    )


@pytest.mark.parametrize("make_path", [str, Path])
def test_a_remote_path_raises(make_path, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(checkpointer, "Checkpointer", lambda *_: pytest.fail("It was accepted."))
    with pytest.raises(ValueError, match="must be a local or mounted path"):
        fit(epochs=1, checkpoint_dir=make_path("gs://bucket/run"))
    assert not list(tmp_path.iterdir())


def test_sigterm_saves_and_then_reaches_the_previous_handler(tmp_path):
    saved_steps = []
    previous = signal.signal(signal.SIGTERM, lambda *_: saved_steps.extend(list_steps(tmp_path)))
    try:
        result = fit_batches(
            epochs=99,
            checkpoint_dir=tmp_path,
            checkpoint_every=1000,
            callbacks=[lambda step, _: step == 14 and signal.raise_signal(signal.SIGTERM)],
        )
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert (result.stop_reason, saved_steps) == ("sigterm", [str(result.steps)])
    assert 14 <= result.steps <= 21


def test_an_exception_saves_the_run(tmp_path):
    with pytest.raises(ZeroDivisionError):
        fit_batches(epochs=9, checkpoint_dir=tmp_path, checkpoint_every=9, eval_fn=lambda _: 1 / 0)
    assert list_steps(tmp_path) == ["7"]


def test_a_full_disk_raises_by_the_next_save_with_the_result(saved, monkeypatch):
    def fail_to_write(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space") as caught:
        patch.setattr(store, "write_durably", fail_to_write)
        fit_batches(epochs=99, checkpoint_dir=saved)
    assert caught.value.result.epochs <= 4
    assert_same_run(caught.value.result, fit_batches(epochs=caught.value.result.epochs))
    assert_same_run(fit_batches(epochs=3, checkpoint_dir=saved), fit_batches(epochs=3))


def test_training_continues_during_a_save_without_changing_it(tmp_path, monkeypatch, in_place):
    has_continued, save_step = threading.Event(), store.StepStore.save_step

    def save_after_later_steps(*arguments):
        assert has_continued.wait(60)
        save_step(*arguments)

    monkeypatch.setattr(store.StepStore, "save_step", save_after_later_steps)
    options = {"checkpoint_dir": tmp_path, "checkpoint_every_steps": 3, "log_every": 1}
    fit(BATCHES, steps=5, callbacks=[lambda step, _: step == 5 and has_continued.set()], **options)
    shutil.rmtree(tmp_path / "fit_checkpoints/5")
    assert_same_run(fit(BATCHES, steps=3, **options), fit(BATCHES, steps=3, log_every=1))


def test_a_save_writes_only_the_new_history(tmp_path):
    sizes = []
    for epochs in (1, 300):
        options = {"checkpoint_every": 1000, "eval_fn": lambda _: np.arange(100)}
        fit(epochs=epochs, checkpoint_dir=tmp_path, **options)
        sizes.append(sum(map(len, read_files(tmp_path / f"fit_checkpoints/{epochs}").values())))
    assert sizes[1] < 1.2 * sizes[0]
    assert (tmp_path / "fit_checkpoints/history.jsonl").read_text().count("99.0]") == 300
