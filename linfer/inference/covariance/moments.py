"""Degrees of freedom of a CR2 covariance, from its first two moments under the working model.

In whitened coordinates, cluster ``g`` has the Gram matrix ``G`` and adjusts its score by ``A = (I - G)^(-1/2)``. For
contrasts ``w``, the adjusted scores of clusters ``g`` and ``h`` have the covariance ``[g = h] w'AGAw - t_g' t_h``, with
``t = GAw``. The sources are Bell and McCaffrey (2002), and Pustejovsky and Tipton (2018).
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...runtime import Array

BATCH_ELEMENTS = 2**20  # contrasts times clusters times coordinates that are held at once
MIN_DF = 1.0  # of one contrast; reached where one cluster determines it
MIN_HOTELLING_DF = 1e-3  # too few clusters for the restrictions give a p-value near 1
RANK_TOLERANCE = 1e-10  # of the expected covariance of standardised contrasts


@dataclass(frozen=True, eq=False)
class ClusterMoments:
    """``root`` (p, r) whitens a contrast. A cluster has the ``variances`` (r, r) AGA and ``loadings`` (r, k) AG."""

    root: Array
    variances: Array
    loadings: Array

    def compute_df(self, contrasts: Array | None) -> Array:
        """Return Satterthwaite's degrees of freedom of each of ``contrasts`` (m, p), or of each coefficient."""
        whitened = self.root if contrasts is None else contrasts @ self.root
        norms, (cluster_count, _, width) = np.linalg.norm(whitened, axis=1, keepdims=True), self.loadings.shape
        batch_count = 1 + len(whitened) * cluster_count * width // BATCH_ELEMENTS
        batches = np.array_split(whitened / np.where(norms > 0, norms, 1), batch_count)
        return np.concatenate([self._match_chi_square(batch) for batch in batches])

    def _match_chi_square(self, whitened: Array) -> Array:
        """Return `_match_wishart` of each of the ``whitened`` contrasts (m, r) on its own."""
        loadings = (whitened @ self.loadings).swapaxes(0, 1)
        self_products = np.einsum("mgk,mgk->mg", loadings, loadings)
        within = np.einsum("gmr,mr->mg", whitened @ self.variances, whitened) - self_products
        shorter = loadings if loadings.shape[1] <= loadings.shape[2] else loadings.swapaxes(1, 2)
        squares = ((shorter @ shorter.swapaxes(1, 2)) ** 2).sum(axis=(1, 2)) + (within**2 - self_products**2).sum(
            axis=1
        )
        means = within.sum(axis=1)
        return np.divide(means**2, squares, np.zeros(len(means)), where=means > RANK_TOLERANCE).clip(MIN_DF)

    def compute_hotelling_test(self, contrasts: Array) -> tuple[float, float]:
        """Return the multiplier of a Wald statistic, and the denominator degrees of freedom of its F test.

        ``contrasts`` is a matrix (q, p), or the indices (q,) of coefficients.
        """
        df, count = (
            self._match_wishart(self.root[contrasts] if contrasts.ndim == 1 else contrasts @ self.root),
            len(contrasts),
        )
        df_denom = max(df - count + 1, MIN_DF if count == 1 else MIN_HOTELLING_DF)
        return min(df_denom / df, 1.0), df_denom

    def _match_wishart(self, whitened: Array) -> float:
        """Return the degrees of freedom of the Wishart matrix whose total variance matches that of the estimate."""
        norms = np.linalg.norm(whitened, axis=1, keepdims=True)
        if not (norms > 0).all():
            return MIN_DF
        variances, loadings = (
            (whitened / norms) @ self.variances @ (whitened / norms).T,
            (whitened / norms) @ self.loadings,
        )
        within = variances - loadings @ loadings.swapaxes(1, 2)
        eigenvalues, eigenvectors = np.linalg.eigh(within.sum(axis=0))
        if not eigenvalues[0] > RANK_TOLERANCE:
            return MIN_DF
        scaling = (eigenvectors / np.sqrt(eigenvalues)).T
        within, loadings = scaling @ within @ scaling.T, scaling @ loadings
        (cluster_count, count, width), self_products = loadings.shape, loadings @ loadings.swapaxes(1, 2)
        if cluster_count <= width:
            products = np.tensordot(loadings, loadings, (2, 2)).transpose(0, 2, 1, 3).reshape(-1, count, count)
            pair_sum = _sum_variances(products)
        else:  # the same sum over all pairs of clusters, through matrices of the coordinates
            products = np.tensordot(loadings, loadings, (0, 0))
            pair_sum = np.vdot(products, products + products.transpose(2, 1, 0, 3))
        return float(count * (count + 1) / (pair_sum - _sum_variances(self_products) + _sum_variances(within)))


def _sum_variances(covariances: Array) -> float:
    """Return the sum of ``trace(C C) + trace(C)²`` over the matrices ``covariances`` (..., q, q)."""
    return float(
        np.vdot(covariances, covariances.swapaxes(1, 2)) + (np.trace(covariances, axis1=1, axis2=2) ** 2).sum()
    )
