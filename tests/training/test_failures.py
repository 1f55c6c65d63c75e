"""Divergence, interrupts and exceptions: the run so far is never lost."""

import signal

import chex
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gsgd_optax as gx
from gsgd_optax.training.data import stream_source
from gsgd_optax.training.dispatch import Dispatcher
from tests.training.support import (
    LEARNING_RATE,
    MOMENTUM,
    OPTIMIZER,
    X,
    Y,
    assert_matches_reference,
    assert_same_run,
    compute_loss,
    fit,
    make_batches,
)

BATCHES = make_batches(10)
DATA_WITH_NAN = X, np.where(np.arange(50) == 33, np.nan, Y)


@pytest.mark.parametrize(("batch_size", "failing_step"), [(50, 38), (10, 38 * 5 + 2)])
def test_divergence_on_arrays_returns_the_last_finite_epoch(batch_size, failing_step):
    optimizer = optax.sgd(lambda k: jnp.where(k < failing_step, 0.01, jnp.inf))
    options = {"optimizer": optimizer, "batch_size": batch_size}
    with pytest.raises(gx.DivergenceError, match=f"epoch 39, at step {failing_step + 1}") as caught:
        fit(epochs=99, **options)
    assert_same_run(caught.value.result, fit(epochs=38, **options))
    assert (caught.value.result.diverged, caught.value.result.stop_reason) == (True, "diverged")


def test_divergence_on_a_stream_returns_the_last_finite_step():
    with pytest.raises(gx.DivergenceError, match=r"at step 4 \(loss nan\)") as caught:
        fit(make_batches(10, DATA_WITH_NAN), steps=99)
    assert_matches_reference(caught.value.result, BATCHES[:3])


@pytest.mark.parametrize(
    "loss_fn", [compute_loss, lambda p, batch: jnp.nan_to_num(compute_loss(p, batch))]
)
def test_a_nan_loss_or_gradient_does_not_reach_a_donated_state(loss_fn, in_place):
    with pytest.raises(gx.DivergenceError, match="at step 4") as caught:
        fit(make_batches(10, DATA_WITH_NAN), loss_fn=loss_fn, steps=99)
    assert 4 <= caught.value.result.steps <= 5
    chex.assert_tree_all_finite((caught.value.result.params, caught.value.result.opt_state))


def test_nonfinite_donated_weights_after_the_last_step_raise(in_place):
    with pytest.raises(gx.DivergenceError):
        fit(optimizer=optax.sgd(np.inf), epochs=1)


def test_a_guarded_optimizer_trains_past_a_bad_batch(any_model_size):
    options = {
        "optimizer": optax.apply_if_finite(OPTIMIZER, 99),
        "batch_size": 10,
        "shuffle": False,
    }
    result = fit(DATA_WITH_NAN, epochs=2, **options)
    chex.assert_tree_all_finite(result.history)
    chex.assert_trees_all_close(result.params, fit(BATCHES[:3] + BATCHES[4:], epochs=2).params)
    with pytest.raises(gx.DivergenceError, match="epoch 1"):
        fit((X, np.full(50, np.nan)), epochs=2, **options)


def test_ctrl_c_returns_the_finished_epochs(ctrl_c):
    def interrupt_third_epoch(step, _):
        if step == 3:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt) as caught:
        fit(epochs=9, callbacks=[interrupt_third_epoch])
    assert caught.value.result.stop_reason == "interrupted"
    assert_matches_reference(caught.value.result, [(X, Y)] * 3)


def test_ctrl_c_during_a_donating_dispatch_loses_nothing(ctrl_c, in_place, monkeypatch):
    start_steps = Dispatcher.start_steps

    def run_and_interrupt(dispatcher, state, chunk, steps, last_loss):
        output = start_steps(dispatcher, state, chunk, steps, last_loss)
        if steps.stop == 3:
            signal.raise_signal(signal.SIGINT)
        return output

    monkeypatch.setattr(Dispatcher, "start_steps", run_and_interrupt)
    with pytest.raises(KeyboardInterrupt) as caught:
        fit(BATCHES, steps=9)
    assert_matches_reference(caught.value.result, BATCHES[:3])


@pytest.mark.parametrize("make_output", [lambda: 1 / 0, lambda: np.zeros(2), lambda: "text"])
def test_a_failing_eval_fn_raises_at_once_with_the_result(make_output, any_model_size):
    outputs = iter([lambda: 1.0, make_output])
    with pytest.raises((ZeroDivisionError, ValueError, TypeError)) as caught:
        fit(BATCHES, epochs=9, eval_fn=lambda _: next(outputs)())
    assert_matches_reference(caught.value.result, BATCHES * 2)
    np.testing.assert_array_equal(caught.value.result.history["eval"], [1, np.nan])


def test_a_failing_source_raises_after_all_its_batches_are_used(any_model_size):
    def generate_batches():
        yield from BATCHES
        raise OSError("The connection was lost.")

    with pytest.raises(OSError, match="connection") as caught:
        fit(generate_batches(), steps=99)
    assert_matches_reference(caught.value.result, BATCHES)
    assert caught.value.result.stop_reason == "error"


@pytest.mark.parametrize("accumulation_steps", [1, 2])
def test_ctrl_c_during_a_read_loses_no_batch_of_an_iterator(accumulation_steps):
    def get_batch(index):
        if index is None:
            raise KeyboardInterrupt
        return BATCHES[index]

    iterator = map(get_batch, [0, 1, 2, 3, 4, 0, 1, None, 2, 3, 4])
    options = {"epochs": 1, "accumulation_steps": accumulation_steps}
    with pytest.raises(KeyboardInterrupt) as caught:
        fit(iterator, **options)
    result = fit(iterator, resume=caught.value.result, **options)
    assert_same_run(result, fit(iter(BATCHES * 2), **options))


def test_an_iterator_resumes_at_the_step_that_diverged(monkeypatch):
    """The loop has then read the next chunk, and the run must not continue after that one."""
    monkeypatch.setattr(stream_source, "_MAX_CHUNK_STEP_COUNT", 2)
    iterator = iter(BATCHES * 2)
    diverging, constant = (
        optax.sgd(lambda k, rate=rate: jnp.where(k < 2, LEARNING_RATE, rate), MOMENTUM)
        for rate in jnp.array([np.inf, LEARNING_RATE])
    )
    with pytest.raises(gx.DivergenceError, match="at step 3") as caught:
        fit(iterator, optimizer=diverging, steps=10)
    result = fit(iterator, optimizer=constant, steps=10, resume=caught.value.result)
    assert_matches_reference(result, BATCHES * 2)


def test_a_rejected_nonfinite_trial_is_not_divergence():
    arguments = lambda w, _: 100 * w - jnp.log(w), np.zeros(1), gx.auto_full_batch()
    result = gx.fit(arguments[0], jnp.ones(()), *arguments[1:], epochs=60)
    assert np.isnan(result.history["loss"]).any()
    chex.assert_trees_all_close(result.params, 0.01, rtol=1e-3)
    with pytest.raises(gx.DivergenceError, match="at step 1 "):
        gx.fit(arguments[0], -jnp.ones(()), *arguments[1:], epochs=60)
