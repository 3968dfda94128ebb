import pytest
import torch

from fastforget.core.moments import Moments, accumulate, zero_sums
from fastforget.instant.restore import fit_gate
from fastforget.instant.ridge import RIDGES, Regression, solutions

SIZES = pytest.mark.parametrize(("width", "scale"), [(13, 1.0), (160, 1e-9), (160, 1e9)])


def features(width, scale):
    """Four folds of clean and triggered rows, with a dead feature and one that only wakes."""
    clean = torch.randn(4, 150, width, dtype=torch.float64) + 2
    triggered = clean * torch.rand(width) + 0.3 * torch.randn_like(clean) + 1
    clean[..., [3, 5]], triggered[..., 3], triggered[..., 5] = 0, 0, 1
    return scale * clean, scale * triggered


def moments(clean, triggered):
    sums = zero_sums(width=2 * clean.shape[1], device="cpu")
    accumulate(sums, torch.cat([clean, triggered], 1))
    return Moments(sums)


def with_ridge(covariance, ridge):
    return covariance + ridge * covariance.diagonal().mean() * torch.eye(len(covariance))


@SIZES
def test_solutions_are_those_of_the_whole_system(width, scale):
    clean, triggered = (x.flatten(0, 1) for x in features(width, scale))
    covariance, step = clean.T.cov(), (triggered - clean).mean(0)
    wanted = torch.stack([torch.linalg.solve(with_ridge(covariance, r), step) for r in RIDGES])
    found = solutions(covariance, step, RIDGES)
    torch.testing.assert_close(scale * found, scale * wanted, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(scale * solutions(covariance, step, RIDGES[:1]), scale * wanted[:1])


def test_a_ridge_that_rounding_outweighs_gives_way_to_the_next():
    covariance = torch.tensor([[1, 1.0005], [1.0005, 1]], dtype=torch.float64)
    found = solutions(covariance, covariance.new_tensor([1, 0]), RIDGES)
    assert found.isfinite().all() and torch.allclose(found[0], found[1])


@SIZES
@pytest.mark.parametrize("copies", [0, 2])
def test_regression_from_sums_is_that_from_rows(width, scale, copies):
    clean, triggered = features(width, scale)
    x = torch.cat([triggered, *[clean] * copies], 1)
    y = torch.cat([clean, *[clean] * copies], 1) - x

    def fit(folds, ridge):
        inputs, outputs = x[folds].flatten(0, 1), y[folds].flatten(0, 1)
        center, shift = inputs.mean(0), outputs.mean(0)
        inputs = inputs - center
        M = torch.linalg.solve(with_ridge(inputs.T @ inputs, ridge), inputs.T @ outputs)
        return M, center, shift

    def error(fold, ridge):
        M, center, shift = fit(torch.arange(4) != fold, ridge)
        return ((x[fold] - center) @ M + shift - y[fold]).square().sum(1).mean()

    errors = torch.stack([sum(error(fold, ridge) for fold in range(4)) / 4 for ridge in RIDGES])
    regression = Regression(list(map(moments, clean, triggered)), copies)
    torch.testing.assert_close(regression.unseen_errors(), errors, rtol=1e-4, atol=0)

    M, center, shift = fit(slice(None), RIDGES[errors.argmin()])
    leading = torch.linalg.svd((x.flatten(0, 1) - center) @ M, full_matrices=False).Vh[:2].T
    A, B, *means = regression.fit(most_rank=2)
    torch.testing.assert_close(A @ B.T, M @ leading @ leading.T, rtol=0, atol=1e-3)
    torch.testing.assert_close(torch.stack(means) / scale, torch.stack([center, shift]) / scale)


@pytest.mark.parametrize("width", [6, 160])
def test_constant_features_whose_variance_is_only_rounding_give_a_finite_fit(width):
    clean, triggered = torch.rand(2, 1, width)
    folds = [moments(clean.expand(n, -1), triggered.expand(n, -1)) for n in (7, 11, 13, 17)]
    A, B, center, shift = Regression(folds, 0.0).fit(most_rank=3)
    restored = triggered + (triggered - center) @ A @ B.T + shift
    torch.testing.assert_close(restored.float(), clean)
    assert fit_gate(folds).direction.isfinite().all()


def test_features_that_are_all_zero_give_a_map_that_does_nothing():
    zeros = torch.zeros(20, 6)
    A, B, _, shift = Regression([moments(zeros, zeros)] * 4, 1.0).fit(most_rank=3)
    assert B.shape == (6, 1) and not A.any() and not shift.any()
    nothing = zeros.double()[:6]
    assert not solutions(nothing, nothing[0], RIDGES).any()
