"""The perceptron algorithm: gradient updates with a step activation function."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ..data.rows import WEIGHTS
from ..linalg.gram import Covariance
from ..objective.classification import PerceptronLoss
from ..objective.families import Binomial
from ..objective.losses import Likelihood
from ..runtime import Array
from .estimate import PerceptronDetails
from .gradient import build_batches, initialize_descent, run_epoch
from .irls import Control
from .likelihood import maximise_likelihood
from .problem import Problem, SolverOutput

BATCH_COUNT = 32  # batches in a full epoch
FULL_EPOCHS = 5  # initial epochs, which visit every row
HIGH_ERROR_RATE = 0.05  # above this, separability is tested directly after the full epochs
SEPARABILITY_TEST_EPOCH = 30  # when separability is tested at a lower error rate
RELATIVE_RIDGE = 1e-13  # keeps the Gram matrix of the small-margin rows invertible
EMPTY_COLUMN_RIDGE = 1e-6  # for columns that are zero on all those rows
NEAR_COUNT_FACTOR_RANGE = (1, 4)  # of the random factor in the number of low-margin rows in the preconditioner
MISCLASSIFIED_BATCH_COUNT = 4  # maximum batches in an epoch over the misclassified rows


def train_perceptron(problem: Problem) -> SolverOutput:
    """Apply Rosenblatt's rule until no row is misclassified, and return the iterate with the least weighted error.

    After `FULL_EPOCHS` epochs only misclassified rows are visited, and the columns are preconditioned by the rows of
    smallest margin. This widens a narrow margin, which would otherwise need millions of updates (Dunagan and Vempala
    2008). Training also stops at ``maxiter``, or if a logistic fit shows that the classes are not separable.
    """
    state, loss = initialize_descent(problem), PerceptronLoss()
    rows = state.rows
    coef = state.coef
    preconditioner = state.cov_unscaled.scale(state.rows.weight_sum)
    rng, step_size = np.random.default_rng(problem.options.get("seed") or 0), rows.size / rows.weight_sum
    batches = build_batches(rows, rng.permutation(rows.size), -(-rows.size // BATCH_COUNT))
    weights = rows.map_concatenate(lambda chunk: chunk.apply_weights(np.ones(chunk.size)))

    # The last misclassified rows must all be corrected, regardless of their weights.
    unweighted_rows = rows.with_columns({WEIGHTS: np.ones(rows.size)})

    def compute_margins(coef: Array) -> Array:
        return rows.map_concatenate(lambda chunk: (2 * chunk.y - 1) * chunk.compute_eta(coef))

    margins = compute_margins(coef)
    update_count = 0
    history: list[float] = []
    is_separable = None
    best_coef, min_error = coef, weights @ (margins <= 0)
    while min_error and len(history) < problem.control.maxiter:
        if is_separable is None and len(history) >= (
            FULL_EPOCHS if min_error > HIGH_ERROR_RATE * rows.weight_sum else SEPARABILITY_TEST_EPOCH
        ):
            logit_problem = replace(problem, loss=Likelihood(Binomial()), method="irls", control=Control())
            separation = maximise_likelihood(logit_problem)[0].separation
            if not (is_separable := separation is not None and separation.observation_count == rows.nobs):
                break
        if len(history) >= FULL_EPOCHS:
            misclassified = np.flatnonzero(margins <= 0)
            # The count is randomised to prevent cycling.
            near_count = min(
                int(rng.uniform(*NEAR_COUNT_FACTOR_RANGE) * (len(misclassified) + 2 * len(coef))), rows.size
            )
            near_indices = np.argpartition(margins, near_count - 1)[:near_count]
            gram = rows.take(near_indices).compute_gram(lambda chunk: None)
            preconditioner = gram.add_diagonal(
                np.where(gram.diagonal() == 0, EMPTY_COLUMN_RIDGE, RELATIVE_RIDGE * gram.diagonal())
            ).inverse.scale(near_count)
            step_size = 0.5 * np.sqrt(np.mean(margins[near_indices] ** 2)) / (max(len(coef), len(misclassified) / 2))
            batches = build_batches(
                unweighted_rows, rng.permutation(misclassified), len(misclassified) // MISCLASSIFIED_BATCH_COUNT + 1
            )
        rng.shuffle(batches)
        coef, mean_coef, epoch_updates = run_epoch(batches, loss, coef, preconditioner, step_size)
        margins, update_count = compute_margins(coef), update_count + epoch_updates
        history.append(float(weights @ (margins <= 0)))
        candidates: list[tuple[Array, Any]] = [(best_coef, min_error), (coef, history[-1])]
        if len(history) <= FULL_EPOCHS:
            candidates.append((mean_coef, weights @ (compute_margins(mean_coef) <= 0)))
        best_coef, min_error = min(candidates, key=lambda pair: pair[1])
    state = replace(state, coef=best_coef, cov_unscaled=Covariance(np.zeros((len(best_coef), 0))))
    result = state.to_estimate(loss, float(min_error), 0 * best_coef, history, not min_error)
    result.details = PerceptronDetails(update_count, is_separable is not False)
    return result, state
