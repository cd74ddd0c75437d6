"""Settings for all tests. JAX_CHECK_TRACER_LEAKS=1 runs them under `jax.checking_leaks`."""

import gc
import os

# Test workers already fill the cores, so more threads only add their overhead.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")

import jax
import pytest
from hypothesis import settings

# Nearly all of the time goes to tracing and compiling, which these three settings shorten.
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(200_000)

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture
def optimized():
    """New programs compile as they do for users, with XLA's optimizations."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)
