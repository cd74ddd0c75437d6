"""The ratio of noise to signal in a gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec.optim import gradient_noise

KEY = jax.random.key(0)


def loss(params, key):
    slopes = params["mean"] + params["deviation"] * jax.random.normal(key, (20_000,), "float32")
    return jnp.sum(params["x"] * jax.lax.stop_gradient(slopes))


def noise(mean, deviation):
    settings = {"mean": jnp.float32(mean), "deviation": jnp.float32(deviation), "name": "kept"}
    return gradient_noise(loss, {"x": jnp.zeros(20_000, "float32"), **settings}, key=KEY)


# Without the correction, the ratio 6 would come out as 3.3.
@pytest.mark.parametrize(("mean", "ratio"), [(1, 0), (1, 0.1), (1, 6), (1e25, 2), (1e-25, 2)])
def test_it_is_the_ratio_of_noise_to_mean(mean, ratio):
    np.testing.assert_allclose(noise(mean, mean * ratio), ratio, rtol=0.06)


def test_pure_noise_is_large_and_nan_stays_nan():
    assert noise(0, 1) > 20
    assert np.isnan(noise(np.nan, 1))


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="draws"):
        gradient_noise(loss, 1.0, key=KEY, draws=1)
    with pytest.raises(ValueError, match="no floating-point"):
        gradient_noise(loss, {"steps": 3}, key=KEY)
