"""Each solver alone, against a closed form, an independent optimiser or its optimality conditions."""

import inspect

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize

import linfer as lf
from linfer.data.rows import WEIGHTS, Dataset, Y
from linfer.linalg.blocks import Block, Numbers
from linfer.linalg.coordinate_descent import run_coordinate_descent
from linfer.linalg.design import Design
from linfer.linalg.gram import BlockGram, QuadraticApproximation
from linfer.objective.extended_families import Beta, NegativeBinomial
from linfer.objective.families import Binomial, Gaussian, Poisson
from linfer.objective.losses import HessianType, Likelihood
from linfer.objective.penalties import Penalty
from linfer.objective.piecewise import PiecewiseLinear
from linfer.objective.robust import Tukey
from linfer.objective.tweedie import Tweedie
from linfer.runtime import ignore_float_errors
from linfer.solvers.interior_point import PenaltyTerms, solve_interior_point
from linfer.solvers.irls import Control, RowObjective, SolverStatus, solve_irls
from linfer.solvers.newton import compute_finite_differences, minimise_in_box
from linfer.solvers.s_estimator import BISQUARE, update_m_scale
from linfer.solvers.separation import find_separating_direction
from linfer.solvers.shape import JointObjective
from linfer.solvers.steps.damping import compute_minimum_norm_step
from linfer.solvers.steps.newton import StepSolver

SEEDS = st.integers(0, 10_000)
ROW_COUNT, COLUMN_COUNT = 60, 3


def make_matrix(rng):
    return np.column_stack([np.ones(ROW_COUNT), rng.normal(size=(ROW_COUNT, COLUMN_COUNT - 1))])


def make_rows(X, y):
    design = Design((Block((Numbers("X", X.shape[1]),)),))
    return Dataset(design.select_storage(len(y)), {"X": np.ascontiguousarray(X.T), Y: np.asarray(y, float)}, len(y))


@ignore_float_errors  # as `solve_problem` does: a trial step may overflow
def run_irls(X, y, family, ridge=None, maxiter=100, callback=lambda state: None):
    objective = RowObjective(make_rows(X, y), Likelihood(family))
    start = objective.evaluate(np.zeros(X.shape[1]), HessianType.OBSERVED)
    return solve_irls(objective, StepSolver(Penalty(ridge)), start, Control(maxiter), callback)


@given(SEEDS)
def test_irls_with_gaussian_loss_and_ridge_matches_closed_form(seed):
    rng = np.random.default_rng(seed)
    X, y, ridge = make_matrix(rng), rng.normal(size=ROW_COUNT), rng.uniform(0, 20, COLUMN_COUNT)
    solution = run_irls(X, y, Gaussian(), ridge)
    np.testing.assert_allclose(solution.coef, np.linalg.solve(X.T @ X + np.diag(ridge), X.T @ y), atol=1e-12)
    assert solution.status is SolverStatus.CONVERGED


@given(SEEDS)
def test_irls_from_distant_start_descends_to_zero_poisson_score(seed):
    rng = np.random.default_rng(seed)
    X = make_matrix(rng)
    y = rng.poisson(np.exp(X @ [5, 0.5, -0.5]))
    solution = run_irls(X, y, Poisson())
    np.testing.assert_allclose(X.T @ (y - np.exp(X @ solution.coef)), 0, atol=1e-8 * y.sum())
    assert (np.diff(solution.history) <= 1e-9 * solution.history[0]).all()


def test_irls_at_maxiter_returns_iteration_limit():
    rng = np.random.default_rng(0)
    solution = run_irls(make_matrix(rng), rng.poisson(50, ROW_COUNT), Poisson(), maxiter=2)
    assert (solution.status, len(solution.history), solution.converged) == (SolverStatus.ITERATION_LIMIT, 2, False)


def test_irls_returns_status_requested_by_callback():
    rng = np.random.default_rng(0)
    X, y = make_matrix(rng), rng.poisson(3, ROW_COUNT)
    solution = run_irls(X, y, Poisson(), callback=lambda state: SolverStatus.SEPARATED)
    assert (solution.status, len(solution.history)) == (SolverStatus.SEPARATED, 1)


@given(SEEDS, st.sampled_from([0.1, 0.5, 0.83]))
def test_interior_point_with_pinball_loss_matches_linprog(seed, q):
    rng = np.random.default_rng(seed)
    X, y, zeros = make_matrix(rng), rng.standard_t(2, ROW_COUNT), np.zeros(COLUMN_COUNT)
    identity = np.eye(ROW_COUNT)
    expected = optimize.linprog(
        np.r_[zeros, np.full(ROW_COUNT, q), np.full(ROW_COUNT, 1 - q)],
        A_eq=np.hstack([X, identity, -identity]),
        b_eq=y,
        bounds=[(None, None)] * COLUMN_COUNT + [(0, None)] * (2 * ROW_COUNT),
    )
    loss, no_penalty = PiecewiseLinear([0], [q - 1, q]), PenaltyTerms(np.ones(COLUMN_COUNT), zeros, zeros, zeros)
    result = make_rows(X, y).map_reduce(lambda chunk: solve_interior_point(chunk, loss, no_penalty, zeros, 100, 1e-10))
    residuals = y - X @ result.coef
    assert result.converged
    assert residuals @ (q - (residuals < 0)) == pytest.approx(expected.fun, rel=1e-8)


@given(SEEDS)
def test_coordinate_descent_satisfies_lasso_optimality_conditions(seed):
    rng = np.random.default_rng(seed)
    X, y, l1 = make_matrix(rng), rng.normal(size=ROW_COUNT), rng.uniform(1, 10, COLUMN_COUNT)
    gram, coef, group_starts = X.T @ X, np.zeros((1, COLUMN_COUNT)), np.arange(COLUMN_COUNT + 1)
    assert run_coordinate_descent(
        gram, (X.T @ y)[None], coef, group_starts, gram.diagonal().copy(), l1, 0 * l1, 1e-24, 999
    )
    score, is_active = X.T @ (y - X @ coef[0]), coef[0] != 0
    np.testing.assert_allclose(score[is_active], (l1 * np.sign(coef[0]))[is_active], atol=1e-8)
    assert (np.abs(score[~is_active]) <= l1[~is_active]).all()


@pytest.mark.parametrize(("upper_bound", "expected"), [(5.0, [np.log(2), -1]), (0.25, [0.25, -1])])
def test_box_newton_finds_interior_or_boundary_minimum(upper_bound, expected):
    derivatives = compute_finite_differences(lambda p: np.exp(p[0]) - 2 * p[0] + (p[1] + 1) ** 2)
    minimum = minimise_in_box(derivatives, np.array([-3.0, 0.0]), np.full(2, -5.0), np.full(2, upper_bound))
    np.testing.assert_allclose(minimum, expected, atol=1e-6)


def test_minimum_norm_step_with_singular_hessian_matches_pseudoinverse():
    rng = np.random.default_rng(0)
    X, residuals = make_matrix(rng)[:, [0, 1, 1]], rng.normal(size=ROW_COUNT)
    approximation = QuadraticApproximation(np.zeros(3), residuals @ residuals, X.T @ residuals, BlockGram(X.T @ X))
    step = compute_minimum_norm_step(approximation, np.ones(3, bool))
    np.testing.assert_allclose(step, np.linalg.pinv(X) @ residuals, atol=1e-10)


def test_m_scale_update_converges_to_root_of_scale_equation():
    rng = np.random.default_rng(0)
    X, y, scale = make_matrix(rng), rng.standard_t(2, ROW_COUNT), 20.0
    for _ in range(30):
        scale = update_m_scale(make_rows(X, y), np.zeros(COLUMN_COUNT), scale, COLUMN_COUNT)
    assert isinstance(BISQUARE, Tukey) and BISQUARE.c == pytest.approx(1.5476, abs=1e-4)  # 50% breakdown
    normalised_loss = 1 - np.maximum(1 - (y / scale / BISQUARE.c) ** 2, 0) ** 3
    assert normalised_loss.sum() == pytest.approx((ROW_COUNT - COLUMN_COUNT) / 2)


@pytest.mark.parametrize("is_separable", [True, False])
def test_separation_search_finds_direction_only_for_separable_classes(is_separable):
    rng = np.random.default_rng(0)
    X = make_matrix(rng)
    y = X[:, 1] + (0 if is_separable else rng.normal(size=ROW_COUNT)) > 0
    coef, excluded = run_irls(X, y, Binomial(), maxiter=8).coef, np.zeros(COLUMN_COUNT, bool)
    direction = find_separating_direction(make_rows(X, y), Likelihood(Binomial()), coef, coef, excluded, None)
    if is_separable:
        assert ((2 * y - 1) * (X @ direction) > 0).all()
    else:
        assert direction is None


@pytest.mark.parametrize("family", [NegativeBinomial(), Beta(), Tweedie()], ids=lambda family: family.name)
@pytest.mark.parametrize("shape", [-1.2, 0.4, 2.5])
def test_joint_objective_derivatives_match_finite_differences(family, shape):
    rng = np.random.default_rng(0)
    X, counts = make_matrix(rng), rng.poisson(2, ROW_COUNT)
    y = {"Beta": rng.beta(2, 3, ROW_COUNT), "Tweedie": rng.gamma(counts, 1.0)}.get(family.name, counts)
    rows = make_rows(X, y).with_columns({WEIGHTS: rng.uniform(0.5, 2, ROW_COUNT)})
    objective = JointObjective(rows, Likelihood(family))
    point = np.array([0.3, 0.1, -0.2, shape, 0.2][: COLUMN_COUNT + 1 + family.has_scale])
    approximation = objective.evaluate(point, HessianType.OBSERVED)
    for index, step in enumerate(1e-5 * np.eye(len(point))):
        forward, backward = (objective.evaluate(point + sign * step, HessianType.OBSERVED) for sign in (1, -1))
        assert (backward.deviance - forward.deviance) / 4e-5 == pytest.approx(approximation.score[index], rel=1e-6)
        expected_hessian = (backward.score - forward.score) / 2e-5
        np.testing.assert_allclose(approximation.gram.dense_block[index], expected_hessian, rtol=1e-5, atol=1e-6)


@given(SEEDS)
def test_block_gram_with_diagonal_block_matches_dense_linear_algebra(seed):
    rng = np.random.default_rng(seed)
    X = np.column_stack([rng.normal(size=ROW_COUNT), np.eye(5)[np.arange(ROW_COUNT) % 5], rng.normal(size=ROW_COUNT)])
    matrix, dense_indices, rhs = X.T @ X, [0, 6], rng.normal(size=7)
    dense_block = matrix[np.ix_(dense_indices, dense_indices)]
    gram = BlockGram(dense_block, slice(1, 6), matrix.diagonal()[1:6], matrix[1:6, dense_indices])
    np.testing.assert_allclose(gram.solve(rhs), np.linalg.solve(matrix, rhs), atol=1e-12)
    np.testing.assert_allclose(gram.inverse.to_array(), np.linalg.inv(matrix), atol=1e-12)
    assert gram.compute_log_determinant() == pytest.approx(np.linalg.slogdet(matrix)[1])


def test_fit_reaches_irls_loop_within_five_calls(monkeypatch):
    stacks = []

    def record_stack(*args):
        stacks.append([frame.function for frame in inspect.stack(0)])
        return solve_irls(*args)

    monkeypatch.setattr("linfer.solvers.likelihood_solver.solve_irls", record_stack)
    lf.poisson("y ~ x", {"y": [1, 0, 3, 2, 5], "x": [1, 2, 3, 4, 5]}).fit()
    assert stacks[0].index("fit") == 5
