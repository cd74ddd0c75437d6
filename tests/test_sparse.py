import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from jax.experimental import sparse as jsparse

from jaxspec.operators.sparse import Sparse, from_jax_sparse


@pytest.mark.parametrize("shape,dt", [((30, 30), float), ((20, 30), complex), ((0, 0), float)])
def test_products(shape, dt):
    m = sp.random_array(shape, density=0.4, dtype=dt, rng=0)
    a, d = Sparse(m), m.toarray()
    x, y = np.random.rand(shape[1], 3), np.random.rand(shape[0], 3)
    f = jax.jit(
        lambda a: (
            a @ x,
            a.staged().rmatmat(y),
            a.to_dense(),
            a.diagonal(),
            (2 * a + Sparse(sp.eye_array(*shape))).to_dense(),
            a.column_squares(jnp.asarray(y[:, 0])),
        )
    )
    for u, v in zip(
        f(a), (d @ x, d.conj().T @ y, d, np.diag(d), 2 * d + np.eye(*shape), y[:, 0] @ abs(d) ** 2)
    ):
        np.testing.assert_allclose(u, v)


def test_bcoo():
    m = sp.random_array((9, 9), density=0.4, rng=0)
    d = (m + m.T).toarray()
    for b in (jsparse.BCOO.fromdense(d, nse=70), jsparse.BCSR.fromdense(d, nse=70)):
        np.testing.assert_allclose(jax.jit(lambda b: from_jax_sparse(b).to_dense())(b), d)
        np.testing.assert_allclose(
            jax.jit(lambda: Sparse(b).symmetrized().rescaled(jnp.ones(9)).staged().to_dense())(), d
        )
    jax.grad(lambda a: a.symmetrized().radii().sum() + a.squares(jnp.ones(9)))(Sparse(d))
