"""A sweep equals its separate fits."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gsgd_optax as gx
from gsgd_optax.training import sweep as sweep_module
from tests.training.support import DATA, PARAMS, assert_close, compute_loss, fit, make_batches

PROBLEM = compute_loss, PARAMS, DATA


def test_each_point_equals_its_own_fit_and_can_be_resumed():
    grid = {"learning_rate": np.array([0.01, 0.1, 0.03]), "nesterov": [False, True]}

    def make_optimizer(**point):
        return gx.sgd(momentum=0.5, **point)

    options = {"batch_size": 16, "seed": 3}
    runs = gx.sweep(*PROBLEM, make_optimizer, grid, epochs=2, max_parallel=2, **options)
    assert runs.hyperparams[1] == {"learning_rate": 0.01, "nesterov": True}
    for index in (2, 5):
        options["optimizer"] = make_optimizer(**runs.hyperparams[index])
        result, expected = runs.results[index], fit(epochs=2, **options)
        assert_close((result.params, result.history), (expected.params, expected.history))
        assert_close(runs.losses[index], compute_loss(expected.params, DATA))
    assert_close(*(fit(epochs=3, resume=run, **options).params for run in (result, expected)))
    assert runs.best is runs.results[runs.hyperparams.index(runs.best_hyperparams)]


def test_a_stream_equals_its_arrays():
    options = {"make_optimizer": optax.sgd, "grid": {"learning_rate": [0.01, 0.1]}, "epochs": 2}
    streamed = gx.sweep(compute_loss, PARAMS, make_batches(), **options)
    expected = fit(make_batches(), optimizer=optax.sgd(0.1), epochs=2)
    assert_close(streamed.best.params, expected.params)
    assert_close(streamed.losses[1], compute_loss(expected.params, DATA))
    with pytest.raises(TypeError, match="can be read only once"):
        gx.sweep(compute_loss, PARAMS, iter(make_batches()), **options)


def test_a_diverged_run_is_marked_and_never_best():
    runs = gx.sweep(*PROBLEM, optax.sgd, {"learning_rate": [1e6, 0.01, 0.3]}, epochs=9)
    assert [result.diverged for result in runs.results] == [True, False, False]
    assert runs.best_hyperparams == {"learning_rate": 0.3}
    assert 0 < runs.results[0].epochs == len(runs.results[0].history["loss"]) < 9
    assert np.isfinite(runs.results[0].params["w"]).all()
    assert len(gx.plot.sweep(runs).lines[1].get_xdata()) == 1
    with pytest.raises(gx.DivergenceError, match="Every run"):
        gx.sweep(*PROBLEM, optax.sgd, {"learning_rate": [1e6, 1e7, 1e8]}, epochs=9)


def test_runs_are_ranked_by_the_final_iterate():
    # After one full-batch epoch every history is the same: the initial loss.
    runs = gx.sweep(*PROBLEM, optax.sgd, {"learning_rate": [5.0, 0.8, 0.1]}, epochs=1)
    assert runs.best_hyperparams == {"learning_rate": 0.8}


def test_a_grid_larger_than_memory_is_split_and_closures_are_read_again(monkeypatch):
    run_counts, make_runs = [], sweep_module.train_parallel_runs
    monkeypatch.setattr(sweep_module, "_get_free_bytes", lambda: 3_000_000)
    monkeypatch.setattr(
        sweep_module, "train_parallel_runs", lambda *a: run_counts.append(a[4]) or make_runs(*a)
    )
    learning_rates = np.array([0.1, 0.2, 0.3, 0.4, 0.5])
    arguments = lambda w, _: jnp.sum((w - target) ** 2), jnp.zeros(30_000), np.zeros(1), optax.sgd
    for target in (jnp.array(1.0), jnp.array(2.0)):
        runs = gx.sweep(*arguments, {"learning_rate": learning_rates}, epochs=1)
        assert_close(np.array([run.params[0] for run in runs.results]), 2 * target * learning_rates)
    assert 1 < run_counts[0] < 5


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({}, "grid must be a dict"),
        ({"learning_rate": 0.1}, r"grid\['learning_rate'\] must be a list"),
        ({"learning_rate": []}, "at least one value"),
        ({"learning_rate": [0.1], "b1": [0.9, 1.5]}, "b1 must be in .* got 1.5"),
    ],
)
def test_an_invalid_grid_raises(grid, message):
    with pytest.raises(ValueError, match=message):
        gx.sweep(*PROBLEM, gx.adam, grid, epochs=1)
