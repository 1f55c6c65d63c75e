"""Parameter trees, and runners that repeat a donated optimizer step on them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.timing import measure_seconds

LEARNING_RATE = 1e-3


def make_random_tree(shapes, dtype=jnp.float32):
    """Normal values for a pytree of shapes. Leaves of one shape have equal values."""

    @functools.cache
    def make_leaf(shape):
        values = np.random.default_rng(0).standard_normal(1_000_003, np.float32)
        return jnp.resize(jnp.asarray(0.02 * values, dtype), shape)

    return jax.tree.map(lambda shape: jnp.copy(make_leaf(shape)), shapes, is_leaf=is_shape)


def make_abstract_tree(shapes, dtype):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x, dtype), shapes, is_leaf=is_shape)


def is_shape(node):
    return isinstance(node, tuple)


def make_tree(weight_count, leaf_count, dtype=jnp.float32):
    """Matrices of one shape, with a width that is not a power of two."""
    leaf_size = weight_count // leaf_count
    width = 960 if leaf_size > 10**6 else 96 if leaf_size >= 96 * 10 else 30
    return make_random_tree(
        {f"layer{i}": (leaf_size // width, width) for i in range(leaf_count)}, dtype
    )


def get_gpt_shapes(layer_count, width, vocabulary_size=50257, has_biases=True):
    """GPT-2's parameters, with tied embeddings."""

    def get_dense_shapes(fan_in, fan_out):
        return {"kernel": (fan_in, fan_out), **({"bias": (fan_out,)} if has_biases else {})}

    norm = {"scale": (width,), **({"bias": (width,)} if has_biases else {})}
    layer = {
        "attention_in": get_dense_shapes(width, 3 * width),
        "attention_out": get_dense_shapes(width, width),
        "mlp_in": get_dense_shapes(width, 4 * width),
        "mlp_out": get_dense_shapes(4 * width, width),
        "norm_1": norm,
        "norm_2": norm,
    }
    embeddings = {"wte": (vocabulary_size, width), "wpe": (1024, width)}
    return {**embeddings, "norm": norm, **{f"layer_{i}": layer for i in range(layer_count)}}


def get_llama_shapes(layer_count, width, hidden_width, key_width, vocabulary_size=32000):
    """Llama's parameters: grouped-query attention, a gated MLP and an untied head."""
    kernels = {
        "query": (width, width),
        "key": (width, key_width),
        "value": (width, key_width),
        "attention_out": (width, width),
        "gate": (width, hidden_width),
        "up": (width, hidden_width),
        "mlp_out": (hidden_width, width),
    }
    norm = {"scale": (width,)}
    layer = {name: {"kernel": shape} for name, shape in kernels.items()}
    return {
        "embedding": (vocabulary_size, width),
        "lm_head": {"kernel": (width, vocabulary_size)},
        "norm": norm,
        **{f"layer_{i}": layer | {"norm_1": norm, "norm_2": norm} for i in range(layer_count)},
    }


def get_resnet50_shapes():
    kernels, channels = [(7, 7, 3, 64)], 64
    for width, block_count in ((64, 3), (128, 4), (256, 6), (512, 3)):
        kernels.append((1, 1, channels, 4 * width))
        for _ in range(block_count):
            kernels += [(1, 1, channels, width), (3, 3, width, width), (1, 1, width, 4 * width)]
            channels = 4 * width
    shapes = {"head": {"kernel": (channels, 1000), "bias": (1000,)}}
    for index, kernel in enumerate(kernels):
        shapes[f"conv_{index}"] = {"kernel": kernel}
        shapes[f"norm_{index}"] = {"scale": kernel[-1:], "bias": kernel[-1:]}
    return shapes


def count_bytes(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def get_peak_bytes(compiled):
    """The weights, gradients, state and temporary memory of a compiled step."""
    memory = compiled.memory_analysis()
    outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + memory.temp_size_in_bytes + outputs


def apply_step(optimizer, params, state, grads):
    extra = {"value": 1.0, "value_fn": lambda x: optax.tree.norm(x, squared=True)}
    updates, state = optax.with_extra_args_support(optimizer).update(grads, state, params, **extra)
    return optax.apply_updates(params, updates), state


def jit_step(optimizer):
    return jax.jit(functools.partial(apply_step, optimizer), donate_argnums=(0, 1))


class StepRunner:
    """Calls `step(*carry, grads) -> carry` repeatedly."""

    def __init__(self, step, carry, grads):
        self.step, self.carry, self.grads = step, carry, grads
        self.first_call_seconds = measure_seconds(lambda: self(1))

    def __call__(self, call_count):
        for _ in range(call_count):
            self.carry = self.step(*self.carry, self.grads)
        return self.carry

    def reallocate(self):
        """On CPU, an array's address can change a step's time by a third."""
        if jax.default_backend() == "cpu" and count_bytes(self.grads) > 10**7:
            self.carry = jax.block_until_ready(jax.tree.map(jnp.copy, self.carry))

    def measure_temporary_memory(self):
        """In units of the weights."""
        analysis = self.step.lower(*self.carry, self.grads).compile().memory_analysis()
        return analysis.temp_size_in_bytes / count_bytes(self.grads)


def make_step_runner(optimizer, grads):
    params = jax.tree.map(jnp.copy, grads)
    # Some optax states share buffers with the params, which donation does not allow.
    state = jax.tree.map(jnp.copy, optimizer.init(params))
    return StepRunner(jit_step(optimizer), (params, state), grads)


def make_torch_runner(make_optimizer, shapes, dtype="float32", device="cpu"):
    """The step of `make_optimizer(parameters)`, a PyTorch optimizer, on a list of shapes."""
    import torch

    options = {"dtype": getattr(torch, dtype), "device": device}
    parameters = [torch.nn.Parameter(0.02 * torch.randn(shape, **options)) for shape in shapes]
    for parameter in parameters:
        parameter.grad = parameter.detach().clone()
    optimizer = make_optimizer(parameters)

    def run_steps(call_count):
        for _ in range(call_count):
            optimizer.step()
        if device == "cuda":
            torch.cuda.synchronize()

    return run_steps
