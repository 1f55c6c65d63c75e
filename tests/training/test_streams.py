"""`fit` on iterables of batches."""

import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.training.support import (
    DATA,
    X,
    Y,
    assert_close,
    assert_matches_reference,
    assert_same_run,
    compute_loss,
    fit,
    make_batches,
    record_compilations,
    run_reference,
)

BATCHES = make_batches()


def test_a_finite_source_restarts_until_steps(any_model_size):
    result = fit(BATCHES, steps=17)
    assert_matches_reference(result, (BATCHES * 3)[:17])
    assert (result.epochs, result.stop_reason) == (2, "steps")


def test_epochs_of_a_stream_equal_those_of_its_arrays():
    result, expected = fit(BATCHES, epochs=3), fit(epochs=3, batch_size=8, shuffle=False)
    assert_close((result.params, result.history), (expected.params, expected.history))


@pytest.mark.parametrize("length", [{"steps": 100}, {"epochs": 3}])
def test_an_exhausted_generator_ends_the_run(length):
    result = fit((batch for batch in BATCHES), **length)
    assert_matches_reference(result, BATCHES)
    assert (result.epochs, result.stop_reason) == (1, "data_exhausted")


def test_an_iterator_is_not_read_beyond_steps():
    iterator = iter(BATCHES)
    fit(iterator, steps=3)
    assert next(iterator) is BATCHES[3]


@pytest.mark.parametrize("reuses_iterator", [True, False])
def test_resume_continues_an_iterator_after_an_early_stop(reuses_iterator):
    iterator = itertools.cycle(BATCHES)
    part = fit(iterator, steps=20, log_every=3, callbacks=[lambda step, _: step == 3])
    iterator = iterator if reuses_iterator else itertools.cycle(BATCHES)
    result = fit(iterator, steps=20, log_every=3, resume=part)
    assert_same_run(result, fit(itertools.cycle(BATCHES), steps=20, log_every=3))


def test_a_result_can_be_pickled_without_its_generator():
    part = pickle.loads(pickle.dumps(fit((batch for batch in BATCHES), steps=2)))
    assert_matches_reference(fit(iter(BATCHES), epochs=1, resume=part), BATCHES)


def test_resume_reads_another_iterator_from_its_start():
    part = fit(iter(BATCHES), steps=2)
    result = fit(iter(BATCHES[4:]), steps=9, resume=part)
    assert_matches_reference(result, BATCHES[:2] + BATCHES[4:])


def test_a_source_may_reuse_its_buffers(any_model_size):
    def generate_batches():
        buffers = np.empty((8, 4), np.float32), np.empty(8, np.float32)
        for batch in BATCHES[:6]:
            buffers[0][:], buffers[1][:] = batch
            yield buffers

    assert_matches_reference(fit(generate_batches(), steps=6), BATCHES[:6])


@pytest.mark.parametrize("mesh", [None, jax.make_mesh((2,), ("data",), devices=jax.devices("cpu"))])
def test_a_further_batch_shape_compiles_only_the_model(mesh, caplog):
    def compute_shifted_loss(params, batch):
        return compute_loss(params, batch) + 0.125

    batches = [(X[:size], Y[:size]) for size in (8, 8, 2, 5, 8, 2)]
    with record_compilations(caplog) as names:
        result = fit(batches, loss_fn=compute_shifted_loss, epochs=3, log_every=4, mesh=mesh)
    assert (names.count("train_steps"), names.count("evaluate_batch")) == (1, 2)
    assert_matches_reference(result, batches * 3)


def test_a_line_search_evaluates_batches_of_any_shape():
    options = {"optimizer": optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(9))}
    expected = fit(epochs=2, batch_size=30, shuffle=False, **options)
    assert_close(fit(make_batches(30), epochs=2, **options).params, expected.params)


def test_resume_continues_a_longer_generator_after_the_first_one_ended():
    part = fit(iter(BATCHES[:3]), steps=6)
    assert_matches_reference(fit(iter(BATCHES), steps=6, resume=part), BATCHES[:6])
    part = fit(iter(BATCHES[:3]), epochs=1)
    assert_matches_reference(fit(iter(BATCHES[:3]), epochs=2, resume=part), BATCHES[:3] * 2)


def test_accumulation_weighs_batches_by_their_size():
    result = fit(BATCHES, epochs=2, accumulation_steps=4)
    assert_matches_reference(result, make_batches(32) * 2)


def test_batches_may_be_device_arrays_or_lists():
    batches = [(jnp.asarray(x), y.tolist()) for x, y in BATCHES]
    assert_matches_reference(fit(iter(batches), epochs=1), BATCHES)


def test_torch_data_loader():
    torch = pytest.importorskip("torch")
    dataset = torch.utils.data.TensorDataset(*map(torch.tensor, DATA))
    result = fit(torch.utils.data.DataLoader(dataset, batch_size=8), steps=10)
    assert_matches_reference(result, (BATCHES * 2)[:10])
    assert_same_run(fit(dataset, epochs=1, batch_size=8), fit(epochs=1, batch_size=8))


def test_set_epoch_reaches_the_sampler_of_a_batch_sampler():
    data = pytest.importorskip("torch").utils.data
    dataset = list(zip(X, Y, strict=True))
    sampler = data.DistributedSampler(dataset, num_replicas=1, rank=0)
    loader = data.DataLoader(dataset, batch_sampler=data.BatchSampler(sampler, 10, False))
    result, batches = fit(loader, epochs=2), []
    for epoch in range(2):
        sampler.set_epoch(epoch)
        batches += make_batches(10, (X[list(sampler)], Y[list(sampler)]))
    assert_matches_reference(result, batches)


def test_hugging_face_dataset():
    dataset = pytest.importorskip("datasets").Dataset.from_dict({"x": X, "y": Y})
    options = {"loss_fn": lambda p, batch: compute_loss(p, (batch["x"], batch["y"])), "epochs": 2}
    assert_matches_reference(fit(dataset, batch_size=8, shuffle=False, **options), BATCHES * 2)
    assert_matches_reference(fit(dataset.batch(8), **options), BATCHES * 2)
    orders = [np.random.default_rng([0, epoch]).permutation(50) for epoch in range(2)]
    shuffled = [batch for order in orders for batch in make_batches(8, (X[order], Y[order]))]
    assert_matches_reference(fit(dataset, batch_size=8, **options), shuffled)
    with pytest.raises(ValueError, match="rows are single samples: pass batch_size"):
        fit(dataset, **options)


def test_batches_are_sharded_over_the_mesh(any_model_size):
    shard_shapes = set()

    def compute_inspected_loss(params, batch):
        jax.debug.inspect_array_sharding(
            batch[0],
            callback=lambda sharding: shard_shapes.add(sharding.shard_shape(batch[0].shape)),
        )
        return compute_loss(params, batch)

    mesh = jax.make_mesh((4,), ("data",), devices=jax.devices("cpu"))
    result = fit(BATCHES[:6], loss_fn=compute_inspected_loss, steps=8, mesh=mesh)
    assert shard_shapes == {(2, 4)}
    assert len(result.params["w"].devices()) == 4
    assert_close(result.params, run_reference((BATCHES[:6] * 2)[:8])[0])
