"""Steps, metrics, callbacks and evaluation."""

import chex
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gsgd_optax as gx
from tests.training.support import (
    assert_close,
    assert_matches_reference,
    assert_same_run,
    compute_loss,
    fit,
    make_batches,
    make_shuffled_batches,
    run_reference,
)

BATCHES = make_batches(10)


def compute_loss_and_metrics(params, batch):
    loss = compute_loss(params, batch)
    return loss, {"loss": 2 * loss, "target": {"mean": batch[1].mean()}, "x": batch[0].mean(0)}


def test_callbacks_receive_the_means_since_the_last_row():
    calls, batches = [], make_shuffled_batches(8, 2)[:12]
    result = fit(
        loss_fn=compute_loss_and_metrics,
        optimizer=optax.inject_hyperparams(optax.sgd)(0.05, 0.5),
        has_aux=True,
        steps=12,
        batch_size=8,
        log_every=5,
        callbacks=[lambda *arguments: calls.append(arguments)],
    )
    _, losses, sizes, grad_norms = run_reference(batches)
    assert [step for step, _ in calls] == result.history["step"].tolist() == [5, 10, 12]
    assert result.history["step"].dtype.kind == "i"
    for index, (step, metrics) in enumerate(calls):
        steps = slice(5 * index, step)
        loss, grad_norm = (np.average(x[steps], weights=sizes[steps]) for x in (losses, grad_norms))
        x, y = map(np.concatenate, zip(*batches[steps], strict=True))
        expected = {"loss": loss, "train_loss": 2 * loss, "grad_norm": grad_norm}
        expected |= {"learning_rate": 0.05, "target/mean": y.mean(), "x": x.mean(0)}
        assert_close(metrics, expected)
        assert_close({name: result.history[name][index] for name in expected}, expected)
    assert type(calls[0][1]["loss"]) is float


def test_metrics_beside_model_state():
    def compute_counting_loss(params, count, batch, key):
        return compute_loss(params, batch), (count + 0.5, {"count": count})

    options = {"has_aux": True, "model_state": 0, "steps": 3, "log_every": 1}
    result = fit(BATCHES, loss_fn=compute_counting_loss, **options)
    assert (result.history["count"].tolist(), result.model_state) == ([0, 0.5, 1], 1.5)


def test_a_truthy_callback_stops_at_its_step(any_model_size):
    result = fit(BATCHES, steps=99, log_every=4, callbacks=[lambda step, _: step >= 8])
    assert_matches_reference(result, (BATCHES * 2)[:8])
    assert result.stop_reason == "callback"


def test_callbacks_run_each_epoch_by_default():
    calls = []
    fit(BATCHES, epochs=2, eval_fn=lambda _: 7, callbacks=[lambda *a: calls.append(a)])
    expected_names = {"loss", "grad_norm", "eval"}
    assert [(step, set(m)) for step, m in calls] == [(5, expected_names), (10, expected_names)]


def test_evaluations_have_their_own_rows_and_include_the_end():
    result = fit(BATCHES, steps=11, log_every=4, eval_every=6, eval_fn=lambda p: {"loss": p["b"]})
    assert result.history["step"].tolist() == [4, 6, 8, 11]
    first, last = (run_reference((BATCHES * 3)[:count])[0]["b"] for count in (6, 11))
    assert_close(result.history["eval_loss"], np.array([np.nan, first, np.nan, last]))
    assert gx.plot.convergence(result, key="eval_loss").lines[0].get_xdata().tolist() == [6, 11]


def test_resuming_between_rows_gives_the_history_of_the_longer_run():
    options = {"log_every": 4, "eval_every": 8, "eval_fn": lambda params: params["b"]}
    part = fit(BATCHES, steps=6, **options)
    assert part.history["step"].tolist() == [4, 6]
    assert_same_run(
        fit(BATCHES, steps=13, resume=part, **options), fit(BATCHES, steps=13, **options)
    )


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_early_stopping_keeps_the_best_params(mode, sign, any_model_size):
    scores = iter([np.nan, 5, 3, 4, 2, 2, np.nan, 9, 0])
    result = fit(
        BATCHES,
        steps=99,
        eval_every=2,
        eval_fn=lambda _: {"score": sign * next(scores)},
        best_metric="score",
        best_mode=mode,
        early_stopping_rounds=3,
    )
    assert (result.stop_reason, result.steps, result.best_step) == ("early_stopping", 16, 10)
    assert_close(result.best_params, run_reference(BATCHES * 2)[0])


def test_learning_rate_is_that_of_the_last_step_of_a_row():
    optimizer = gx.sgd(lambda k: 0.1 / (1 + k))
    history = fit(optimizer=optimizer, epochs=40, batch_size=25).history
    chex.assert_trees_all_close(history["learning_rate"], 0.1 / (2 * jnp.arange(1, 41)), rtol=1e-6)
