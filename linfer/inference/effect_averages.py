"""Averages, over the rows, of the change in the prediction with one variable."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from ..data.columns import Column
from ..data.rows import OFFSET, Chunk, Dataset
from ..errors import LinferError, LinferWarning, format_list, warn
from ..formula.coding import format_column_label
from ..formula.spec import FormulaSpec, Term
from ..objective.distributions.base import Distribution
from ..objective.links import Identity, Link, Log
from ..runtime import Array, check_memory
from . import scenarios
from .absorbed.effects import sum_effect_gradients
from .factor_effects import MIN_LEVELS, FactorGradients, has_plain_contrasts
from .fit import Fit

Effect = tuple[Any, Any, Any]  # (label, value, gradient), or those of all the levels of a large factor
GRADIENT_COPY_COUNT = 5  # matrices of effects by coefficients that exist at once
OTHER_ETA = "~rest"  # column: the linear predictor of the terms that do not contain the variable
MULTIPLIER = "~factor"  # column: the multiplier of each row's prediction in an average
RELATIVE_STEP = 1e-5  # finite-difference step, as a fraction of the variable's standard deviation
MAX_POSITIVE_STEP = 1e-4  # as a fraction of the value, so that a positive variable stays positive
JUMP_THRESHOLD = 0.01  # of a predictor's range; a larger change over one central difference is a discontinuity
MIN_CHEBYSHEV_NODES = 7
CHEBYSHEV_NODES_PER_UNIT = 3  # further nodes per unit of the range of the shifts in the linear predictor


class EffectAverager:
    """Computes average marginal effects and their gradients over one group of rows.

    ``group_indices`` selects the group from ``rows``; None selects all. ``decisions`` is shared between partitions.
    """

    def __init__(
        self,
        fit: Fit,
        link: Link,
        columns: dict[str, Column],
        rows: Dataset,
        group_indices: Array | None,
        dummy: bool,
        decisions: dict[Any, Any],
    ) -> None:
        self.decisions = decisions
        self.fit = fit
        self.link = link
        self.columns = columns
        self.dummy = dummy
        self.all_rows = rows
        self.group_indices = group_indices
        self.coef = fit.estimate.coef
        self.rows = self._select_group(rows)

    def _get_shared_decision(self, key: Any, decide: Callable[[], Any]) -> Any:
        """Return the decision under ``key``, which all partitions must share. The first caller computes it."""
        if key not in self.decisions:
            self.decisions[key] = decide()
        return self.decisions[key]

    def _select_group(self, rows: Dataset) -> Dataset:
        return rows if self.group_indices is None else rows.take(self.group_indices)

    def _average_over_group(self, rows: Dataset, function: Callable[[Chunk], Any], width: int = 0) -> list[Any]:
        """Return each output of ``function``, summed over the group's chunks and divided by its ``nobs``."""
        return [total / self.rows.nobs for total in self._select_group(rows).map_reduce(function, width)]

    def _compute_mean_and_slope(self, chunk: Chunk, eta: Array) -> tuple[Array, Array]:
        """Return ``mu`` and ``d mu / d eta``, each multiplied by the row's frequency."""
        mu = self.link.inverse(eta)
        slope = self.link.slope(eta, mu)
        if self.fit.estimate.separation is not None:
            slope = np.where(np.isfinite(eta), slope, 0)
        return (mu, slope) if chunk.frequency is None else (mu * chunk.frequency, slope * chunk.frequency)

    def _sum_gradients(self, chunk: Chunk, weights: Array) -> Array:
        """Return the gradient (p,) of the weighted sum of the linear predictors."""
        return chunk.X.rmatvec(weights) + self._sum_absorbed_gradients(chunk, weights)

    def _sum_absorbed_gradients(self, chunk: Chunk, weights: Array) -> Any:
        return sum_effect_gradients(self.fit, chunk, weights) if self.fit.spec.absorbed else 0.0

    def _compute_absorbed_part(self, chunk: Chunk) -> Any:
        fit = self.fit
        return (
            fit.absorbed_design.matvec(chunk.columns, chunk.size, fit.absorbed_estimates.effects)
            if fit.spec.absorbed
            else 0.0
        )

    def compute_effects(self, name: str) -> list[Effect]:
        """Return the effects of variable ``name``: one derivative, or one contrast per non-reference level."""
        spec = self.fit.spec
        terms = spec.terms_by_variable[name]
        levels = (
            self._get_shared_decision((name, "levels"), lambda: scenarios.get_levels(self.fit, name))
            if isinstance(spec, FormulaSpec)
            else None
        )
        if self.dummy and levels is None:
            scenarios.require_formula_spec(self.fit, "dummy=True")
            if self._get_shared_decision(
                (name, "dummy"),
                lambda: np.isin(self.fit.require_in_memory_data("").model_frame.columns[name].values, (0, 1)).all(),
            ):
                return [(name, *self._compute_level_contrasts(name, terms, [0, 1])[0][1:])]
        is_main_effect_only = len(terms) == 1 and spec.is_main_effect_only(terms[0], name)
        if levels is None:
            return [
                self._compute_linear_effect(name, terms[0].start)
                if is_main_effect_only
                else self._compute_numerical_effect(name, terms)
            ]
        if is_main_effect_only and self.fit.estimate.separation is None and not self.fit.output_labels:
            return self._compute_additive_effects(name, terms[0], levels)
        return self._compute_level_contrasts(name, terms, levels)

    @cached_property
    def _average_link_slope(self) -> list[Any]:
        """The average of ``d mu / d eta``, and its gradient (p,)."""
        if type(self.link) is Identity:
            return [1.0, np.zeros(len(self.coef))]

        def sum_slopes(chunk: Chunk) -> tuple[float, Array]:
            eta = self.fit.compute_eta(chunk)
            mu, is_finite = self.link.inverse(eta), np.isfinite(eta)
            frequency = 1 if chunk.frequency is None else chunk.frequency
            second_derivative = np.where(is_finite, self.link.inverse_second_derivative(eta, mu), 0) * frequency
            slope = np.where(is_finite, self.link.slope(eta, mu), 0)
            return chunk.frequency_weighted_sum(slope), self._sum_gradients(chunk, second_derivative)

        return self._average_over_group(self.all_rows, sum_slopes)

    def _compute_linear_effect(self, name: str, j: int) -> Effect:
        """Return the effect of a variable that enters only as column ``j``. All such variables share one pass."""
        slope, gradient = self._average_link_slope
        value = self.coef[j] * slope if self.fit.finite_mask[j] else np.nan
        effect_gradient = self.coef[j] * gradient
        effect_gradient[j] += slope
        return name, value, effect_gradient

    def _compute_additive_effects(self, name: str, term: Term, levels: list[Any]) -> list[Effect]:
        """Return the level contrasts of a factor that is in no interaction.

        A level only shifts ``eta``, so the averages are evaluated at a few shifts and interpolated to all levels.
        """
        design = self.fit.spec.design
        block = design.blocks[[block_slice.start for block_slice in design.block_slices].index(term.start)]
        shifts = block.decode(self.coef[term.columns])
        nodes, interpolation_matrix = _build_interpolation(self.link, shifts)
        is_other = np.ones(len(self.coef), bool)
        is_other[term.columns] = False

        def sum_at_nodes(chunk: Chunk) -> tuple[Array, Array, Array]:
            other_eta = self.fit.compute_eta(chunk) - shifts.take(chunk.columns[term.name])
            node_values = [self._compute_mean_and_slope(chunk, other_eta + node) for node in nodes]
            sums = np.array([(mu.sum(), slope.sum()) for mu, slope in node_values])
            return (
                sums[:, 0],
                sums[:, 1],
                np.array(
                    [
                        chunk.X.rmatvec(slope) * is_other + self._sum_absorbed_gradients(chunk, slope)
                        for _, slope in node_values
                    ]
                ),
            )

        if type(self.link) is Identity:
            interpolation_matrix, node_gradients = np.zeros((len(shifts), 0)), np.zeros((0, len(self.coef)))
            means, slopes = shifts, np.ones(len(shifts))
        else:
            node_means, node_slopes, node_gradients = self._average_over_group(self.all_rows, sum_at_nodes)
            means, slopes = interpolation_matrix @ node_means, interpolation_matrix @ node_slopes
        reference = self._find_reference_index(name, levels)
        labels = [f"{name}[T.{format_column_label(level)}]" for i, level in enumerate(levels) if i != reference]
        values = np.delete(means - means[reference], reference)
        gradients = FactorGradients(interpolation_matrix, node_gradients, slopes, block, term.columns, reference)
        if len(levels) >= MIN_LEVELS and has_plain_contrasts(self.fit):
            return [(tuple(labels), values, gradients)]
        self._check_gradient_memory(name, levels)
        return list(zip(labels, values, gradients.to_array(), strict=True))

    def _check_gradient_memory(self, name: str, levels: list[Any]) -> None:
        remedy = "Select other variables with variables=."
        check_memory(GRADIENT_COPY_COUNT * len(levels) * len(self.coef), f"The effects of {name!r}", remedy)

    def _find_reference_index(self, name: str, levels: list[Any]) -> int:
        """Return the index in ``levels`` of the reference level of ``name``; 0 by default."""
        references = [level for term in self.fit.spec.terms_by_variable[name] for level in term.references.items()]
        spec = scenarios.require_formula_spec(self.fit, "")
        matching_levels = [level for factor, level in references if spec.factors[factor].expression.is_levels_of(name)]
        return [format_column_label(level) for level in levels].index(matching_levels[0]) if matching_levels else 0

    def _evaluate_counterfactual(self, name: str, column: Column) -> dict[str, Any]:
        """Return the predictors and offset that depend on ``name``, evaluated with ``column`` as its values."""
        spec = scenarios.require_formula_spec(self.fit, "")
        changed = spec.evaluate_predictors(spec.replace_columns(self.columns, {name: column}), self.all_rows.size, name)
        for link in spec.get_offset_links(name):
            values = link.evaluate(np.asarray(column.as_numeric(link.role), float))
            changed[OFFSET] = changed.get(OFFSET, 0.0) + (np.log(values) if link.role == "exposure" else values)
        return changed

    def _average_prediction(
        self, name: str, terms: list[Term], changed: dict[str, Any], weights: Any = 1.0
    ) -> list[Any]:
        """Return the average of ``weights * mu`` and its gradient (p,), at the ``changed`` predictors."""
        spec, term_mask = self.fit.spec, np.zeros(len(self.coef), bool)
        for term in terms:
            term_mask[term.columns] = True
        term_design = spec.design.select(term_mask).select_storage(self.all_rows.size)
        design = spec.design.select_storage(self.all_rows.size)
        changed = self._with_other_offsets(name, changed)
        rows = self._with_other_eta(term_mask)
        rows = rows.with_columns({**changed, MULTIPLIER: np.broadcast_to(weights, self.all_rows.size)})

        def sum_predictions(chunk: Chunk) -> tuple[float, Array]:
            term_matrix = term_design.build_matrix(chunk.columns, chunk.size)
            eta = (
                chunk.columns[OTHER_ETA]
                + term_matrix.matvec(self.coef[term_mask])
                + (0 if chunk.offset is None else chunk.offset)
            )
            if self.fit.estimate.separation is not None:
                eta = self.fit.compute_eta(Chunk(design, chunk.columns, chunk.size))
            mu, slope = (values * chunk.columns[MULTIPLIER] for values in self._compute_mean_and_slope(chunk, eta))
            gradient = np.zeros(len(term_mask)) if type(self.link) is Identity else chunk.X.rmatvec(slope)
            gradient[term_mask] = term_matrix.rmatvec(slope)
            return mu.sum(), gradient + self._sum_absorbed_gradients(chunk, slope)

        return self._average_over_group(rows, sum_predictions)

    def _with_other_offsets(self, name: str, changed: dict[str, Any]) -> dict[str, Any]:
        """Return ``changed``, with the part of the offset that does not depend on ``name`` added to any new offset."""
        if OFFSET not in changed:
            return changed
        observed_offset = self._evaluate_counterfactual(name, self.columns[name])[OFFSET]
        return {**changed, OFFSET: self.all_rows.columns[OFFSET] + changed[OFFSET] - observed_offset}

    def _with_other_eta(self, term_mask: Array) -> Dataset:
        """Return all rows with the `OTHER_ETA` column: ``X @ coef`` over the columns outside ``term_mask``."""
        if getattr(self, "_cached_mask_key", None) != term_mask.tobytes():
            self._cached_mask_key = term_mask.tobytes()
            self._cached_other_eta = self.all_rows.map_concatenate(
                lambda chunk: chunk.X.matvec(np.where(term_mask, 0.0, self.coef)) + self._compute_absorbed_part(chunk)
            )
        return self.all_rows.with_columns({OTHER_ETA: self._cached_other_eta})

    def _compute_level_contrasts(self, name: str, terms: list[Term], levels: list[Any]) -> list[Effect]:
        """Return the difference in average prediction between each of ``levels`` and the reference level."""
        spec, reference = scenarios.require_formula_spec(self.fit, ""), self._find_reference_index(name, levels)
        self._check_gradient_memory(name, levels)
        columns = (scenarios.make_constant_column(spec, name, level, self.all_rows.size) for level in levels)
        means = [
            self._average_prediction(name, terms, self._evaluate_counterfactual(name, column)) for column in columns
        ]
        return [
            (f"{name}[T.{format_column_label(level)}]", mean - means[reference][0], gradient - means[reference][1])
            for i, (level, (mean, gradient)) in enumerate(zip(levels, means, strict=True))
            if i != reference
        ]

    def _compute_numerical_effect(self, name: str, terms: list[Term]) -> Effect:
        """Return the average derivative by row-wise central differences. A positive variable stays positive."""
        column, training_values = (
            self.columns[name],
            self.fit.require_in_memory_data("").model_frame.columns[name].values,
        )
        values = column.values.astype(float)
        std, is_positive = self._get_shared_decision(
            (name, "step"), lambda: (float(np.nanstd(training_values)) or 1.0, np.nanmin(training_values) > 0)
        )
        step = np.where(
            is_positive & (values > 0), np.fmin(RELATIVE_STEP * std, MAX_POSITIVE_STEP * values), RELATIVE_STEP * std
        )
        try:
            forward, backward = (
                self._evaluate_counterfactual(name, scenarios.shift_column(column, sign * step)) for sign in (1, -1)
            )
        except LinferError:
            forward = backward = {}

        def check_differentiable() -> bool:
            if forward and not self._is_discontinuous(name, forward, backward):
                return True
            term_names = format_list([term.name for term in terms])
            warn(
                f"The prediction has no derivative in {name!r} through {term_names}, so its marginal effect is NaN.",
                LinferWarning,
            )
            return False

        if not (self._get_shared_decision((name, "smooth"), check_differentiable) and forward):
            shape = (len(self.fit.output_labels),) if self.fit.output_labels else ()
            return name, np.full(shape, np.nan), np.zeros((*shape, len(self.coef)))
        inverse_widths = np.nan_to_num(1 / ((values + step) - (values - step)))
        (forward_mean, forward_gradient), (backward_mean, backward_gradient) = (
            self._average_prediction(name, terms, side, inverse_widths) for side in (forward, backward)
        )
        return name, forward_mean - backward_mean, forward_gradient - backward_gradient

    def _is_discontinuous(self, name: str, forward: dict[str, Any], backward: dict[str, Any]) -> bool:
        """Return whether a predictor derived from ``name`` is piecewise constant, or has a jump at some row."""
        factors = scenarios.require_formula_spec(self.fit, "").factors
        keys = [key for key in forward if key in factors and not factors[key].expression.is_column]
        max_changes = [np.abs(forward[key].astype(float) - backward[key]).max() for key in keys]
        ranges = [np.ptp(self.fit.rows.columns[key].astype(float)) for key in keys]
        is_piecewise_constant = (
            any(not change and value_range for change, value_range in zip(max_changes, ranges, strict=True))
            and np.ptp(self.columns[name].values) > 0
        )
        return is_piecewise_constant or any(
            change > JUMP_THRESHOLD * value_range > 0 or (change and factors[key].levels)
            for key, change, value_range in zip(keys, max_changes, ranges, strict=True)
        )


class NonlinearEffectAverager(EffectAverager):
    """Effects for a model that is not a sum of terms, so that each counterfactual evaluates the whole model."""

    def _average_prediction(
        self, name: str, terms: list[Term], changed: dict[str, Any], weights: Any = 1.0
    ) -> list[Any]:
        changed = self._with_other_offsets(name, changed)
        rows = self.all_rows.with_columns({**changed, MULTIPLIER: np.broadcast_to(weights, self.all_rows.size)})
        rows = self.fit.expand_predictors(rows.with_design(self.fit.spec.design.select_storage(rows.size)))
        return self._average_over_group(
            rows,
            lambda chunk: self._sum_predictions(
                chunk, chunk.columns[MULTIPLIER] * (1 if chunk.frequency is None else chunk.frequency)
            ),
        )

    def _sum_predictions(self, chunk: Chunk, weights: Array) -> tuple[Any, Array]:
        """Return the weighted sum of the predictions, and its gradient."""
        return chunk.compute_eta(self.coef) @ weights, chunk.X.rmatvec(np.ascontiguousarray(weights))


class ClassEffectAverager(NonlinearEffectAverager):
    """Effects on the probability of each class. Values have shape (classes,), and gradients (classes, p)."""

    def _sum_predictions(self, chunk: Chunk, weights: Array) -> tuple[Any, Array]:
        probabilities = self.fit.kind.compute_outputs(self.fit, chunk)
        return probabilities @ weights, np.array(
            [
                chunk.X.rmatvec(self.fit.kind.compute_output_jacobian(probabilities, k) * weights)
                for k in range(len(probabilities))
            ]
        )

    def _compute_linear_effect(self, name: str, j: int) -> Effect:
        """Return the average of ``d p[k] / d x = p[k] (b[k] - sum(p b))``, for the slopes ``b`` of column ``j``."""
        coef_indices = np.arange(j, len(self.coef), len(self.fit.spec.names))
        slopes = np.append(0, self.coef[coef_indices])[:, None]

        def sum_effects(chunk: Chunk) -> tuple[Array, Array]:
            probabilities = self.fit.kind.compute_outputs(self.fit, chunk)
            frequency = np.ones(chunk.size) if chunk.frequency is None else chunk.frequency
            centred_slopes, gradients = slopes - slopes.T @ probabilities, []
            for k in range(len(probabilities)):
                derivatives = self.fit.kind.compute_output_jacobian(probabilities, k) * frequency
                centring_term = probabilities[k] * frequency * (probabilities * centred_slopes)[1:]
                gradients.append(chunk.X.rmatvec(derivatives * centred_slopes[k] - centring_term))
                gradients[-1][coef_indices] += derivatives.sum(axis=1)
            return (probabilities * centred_slopes) @ frequency, np.array(gradients)

        value, gradient = self._average_over_group(self.all_rows, sum_effects)
        return name, value if self.fit.finite_mask[coef_indices].all() else np.nan * value, gradient


class DistributionEffectAverager(NonlinearEffectAverager):
    """Effects on the mean of a `Distribution`, through all its linear predictors."""

    which = "response"

    def _sum_predictions(self, chunk: Chunk, weights: Array) -> tuple[Any, Array]:
        loss, eta = self.fit.estimate.loss, chunk.compute_eta(self.coef)
        assert isinstance(loss, Distribution)
        jacobian = loss.compute_output_jacobian(chunk, eta, self.which).swapaxes(0, 1)
        values = loss.compute_outputs(chunk, eta, self.which) @ weights
        gradients = np.array([chunk.X.rmatvec(derivatives * weights) for derivatives in jacobian])
        return (values, gradients) if self.fit.output_labels else (values[0], gradients[0])


class LinkEffectAverager(DistributionEffectAverager):
    """Effects on the first linear predictor of a `Distribution`."""

    which = "link"


def _build_interpolation(link: Link, shifts: Array) -> tuple[Array, Array]:
    """Return nodes (m,) and the matrix (levels, m) that maps values at the nodes to values at ``shifts``.

    The log link needs one node. Logit and probit use Chebyshev nodes, if those are fewer than the shifts.
    Otherwise the nodes are the shifts themselves.
    """
    if type(link) in (Log, Identity):
        return shifts[:1], np.exp(shifts - shifts[0])[:, None] if type(link) is Log else np.ones((len(shifts), 1))
    low, high = shifts.min(), shifts.max()
    node_count = int(MIN_CHEBYSHEV_NODES + CHEBYSHEV_NODES_PER_UNIT * (high - low))
    if node_count >= len(shifts) or high == low or link.name not in ("logit", "probit"):
        check_memory(
            GRADIENT_COPY_COUNT * len(shifts) ** 2, f"The effects of {len(shifts):,} levels", "Use variables=."
        )
        return shifts, np.eye(len(shifts))
    chebyshev = np.polynomial.chebyshev
    points = chebyshev.chebpts1(node_count)
    vandermonde = chebyshev.chebvander((2 * shifts - low - high) / (high - low), node_count - 1)
    nodes = (low + high + points * (high - low)) / 2
    return nodes, vandermonde @ np.linalg.inv(chebyshev.chebvander(points, node_count - 1))


def select_averager(fit: Fit, is_link_scale: bool) -> type[EffectAverager]:
    """Return the class that averages the effects of ``fit``."""
    if fit.spec.parts:
        return LinkEffectAverager if is_link_scale else DistributionEffectAverager
    if fit.output_labels:
        return ClassEffectAverager
    return NonlinearEffectAverager if fit.kind.is_nonlinear else EffectAverager
