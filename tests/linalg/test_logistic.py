import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from probeshift.linalg.logistic import ConvergenceError, fit_logistic


def generate_problem(row_count, width, class_count, seed=0):
    rng = np.random.RandomState(seed)
    labels = np.arange(row_count) % class_count
    features = rng.randn(row_count, width) + 3 * rng.randn(row_count, 2) @ rng.randn(2, width) + 5
    return features + 0.3 * rng.randn(class_count, width)[labels], labels, rng


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("row_count, width", [(40, 120), (150, 12), (30, 1)])
@pytest.mark.parametrize("ridge", [1.0, 0.01])
def test_weighted_fits_match_scikit_learn(row_count, width, class_count, ridge):
    features, labels, rng = generate_problem(row_count, width, class_count)
    weights = rng.rand(4, row_count) * (rng.rand(4, row_count) < 0.8)
    fits = fit_logistic(
        *map(torch.tensor, (features, labels, weights)), ridge=ridge, class_count=class_count, tolerance=1e-9
    )
    for index, sample_weights in enumerate(weights):
        reference = LogisticRegression(alpha=sample_weights.sum() * ridge, solver="newton-cg", tol=1e-10)
        reference.fit(features, labels, sample_weight=sample_weights)
        np.testing.assert_allclose(fits.coefficients[index], reference.coef_, atol=1e-5)
        np.testing.assert_allclose(fits.intercepts[index], reference.intercept_, atol=1e-4)


@pytest.mark.parametrize("row_count, width", [(3000, 60), (8, 200)])
def test_fit_without_intercept_meets_gradient_tolerance(row_count, width):
    features = torch.tensor(generate_problem(row_count, width, 2)[0] - 4.9)
    fits = fit_logistic(features, torch.ones(row_count), ridge=1e-4, fit_intercept=False, tolerance=1e-11)
    weights = fits.coefficients[0, 0].clone().requires_grad_()
    (torch.nn.functional.softplus(-features @ weights).mean() + 1e-4 / 2 * weights @ weights).backward()
    assert weights.grad.norm() <= 1e-11
    assert fits.intercepts.item() == 0


def test_constant_features_have_zero_coefficients():
    labels = torch.tensor([0, 1, 1, 1] * 3)
    fits = fit_logistic(torch.ones(12, 50), labels, torch.ones(5, 12), ridge=1.0)
    assert fits.coefficients.abs().max() < 1e-6
    np.testing.assert_allclose(fits.intercepts, np.log(3), atol=1e-3)


def test_unreachable_tolerance_raises_convergence_error():
    features, labels, _ = generate_problem(20, 3, 2)
    with pytest.raises(ConvergenceError):
        fit_logistic(torch.tensor(features).float(), torch.tensor(labels), ridge=1.0, tolerance=1e-14)
