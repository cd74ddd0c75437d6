import os

# Test workers already fill the cores, and BLAS threads that wait for one spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax
from hypothesis import settings

jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
