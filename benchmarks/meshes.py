"""Ill-conditioned matrices on meshes, in float64. They need only NumPy and SciPy."""

import functools

import numpy as np
import scipy.sparse as sp
import scipy.spatial


def diffusion(
    side: int, axes: int, shift: float, contrast: float = 1, free: bool = False
) -> sp.csr_array:
    """−∇·c∇ + shift on a grid, held at its boundary unless `free`.

    The coefficient c is constant on blocks of four cells, and log-uniform from 1 to `contrast`.
    """
    blocks = contrast ** np.random.default_rng(0).uniform(size=(-(-side // 4),) * axes)
    c = np.kron(blocks, np.ones((4,) * axes))[(slice(side),) * axes].ravel()
    step = sp.diags_array([1.0, -1.0], offsets=[0, -1], shape=(side + 1, side), format="csr")
    step, line, total = (
        step[1:-1] if free else step,
        sp.eye_array(side),
        shift * sp.eye_array(len(c)),
    )
    for axis in range(axes):
        edges = functools.reduce(sp.kron, [step if k == axis else line for k in range(axes)])
        harmonic = abs(edges).sum(axis=1) / (abs(edges) @ (1 / c))
        total += edges.T @ sp.diags_array(harmonic) @ edges
    total = sp.csr_array(total)
    total.eliminate_zeros()
    return total


def matern_field(side: int, span: float, grading: float = 2) -> sp.csr_array:
    """The precision K C⁻¹ K of a Matérn field of range `span`, with K = (8 / span²) C + G.

    C and G are the lumped mass and the stiffness of linear elements (Lindgren and others, 2011), on
    a jittered mesh of the unit square that is several times finer at its center.
    """
    nodes = np.stack(np.meshgrid(*[np.linspace(-1, 1, side)] * 2), axis=-1).reshape(-1, 2)
    nodes += (abs(nodes) < 1) * np.random.default_rng(0).uniform(-0.4, 0.4, nodes.shape) / side
    nodes = np.sinh(grading * nodes) / (2 * np.sinh(grading))
    corners = scipy.spatial.Delaunay(nodes).simplices
    sides = nodes[np.roll(corners, 1, axis=1)] - nodes[np.roll(corners, -1, axis=1)]
    areas = abs(np.linalg.det(sides[:, :2])) / 2
    entries = sides @ sides.mT / (4 * areas[:, None, None])
    places = np.repeat(corners, 3, axis=1).ravel(), np.tile(corners, 3).ravel()
    mass = np.bincount(corners.ravel(), np.repeat(areas / 3, 3))
    K = sp.csr_array((entries.ravel(), places)) + sp.diags_array(8 / span**2 * mass)
    precision = K @ sp.diags_array(1 / mass) @ K
    return sp.csr_array(precision + precision.T) / 2
