"""A compiled training loop, vectorized over seeds and settings, with the run length traced."""

import collections
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gsgd_optax as gx

CHUNK_STEP_COUNT = 10
# Autotuning would run kernels while another process is being timed.
COMPILER_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
jit = functools.partial(jax.jit, compiler_options=COMPILER_OPTIONS)


@functools.cache
def sample_batch_indices(sample_count, batch_size, step_count, seed):
    rng, index_count = np.random.default_rng(seed), batch_size * step_count
    epochs = [rng.permutation(sample_count) for _ in range(index_count // sample_count + 1)]
    return np.concatenate(epochs)[:index_count].reshape(step_count, -1).astype(np.int32)


class Trainer:
    """Trains `run_count` models at once with `create_optimizer(step_count, **settings)`.

    The settings `initial_scale` and `loss_scale` multiply the initial weights and the loss instead.
    """

    def __init__(self, workload, create_optimizer, run_count, param_dtype=jnp.float32):
        self.workload, self._create_optimizer = workload, create_optimizer
        self.run_count, self.param_dtype = run_count, param_dtype
        self.dataset = jax.device_put(workload.load_dataset())
        self.init_runs = jit(self._init_runs)
        self.train_chunk = jit(self._train_chunk, donate_argnums=0)
        self.evaluate_runs = jit(self._evaluate_runs)

    def create_optimizer(self, step_count, initial_scale=1, loss_scale=1, **settings):
        return self._create_optimizer(step_count, **settings)

    def _map_runs(self, function, in_axes, out_axes=0):
        if self.run_count > 1:
            return jax.vmap(function, in_axes, out_axes)
        # A single run keeps its arrays unbatched, so that it is timed as a user's loop would be.
        return lambda carry, inputs: function(carry, jax.tree.map(lambda x: x[0], inputs))

    def _init_runs(self, settings, seeds, step_count, dataset):
        def init_run(_, inputs):
            params, variables = workload.init_variables(inputs[1], dataset)
            params = optax.tree.scale(inputs[0].get("initial_scale", 1), params)
            params = optax.tree.cast(params, self.param_dtype)
            return params, self.create_optimizer(step_count, **inputs[0]).init(params), variables

        workload, inputs = self.workload, (settings, seeds)
        shapes = jax.eval_shape(init_run, None, jax.tree.map(lambda x: x[0], inputs))
        # Counters stay unbatched: under `vmap` a `cond` on a batched one would run both branches.
        self.carry_axes = jax.tree.map(
            lambda x: None if x.shape == () and x.dtype == jnp.int32 else 0, shapes
        )
        return self._map_runs(init_run, 0, self.carry_axes)(None, inputs)

    def _train_chunk(self, carry, settings, indices, step_count, dataset):
        def train_step(carry, inputs):
            (params, state, variables), (settings, indices) = carry, inputs
            batch = jax.tree.map(lambda x: x[indices], dataset.train)
            compute_grads = jax.grad(self.workload.compute_loss, has_aux=True)
            grads, variables = compute_grads(params, variables, batch, dataset)
            grads = optax.tree.scale(settings.get("loss_scale", 1), grads)
            optimizer = self.create_optimizer(step_count, **settings)
            updates, state = optimizer.update(grads, state, params)
            return optax.apply_updates(params, updates), state, variables

        step = self._map_runs(train_step, (self.carry_axes, 0), self.carry_axes)
        return jax.lax.scan(lambda c, i: (step(c, (settings, i)), None), carry, indices)[0]

    def _evaluate_runs(self, carry, settings, dataset):
        def evaluate_run(carry, _):
            params = gx.eval_params(*carry[:2])
            size = math.gcd(len(dataset.held_out[0]), self.workload.batch_size)
            batches = jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), dataset.held_out)
            compute_loss = functools.partial(self.workload.compute_loss, params, carry[2])
            return jax.lax.map(lambda x: compute_loss(x, dataset, False)[0], batches).mean()

        return self._map_runs(evaluate_run, (self.carry_axes, 0))(carry, settings)

    def iterate_chunks(self, runs, step_count):
        """Yield `(params, state, variables)` after each chunk, then the held-out losses."""
        settings, seeds = zip(*runs, *runs[-1:] * (self.run_count - len(runs)), strict=True)
        settings = jax.device_put(jax.tree.map(lambda *values: np.float32(values), *settings))
        shape = len(self.dataset.train[0]), self.workload.batch_size, step_count
        indices = np.stack([sample_batch_indices(*shape, seed) for seed in seeds], 1)
        constants = jax.device_put(np.float32(step_count)), self.dataset
        carry = self.init_runs(settings, np.int32(seeds), *constants)
        for chunk in jax.device_put(np.split(indices, step_count // CHUNK_STEP_COUNT)):
            carry = self.train_chunk(carry, settings, chunk, *constants)
            yield carry
        yield self.evaluate_runs(carry, settings, self.dataset)

    def train_models(self, runs, step_count=None):
        """Return the held-out loss of each `(settings, seed)` in `runs`."""
        (losses,) = collections.deque(
            self.iterate_chunks(runs, step_count or self.workload.step_count), maxlen=1
        )
        losses = np.atleast_1d(losses)[: len(runs)]
        return [float(loss) if np.isfinite(loss) else math.inf for loss in losses]

    def compile_functions(self, settings):
        self.train_models([(settings, 0)], CHUNK_STEP_COUNT)
        return self
