"""Gives a MuJoCo context coarser meshes. A robot's have more triangles than pixels, and a CPU lights each of them."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

FEWEST_CELLS = 8  # along any side of a mesh
FEWEST_FACES = 1000  # a mesh with fewer stays as it is
LEAST_AREA = 0.7  # of the mesh's own. One that loses more has thin parts, such as a rack's wires
FACE_ARRAYS = ("mesh_face", "mesh_facenormal", "mesh_facetexcoord")


def upload_coarse_meshes(model: Any, context: Any, cells: int) -> int:
    """Gives a `baseMesh` with which the context draws them, with `cells` along each one's longest side.

    The model and the context are left as they were.
    """
    from OpenGL import GL

    usual: int = context.baseMesh
    if not (hasattr(model, "mesh_facenormal") and (model.mesh_facenum > FEWEST_FACES).any()):
        return usual
    # In place, since a copy of the model would hold all its textures too.
    saved = {name: getattr(model, name).copy() for name in ("mesh_vert", "mesh_facenum", *FACE_ARRAYS)}
    try:
        context.baseMesh = coarse = int(GL.glGenLists(context.rangeMesh))
        for mesh in range(model.nmesh):
            if model.mesh_facenum[mesh] > FEWEST_FACES:
                _coarsen(model, mesh, cells)
            sys.modules["mujoco"].mjr_uploadMesh(model, context, mesh)
    finally:
        context.baseMesh = usual
        for name, values in saved.items():
            getattr(model, name)[:] = values
    return coarse


def _coarsen(model: Any, mesh: int, most_cells: int) -> None:
    """Moves the vertices in each cell of a grid to their mean, and drops the faces that this flattens."""
    vertices = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
    by_face = [getattr(model, name)[model.mesh_faceadr[mesh] :][: model.mesh_facenum[mesh]] for name in FACE_ARRAYS]
    sides, faces = np.ptp(vertices, axis=0) + 1e-9, by_face[0]
    cell_sides = np.minimum(sides.max() / most_cells, sides / FEWEST_CELLS)
    places = ((vertices - vertices.min(axis=0)) / cell_sides).astype(int)
    _, cells, counts = np.unique(places @ (most_cells + 1) ** np.arange(3), return_inverse=True, return_counts=True)
    moved = np.stack([np.bincount(cells, column) / counts for column in vertices.T], axis=1)[cells]
    kept = np.flatnonzero((cells[faces] != np.roll(cells[faces], 1, axis=1)).all(axis=1))
    if _area(moved[faces[kept]]) >= LEAST_AREA * _area(vertices[faces]):
        vertices[:], model.mesh_facenum[mesh] = moved, len(kept)
        for rows in by_face:
            rows[: len(kept)] = rows[kept]


def _area(triangles: NDArray[Any]) -> float:
    normals = np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0])
    return float(np.linalg.norm(normals, axis=1).sum() / 2)
