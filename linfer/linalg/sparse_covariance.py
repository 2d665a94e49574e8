"""A covariance with a sparse part, as the levels of a large factor have when clusters span several of them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..runtime import Array
from .gram import Covariance


@dataclass(eq=False, kw_only=True)
class SparseCovariance(Covariance):
    """A `Covariance` plus the entries of ``E' diag(multipliers) E`` off the diagonal.

    ``entries`` holds the values, column indices and row starts of the sparse ``E``. A row of the design has at most one
    nonzero among its columns, so the variances of rows do not involve these entries.
    """

    entries: tuple[Array, Array, Array]
    multipliers: Array

    @staticmethod
    def from_factors(left: Array, right: Array, root: Any, multipliers: Array) -> Covariance:
        """Return ``left right' + root' diag(multipliers) root``, for a CSR matrix ``root``."""
        diagonal, is_shared = multipliers @ root**2, np.diff(root.indptr) > 1
        if not is_shared.any():
            return Covariance(left, diagonal, right)
        root = root[is_shared]
        return SparseCovariance(
            left, diagonal, right, entries=(root.data, root.indices, root.indptr), multipliers=multipliers[is_shared]
        )

    def _build_root(self) -> Any:
        from scipy.sparse import csr_array

        return csr_array(tuple(self.entries), (len(self.multipliers), len(self.left_factor)))

    def _multiply_off_diagonal(self, v: Array) -> Array:
        root = self._build_root()
        return root.T @ (self.multipliers * (root @ v).T).T - ((self.multipliers @ root**2) * v.T).T

    def matvec(self, v: Array) -> Array:
        return super().matvec(v) + self._multiply_off_diagonal(v)

    def transform(self, contrasts: Array) -> Covariance:
        return Covariance(contrasts @ self.matvec(contrasts.T), None, np.eye(len(contrasts)))

    def select(self, indices: Array | slice) -> Covariance:
        root = self._build_root()[:, indices]
        entries = (root.data, root.indices, root.indptr)
        return replace(self, **_get_fields(super().select(indices)), entries=entries)

    def add_outer_product(self, vector: Array) -> Covariance:
        return replace(self, **_get_fields(super().add_outer_product(vector)))

    def scale(self, factor: float) -> Covariance:
        return replace(self, **_get_fields(super().scale(factor)), multipliers=factor * self.multipliers)

    def to_array(self) -> Array:
        return super().to_array() + self._multiply_off_diagonal(np.eye(len(self.left_factor)))


def _get_fields(covariance: Covariance) -> dict[str, Any]:
    return {name: getattr(covariance, name) for name in ("left_factor", "diagonal", "right_factor")}
