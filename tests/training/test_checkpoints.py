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
from absl import flags

import gsgd_optax as gx
from gsgd_optax.training.checkpoints import storage
from tests.training.support import (
    PARAMS,
    X,
    Y,
    assert_close,
    assert_matches_reference,
    assert_same_run,
    compute_loss,
    fit,
    make_batches,
)

BATCHES = make_batches(10)
fit_batches = functools.partial(fit, batch_size=8)


def read_files(directory):
    paths = (
        path
        for path in directory.rglob("*")
        if path.is_file() and path.name not in ("lock", "owner")
    )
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
    with pytest.raises(ValueError, match="run is complete, but the values of data differ"):
        fit(iter(BATCHES[1:]), steps=3, checkpoint_dir=tmp_path)
    for batches, reason in [(BATCHES, "data_exhausted")] * 2 + [(BATCHES * 3, "steps")]:
        result = fit(iter(batches), steps=9, checkpoint_dir=tmp_path)
        assert_same_run(result, fit(iter(batches), steps=9))
        assert result.stop_reason == reason


def test_a_generator_without_a_seed_resumes_with_a_warning(tmp_path, caplog):
    fit(iter(BATCHES), steps=2, checkpoint_dir=tmp_path)
    result = fit(iter(BATCHES[::-1]), steps=4, checkpoint_dir=tmp_path)
    assert_matches_reference(result, BATCHES[:2] + BATCHES[::-1][:2])
    assert "although the values of data differ" in caplog.text


def test_a_changed_loss_is_detected_at_weights_near_the_edge_of_its_domain(tmp_path):
    arguments = np.full(8, 1e-4), np.zeros(1), optax.sgd(0.0)
    gx.fit(lambda w, _: -jnp.log(w).sum(), *arguments, epochs=1, checkpoint_dir=tmp_path)
    with pytest.raises(ValueError, match=r"loss_fn.* differs"):
        gx.fit(lambda w, _: -jnp.log(w).mean(), *arguments, epochs=2, checkpoint_dir=tmp_path)


class RandomBatches:
    """An iterator whose state is a live dict, binary data, or that of a NumPy generator."""

    def __init__(self, kind, seed=0):
        self.kind, self.counter = kind, {"index": 200}
        self.rng = np.random.Generator(np.random.MT19937(seed))

    def __iter__(self):
        return self

    def __next__(self):
        self.counter["index"] += 1
        index = self.rng.integers(5) if self.kind == "numpy" else self.counter["index"] % 5
        return BATCHES[index]

    def get_state(self):
        states = {"bytes": bytes([self.counter["index"]]), "numpy": self.rng.bit_generator.state}
        return (states | {"dict": self.counter, "object": Path()})[self.kind]

    def set_state(self, state):
        if self.kind == "numpy":
            self.rng.bit_generator.state = state
        else:
            self.counter = {"index": state[0]} if self.kind == "bytes" else state


@pytest.mark.parametrize("kind", ["dict", "bytes", "numpy"])
def test_an_iterator_resumes_from_its_state_whatever_its_new_seed(kind, tmp_path):
    fit(RandomBatches(kind), steps=7, checkpoint_dir=tmp_path)
    result = fit(RandomBatches(kind, seed=1), steps=12, checkpoint_dir=tmp_path)
    assert_same_run(result, fit(RandomBatches(kind), steps=12))


def test_an_iterator_state_that_is_not_data_raises_before_the_first_step(tmp_path):
    with pytest.raises(TypeError, match=r"has a pathlib.*let get_state return") as caught:
        fit(RandomBatches("object"), steps=7, checkpoint_dir=tmp_path)
    assert not hasattr(caught.value, "result")


def test_a_grain_loader_whose_source_has_the_default_repr_resumes(tmp_path):
    grain = pytest.importorskip("grain")
    flags.FLAGS.mark_as_parsed()

    class Source:
        def __len__(self):
            return len(X)

        def __getitem__(self, index):
            return X[index], Y[index]

    loaders = [
        grain.DataLoader(
            data_source=Source(),
            sampler=grain.samplers.IndexSampler(len(X), shuffle=True, seed=0),
            operations=[grain.transforms.Batch(10)],
        )
        for _ in range(2)
    ]
    fit(loaders[0], steps=7, checkpoint_dir=tmp_path)
    assert_same_run(fit(loaders[1], steps=12, checkpoint_dir=tmp_path), fit(loaders[0], steps=12))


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
    for epochs, mesh in (
        (1, None),
        (2, jax.make_mesh((4,), ("data",), devices=jax.devices("cpu"))),
        (3, None),
    ):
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
        ({"data": (X, -Y), "allow_changes": ["data"], "loss_fn": lambda p, _: p["b"]}, "loss_fn"),
        (
            {"optimizer": optax.sgd(0.05, 0.5, nesterov=True), "epochs": 2},
            "is complete, but the opt",
        ),
        ({"optimizer": optax.sgd(0.01, 0.5), "epochs": 2}, r"allow_changes=\['optimizer'\]"),
        ({"optimizer": optax.adam(0.1)}, "opt_state"),
        ({"params": PARAMS | {"b": np.zeros(1)}}, r"params\['b'\]=float32\[\] stored"),
        ({"params": PARAMS | {"table": np.arange(3)}}, "not trained differ"),
        ({"allow_changes": "data"}, "allow_changes must be a list"),
    ],
)
def test_another_run_raises_and_changes_no_file(changes, message, saved):
    before = read_files(saved)
    with pytest.raises(ValueError, match=message):
        fit_batches(**{"epochs": 3, "checkpoint_dir": saved} | changes)
    assert read_files(saved) == before


@pytest.mark.parametrize(
    "changes",
    [
        {"optimizer": optax.sgd(0.01, 0.9), "allow_changes": ["optimizer"]},
        {
            "loss_fn": lambda p, b: (
                jnp.sum((p["b"] - b[1] + (p["w"] * b[0]).sum(1)) ** 2) / 2 / len(b[1])
            )
        },
        {"loss_fn": lambda p, b: (jax.jit(compute_loss)(p, b), {"b": p["b"]}), "has_aux": True},
        {"data": (X, -Y), "allow_changes": ["data"]},
    ],
    ids=["hyperparameters", "rearranged loss", "equivalent loss", "allow_changes"],
)
def test_a_permitted_change_resumes(changes, saved):
    result = fit_batches(epochs=2, checkpoint_dir=saved, **changes)
    assert_same_run(result, fit_batches(epochs=2))


def test_a_run_continues_with_new_hyperparameters(tmp_path, caplog):
    first, second = (gx.adamw(0.1, weight_decay=x) for x in (0.0, 0.1))
    part = fit_batches(optimizer=first, epochs=1, checkpoint_dir=tmp_path)
    result = fit_batches(optimizer=second, epochs=2, checkpoint_dir=tmp_path)
    assert_same_run(result, fit_batches(optimizer=second, epochs=2, resume=part))
    assert "although the optimizer or its hyperparameters differ" in caplog.text


def test_a_flipped_bit_in_any_file_is_detected(saved):
    steps = storage.StepStore(saved)
    files = read_files(saved / "fit_checkpoints/14/state")
    assert len(files) > 4
    for path, content in files.items():
        flip_bit(path)
        with pytest.raises(storage.CorruptCheckpointError):
            steps.read_metadata(14)
        path.write_bytes(content)
    assert steps.read_metadata(14)["position"] == [14, 2, 0]


@pytest.mark.parametrize("damage", ["flipped", "truncated", "empty"])
def test_a_corrupt_checkpoint_falls_back_to_the_previous(damage, saved):
    newest = saved / "fit_checkpoints/14"
    files = read_files(newest / "state")
    largest = max(files, key=lambda path: len(files[path]))
    if damage == "flipped":
        flip_bit(largest)
    elif damage == "truncated":
        largest.write_bytes(files[largest][:10])
    else:
        shutil.rmtree(newest)
        newest.mkdir()
    assert_same_run(fit_batches(epochs=3, checkpoint_dir=saved), fit_batches(epochs=3))
    assert list_steps(saved) == ["14", "14.corrupt", "21"]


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


def test_sigterm_interrupts_a_blocked_stream(tmp_path):
    def generate_batches():
        yield from BATCHES
        signal.raise_signal(signal.SIGTERM)
        threading.Event().wait(60)
        pytest.fail("The read was not interrupted.")

    previous = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        result = fit(generate_batches(), steps=99, checkpoint_dir=tmp_path)
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert (result.stop_reason, list_steps(tmp_path)) == ("sigterm", [str(result.steps)])
    assert_matches_reference(result, BATCHES[: result.steps])


def test_an_exception_saves_the_run(tmp_path):
    with pytest.raises(ZeroDivisionError):
        fit_batches(epochs=9, checkpoint_dir=tmp_path, checkpoint_every=9, eval_fn=lambda _: 1 / 0)
    assert list_steps(tmp_path) == ["7"]


def test_a_full_disk_raises_by_the_next_save_with_the_result(saved, monkeypatch):
    write_file = storage.StepStore.write_file

    def fail_to_write(store, name, content):
        if name.endswith(".json"):
            raise OSError(errno.ENOSPC, "No space left on device")
        write_file(store, name, content)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space") as caught:
        patch.setattr(storage.StepStore, "write_file", fail_to_write)
        fit_batches(epochs=99, checkpoint_dir=saved)
    assert caught.value.result.epochs <= 4
    assert_same_run(caught.value.result, fit_batches(epochs=caught.value.result.epochs))
    assert_same_run(fit_batches(epochs=3, checkpoint_dir=saved), fit_batches(epochs=3))


def test_training_continues_during_a_save_without_changing_it(tmp_path, monkeypatch, in_place):
    has_continued, start_save = threading.Event(), storage.StepStore.start_save

    def save_after_later_steps(*arguments):
        assert arguments[1] != 3 or has_continued.wait(60)
        start_save(*arguments)

    monkeypatch.setattr(storage.StepStore, "start_save", save_after_later_steps)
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
    blocks = sorted(tmp_path.glob("*/history*/*"))
    assert [path.read_text().count("99.0]") for path in blocks] == [300, 300]

    flip_bit(blocks[0])
    result = fit(epochs=301, checkpoint_dir=tmp_path, **options)
    assert_same_run(result, fit(epochs=301, **options))
    assert blocks[0].read_bytes() == blocks[1].read_bytes()
