"""`fit` on arrays, against literal loops."""

import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.optimize import lsq_linear

import gsgd_optax as gx
from gsgd_optax.training import loop
from gsgd_optax.training.data import array_source
from gsgd_optax.training.dispatch import Dispatcher
from tests.training.support import (
    DATA,
    OPTIMIZER,
    PARAMS,
    TRUE_WEIGHTS,
    X,
    Y,
    assert_close,
    assert_matches_reference,
    assert_same_run,
    compute_loss,
    fit,
    make_batches,
    make_shuffled_batches,
    record_compilations,
    run_reference,
)


@pytest.mark.parametrize(("batch_size", "seed"), [(8, 0), (8, 2**32 - 1), (50, 0)])
def test_epochs_match_the_literal_loop(batch_size, seed, any_model_size):
    result = fit(epochs=30, batch_size=batch_size, seed=seed)
    batches = make_shuffled_batches(batch_size, 30, seed)
    _, losses, sizes, _ = run_reference(batches)
    assert_matches_reference(result, batches)
    assert_close(result.history, {"loss": (losses * sizes).reshape(30, -1).sum(1) / 50})
    assert (result.epochs, result.stop_reason) == (30, "epochs")


def test_each_batch_has_its_true_size_and_the_documented_key():
    def record_batch(w, rows, batch, key):
        row = jnp.array([len(batch), batch.sum(), jax.random.uniform(key)])
        return w**2, jnp.vstack([rows[1:], row])

    options = {"epochs": 2, "batch_size": 4, "shuffle": False, "model_state": np.zeros((6, 3))}
    rows = gx.fit(record_batch, jnp.ones(()), np.arange(10), OPTIMIZER, **options).model_state
    assert rows[:, :2].tolist() == [[4, 6], [4, 22], [2, 17]] * 2
    assert len(set(rows[:, 2].tolist())) == 6
    last_key = jax.random.fold_in(jax.random.fold_in(jax.random.key(0), 1), 2)
    assert rows[-1, 2] == jax.random.uniform(last_key)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.lbfgs(),
        optax.contrib.schedule_free_adamw(0.3),
        optax.partition(
            {"w": gx.sgd(1.0, policy=gx.policies.cauchy()), "b": optax.polyak_sgd(0.3)},
            {"w": "w", "b": "b"},
        ),
        optax.contrib.sophia(0.1, b1=0.5, weight_decay=0, gamma=1.0, update_interval=1),
        optax.chain(
            optax.clip(100.0),
            optax.contrib.sam(optax.sgd(0.2), optax.sgd(0.1), opaque_mode=True),
        ),
    ],
    ids=["lbfgs", "schedule_free", "policies", "sophia", "sam"],
)
def test_optimizers_receive_the_extra_arguments(optimizer):
    result = fit(optimizer=optimizer, epochs=100, batch_size=25)
    assert_close(result.params, {"w": TRUE_WEIGHTS, "b": 1.0}, 0.01)


def test_multi_steps_passes_the_mean_loss_of_the_accumulated_batches():
    """One of 5 batches is skipped, so that updates span epochs and a resume."""
    rows, weights = np.tile(np.r_[0:10, 20:50], 3).reshape(4, 30), np.zeros(5)
    for features, targets in zip(np.c_[X, np.ones(50)][rows], Y[rows], strict=True):
        error = features @ weights - targets
        grad = error @ features / 30
        weights = weights - np.mean(error**2) / 2 / (grad @ grad) * grad
    polyak = gx.sgd(1e3, policy=gx.policies.polyak())
    optimizer = optax.MultiSteps(polyak, 3, should_skip_update_fn=optax.skip_not_finite)
    data, result = (X, np.where(np.arange(50) == 17, np.nan, Y)), None
    for epochs in (1, 3):
        options = {"epochs": epochs, "batch_size": 10, "shuffle": False, "resume": result}
        result = fit(data, optimizer=optimizer, **options)
    assert_close(result.params, {"w": weights[:4], "b": weights[4]})


def test_resume_continues_exactly_and_leaves_its_inputs_valid(any_model_size):
    evaluated = []

    def record_and_evaluate(params):
        evaluated.append(params)
        return {"loss": compute_loss(params, DATA)}

    params = jax.tree.map(jnp.asarray, PARAMS)
    options = {"params": params, "optimizer": gx.nesterov(0.02), "batch_size": 10}
    whole, part = (fit(epochs=epochs, eval_fn=record_and_evaluate, **options) for epochs in (5, 2))
    for _ in range(2):
        assert_same_run(fit(epochs=5, eval_fn=record_and_evaluate, resume=part, **options), whole)
    chex.assert_trees_all_equal((evaluated[1], evaluated[4]), (part.params, whole.params))
    with pytest.raises(ValueError, match=r"resume does not match.*seed=0 stored, seed=1 passed"):
        fit(epochs=5, resume=part, seed=1, **options)
    with pytest.raises(ValueError, match="epochs is 1, but the run has finished 2"):
        fit(epochs=1, resume=part, **options)


def test_opt_state_continues_a_manual_loop(any_model_size):
    batches, params, state = make_batches(), PARAMS, OPTIMIZER.init(PARAMS)
    for batch in batches[:2]:
        updates, state = OPTIMIZER.update(jax.grad(compute_loss)(params, batch), state)
        params = optax.apply_updates(params, updates)
    result = fit(batches[2:], params=params, opt_state=state, epochs=1)
    assert_close(result.params, run_reference(batches)[0])
    chex.assert_tree_all_finite((params, state))
    with pytest.raises(ValueError, match=r"opt_state is not a state of this.*import_state"):
        fit(opt_state=optax.adam(0.1).init(PARAMS), epochs=1)


def test_opt_state_of_a_result_continues_from_the_lookahead_point():
    options = {"optimizer": gx.nesterov(0.02), "batch_size": 10, "shuffle": False}
    first = fit(epochs=1, **options)
    second = fit(epochs=1, params=first.train_params, opt_state=first.opt_state, **options)
    chex.assert_trees_all_equal(second.params, fit(epochs=2, **options).params)

    arrays = first.params, first.opt_state
    original, copied = (
        fit(epochs=1, params=params, opt_state=opt_state, **options)
        for params, opt_state in (arrays, jax.tree.map(jnp.copy, arrays))
    )
    assert_same_run(original, copied)


@pytest.mark.parametrize("batch_size", [None, 25])
def test_tol_is_relative_at_any_loss_scale(batch_size):
    data, epochs = (X, Y + np.sin(np.arange(50), dtype=np.float32)), set()
    for scale in (1.0, 2.0**-24):
        # As arrays, the two scales share a compilation.
        factors = jnp.array([scale, 1 / scale])
        result = fit(
            data,
            loss_fn=lambda params, batch, factors=factors: factors[0] * compute_loss(params, batch),
            optimizer=optax.sgd(lambda _, factors=factors: 0.1 * factors[1]),
            epochs=500,
            batch_size=batch_size,
            shuffle=False,
            tol=1e-3,
        )
        changes = abs(np.diff(result.history["loss"])) / result.history["loss"][1:]
        assert changes[-1] <= 1e-3 < changes[:-1].min()
        assert result.stop_reason == "tol"
        epochs.add(result.epochs)
    assert len(epochs) == 1


def test_grad_tol_returns_the_first_point_with_a_small_gradient(any_model_size):
    def get_gradient_norm(step_count):
        params = run_reference([DATA] * step_count)[0]
        error = X @ params["w"] + params["b"] - Y
        return abs(error @ np.c_[X, np.ones(50)] / 50).max()

    result = fit(epochs=5000, grad_tol=1e-3)
    assert result.stop_reason == "grad_tol"
    assert get_gradient_norm(result.steps) <= 1e-3 < get_gradient_norm(result.steps - 1)
    assert_matches_reference(result, [DATA] * len(result.history["loss"]))


def test_full_batch_steps_share_dispatches(monkeypatch):
    dispatches, start_steps = [], Dispatcher.start_steps
    monkeypatch.setattr(loop, "SEGMENT_SECONDS", 1e6)
    monkeypatch.setattr(
        Dispatcher, "start_steps", lambda *a: dispatches.append(None) or start_steps(*a)
    )
    assert fit(optimizer=optax.sgd(0.01), epochs=5000, grad_tol=1e-3).steps > 500
    assert len(dispatches) < 10


@pytest.mark.parametrize(("batch_size", "step_size"), [(4, 12), (None, 50)])
def test_accumulation_equals_the_large_batch(batch_size, step_size):
    result = fit(epochs=2, batch_size=batch_size, accumulation_steps=3)
    assert_matches_reference(result, make_shuffled_batches(step_size, 2))


def test_equal_computations_compile_once(caplog):
    fit(epochs=1, batch_size=8)
    with record_compilations(caplog) as names:
        fit((X + 1, Y), loss_fn=lambda *a: compute_loss(*a), epochs=3, batch_size=8, seed=1)
    assert not names


def test_a_changed_host_callback_is_used():
    for value in (1.0, 2.0):

        def compute_distance(w, _, value=value):
            target = jax.pure_callback(lambda: np.float32(value), jax.ShapeDtypeStruct((), "f4"))
            return (w - target) ** 2 / 2

        arguments = compute_distance, np.zeros(()), np.zeros(1), optax.sgd(1.0)
        assert gx.fit(*arguments, epochs=1).params == value


@pytest.mark.parametrize("make_value", [float, np.array, jnp.array])
def test_a_changed_closure_value_is_used(make_value):
    def compute_distance(w, _):
        return (w - target) ** 2 / 2

    for value in (1.0, 2.0):
        target, arguments = make_value(value), (compute_distance, np.zeros(()), np.zeros(1))
        assert gx.fit(*arguments, optax.sgd(1.0), epochs=1).params == value


def test_progress_bar_shows_on_a_terminal_only(capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    for is_terminal in (False, True):
        monkeypatch.setattr("sys.stderr.isatty", lambda answer=is_terminal: answer)
        fit(epochs=3)
        fit(make_batches(10), steps=12)
        output = capsys.readouterr().err
        assert ("3/3" in output, "12/12" in output) == (is_terminal, is_terminal)


def test_chunked_transfer_gives_the_same_result(monkeypatch):
    resident = fit(epochs=3, batch_size=8)
    monkeypatch.setattr(array_source, "TRANSFER_BYTES", 700)
    assert_same_run(fit(epochs=3, batch_size=8), resident)


def test_a_memory_map_is_never_on_the_device_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(array_source, "TRANSFER_BYTES", 2**16)
    x = np.memmap(tmp_path / "x", np.float32, "w+", shape=(400, 1000))
    x[:], live_bytes, transfer = 1, [], array_source.ArraySource._transfer_samples

    def measure_transfer(*arguments):
        live_bytes.append(sum(a.nbytes for a in jax.live_arrays() if a.shape[-1:] == (1000,)))
        return transfer(*arguments)

    monkeypatch.setattr(array_source.ArraySource, "_transfer_samples", measure_transfer)
    arguments = lambda w, batch: jnp.mean((batch - w) ** 2), jnp.zeros(()), x, optax.sgd(0.2)
    assert_close(gx.fit(*arguments, epochs=1, batch_size=8).params, 1.0)
    assert 0 < max(live_bytes) <= 5 * 2**16


def test_a_convolution_gives_the_same_result():
    convolve = jax.jit(lambda x, kernel: jax.lax.conv(x, kernel, (1,), "VALID"))

    def compute_convolved_loss(params, batch):
        prediction = convolve(batch[0][:, None], params["w"][None, None])
        return jnp.mean((prediction[:, 0, 0] + params["b"] - batch[1]) ** 2) / 2

    result = fit(loss_fn=compute_convolved_loss, epochs=2, batch_size=8)
    assert_matches_reference(result, make_shuffled_batches(8, 2))


def test_grad_tol_with_bounds_stops_on_the_projected_gradient():
    """The unconstrained optimum has w[1] = -2, so the gradient does not vanish at the bound."""
    result = fit(optimizer=gx.auto_full_batch(bounds=(-1.0, 9.0)), epochs=500, grad_tol=1e-3)
    expected = lsq_linear(np.c_[X, np.ones(50)], Y, (-1, 9)).x
    assert (result.stop_reason, result.params["w"][1]) == ("grad_tol", -1)
    assert_close(result.params, {"w": expected[:4], "b": expected[4]}, 3e-3)
