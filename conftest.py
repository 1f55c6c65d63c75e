import gc
import os
import signal

import jax
import jax.numpy as jnp
import matplotlib
import optax
import pytest
from hypothesis import settings

import gsgd_optax as gx

gc.set_threshold(100_000)  # JAX's caches grow large, and each full collection walks them.
# Compiling is most of the tests' time. GSGD_TEST_OPTIMIZED=1 compiles as users do.
if not os.environ.get("GSGD_TEST_OPTIMIZED"):
    jax.config.update("jax_disable_most_optimizations", True)
    if jax.__version_info__ < (0, 11):  # Later versions have no such flag.
        os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The workers share a GPU.
jax.config.update("jax_default_matmul_precision", "highest")  # For the tests' own losses.
jax.config.update("jax_num_cpu_devices", 8)
matplotlib.use("Agg")
settings.register_profile("quick", max_examples=15, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _add_doctest_names(doctest_namespace):
    doctest_namespace.update(gx=gx, jax=jax, jnp=jnp, optax=optax)


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    from matplotlib import pyplot

    pyplot.close("all")


@pytest.fixture
def ctrl_c():
    """A process started in the background ignores SIGINT."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
