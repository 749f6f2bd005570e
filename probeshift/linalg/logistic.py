"""Batched ridge-penalized logistic regression, with each fit given as row weights on one matrix.

The method is truncated Newton with conjugate gradients (Nocedal and Wright, Numerical Optimization, chapter
7). All fits use the same data products and the same preconditioner axes.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from probeshift.errors import InputError
from probeshift.linalg.matmul import matmul

_MAX_NEWTON_STEPS = 100
_MAX_CG_STEPS = 500
_MAX_STEP_HALVINGS = 40
_PRECONDITIONER_RANK = 24
# The approximate number of data products per fit, which decides whether a QR reduction is cheaper.
_PRODUCTS_PER_FIT = 20


class ConvergenceError(InputError):
    """The gradient did not fall to the tolerance at this precision."""


@dataclass(frozen=True)
class LogisticFits:
    """Two classes have one output, the log-odds of class 1. More classes have one output each."""

    coefficients: Tensor
    """[fits, outputs, width]"""
    intercepts: Tensor
    """[fits, outputs]"""


def fit_logistic(
    features: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    ridge: float,
    class_count: int = 2,
    fit_intercept: bool = True,
    tolerance: float = 1e-4,
) -> LogisticFits:
    """Minimize the weighted mean log-loss + (ridge/2)|w|^2, once per row of `weights`.

    Args:
        features: [rows, width]. Sets the precision and the device.
        labels: [rows], from 0 to `class_count` - 1.
        weights: [fits, rows], masks or non-negative weights. The default is one fit on all rows.
        ridge: The penalty. For equal weights, scikit-learn's C is 1 / (rows x ridge).
        class_count: The number of classes.
        fit_intercept: Whether to fit an unpenalized intercept.
        tolerance: The maximum gradient norm of each solution.

    Returns:
        The coefficients [fits, outputs, width] and the intercepts [fits, outputs].

    Raises:
        ConvergenceError: A fit did not reach `tolerance`.
    """
    row_count, width = features.shape
    weights = features.new_ones(1, row_count) if weights is None else weights.to(features)
    weights = weights.contiguous() / weights.sum(1, keepdim=True)
    one_hot = torch.nn.functional.one_hot(labels.long(), class_count).T.to(features)
    targets = (one_hot[1:] if class_count == 2 else one_hot).contiguous()

    center = features.mean(0) if fit_intercept else features.new_zeros(width)
    design = features - center if fit_intercept else features
    # The solution lies in the span of the rows, which is the smaller space if row_count < width.
    basis = None
    if row_count * width < _PRODUCTS_PER_FIT * len(weights) * len(targets) * (width - row_count):
        basis, triangular = torch.linalg.qr(design.T)
        design = triangular.T

    solution = _NewtonSolver(design, targets, weights, ridge, fit_intercept).solve(tolerance)
    coefficients = solution[..., : design.shape[1]]
    if basis is not None:
        coefficients = matmul(coefficients, basis.T)
    offsets = solution[..., -1] if fit_intercept else 0.0
    return LogisticFits(coefficients, offsets - coefficients @ center)


def _compute_inner_products(first: Tensor, second: Tensor) -> Tensor:
    """Return one inner product per fit, [fits, 1, 1]."""
    return (first * second).sum((1, 2), keepdim=True)


def _estimate_leading_axes(design: Tensor) -> tuple[Tensor, Tensor]:
    """Return the top second moments [rank], ascending, and their axes [width, rank], by one power step."""
    start = design[:: max(1, len(design) // _PRECONDITIONER_RANK)][:_PRECONDITIONER_RANK]
    axes = torch.linalg.qr(matmul(matmul(start, design.T), design).T).Q
    projected = matmul(axes.T, design.T)
    moments, rotation = torch.linalg.eigh(projected @ projected.T / len(design))
    return moments.clamp(min=0), axes @ rotation


class _NewtonSolver:
    """Parameters are [fits, outputs, width], with the intercept last. Logits are [fits, outputs, rows]."""

    def __init__(self, design: Tensor, targets: Tensor, weights: Tensor, ridge: float, fit_intercept: bool):
        self.targets, self.weights, self.ridge = targets, weights[:, None], ridge
        self.is_binary = len(targets) == 1
        self.moments, self.axes = _estimate_leading_axes(design)
        self.penalty = design.new_full(design.shape[1:], ridge)
        self.axis_penalty = torch.full_like(self.moments, ridge)
        if fit_intercept:
            pad = torch.nn.functional.pad
            design, self.moments = pad(design, (0, 1), value=1.0), pad(self.moments, (0, 1), value=1.0)
            self.penalty, self.axis_penalty = pad(self.penalty, (0, 1)), pad(self.axis_penalty, (0, 1))
            self.axes = torch.block_diag(self.axes, design.new_ones(1, 1))
        self.design = design

    def solve(self, tolerance: float) -> Tensor:
        """Return the parameters once every fit's gradient norm is at most `tolerance`."""
        shape = len(self.weights), len(self.targets)
        parameters = self.design.new_zeros(*shape, self.design.shape[1])
        logits = self.design.new_zeros(*shape, len(self.design))
        loss = self._compute_loss(parameters, logits)
        for _ in range(_MAX_NEWTON_STEPS):
            probabilities = logits.sigmoid() if self.is_binary else logits.softmax(1)
            gradient = matmul(self.weights * (probabilities - self.targets), self.design)
            gradient.addcmul_(self.penalty, parameters)
            gradient_norm = _compute_inner_products(gradient, gradient).sqrt()
            if (gradient_norm <= tolerance).all():
                return parameters
            if not gradient_norm.isfinite().all():
                break
            # Converged fits take no step. The CG tolerance of the others tightens near the optimum.
            cg_tolerance = (gradient_norm * gradient_norm.sqrt().clamp(max=0.25)).clamp(min=tolerance / 2)
            step = self._compute_newton_step(
                gradient * (gradient_norm > tolerance), probabilities, cg_tolerance
            )
            parameters, logits, loss = self._run_line_search(
                parameters, logits, loss, step, _compute_inner_products(gradient, step)
            )
        raise ConvergenceError(
            f"A logistic fit did not reach a gradient norm of {tolerance:g}.",
            f"Increase ridge (currently {self.ridge:g}), or check the features for extreme values.",
        )

    def _compute_loss(self, parameters: Tensor, logits: Tensor) -> Tensor:
        if self.is_binary:
            losses = -torch.nn.functional.logsigmoid(logits * (2 * self.targets - 1))
        else:
            losses = -logits.log_softmax(1) * self.targets
        return (
            _compute_inner_products(self.weights, losses)
            + _compute_inner_products(self.penalty * parameters, parameters) / 2
        )

    def _run_line_search(
        self, parameters: Tensor, logits: Tensor, loss: Tensor, step: Tensor, slope: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Halve each fit's step until it meets the Armijo condition, with a tolerance for rounding."""
        logit_step = matmul(step, self.design.T)
        max_loss = loss * (1 + 32 * torch.finfo(loss.dtype).eps)
        step_size = torch.ones_like(loss)
        for _ in range(_MAX_STEP_HALVINGS):
            candidate = parameters.addcmul(step_size, step), logits.addcmul(step_size, logit_step)
            loss = self._compute_loss(*candidate)
            accepted = loss <= max_loss + 1e-4 * step_size * slope
            if accepted.all():
                break
            step_size = torch.where(accepted, step_size, step_size / 2)
        return *candidate, loss

    def _build_preconditioner(self, curvature: Tensor) -> Callable[[Tensor], Tensor]:
        """Approximate the inverse Hessian by giving all rows of a fit its mean `curvature` [fits, 1, 1]."""
        complement_scale = 1 / (self.ridge + curvature * self.moments[0])
        axis_correction = 1 / (self.axis_penalty + curvature * self.moments) - complement_scale
        return lambda vector: (((vector @ self.axes) * axis_correction) @ self.axes.T).addcmul_(
            vector, complement_scale
        )

    def _compute_newton_step(self, gradient: Tensor, probabilities: Tensor, cg_tolerance: Tensor) -> Tensor:
        """Solve Hessian x step = -gradient until each fit's residual norm is below `cg_tolerance`."""
        weighted = self.weights * probabilities
        variances = weighted * (1 - probabilities)
        curvature = variances.sum((1, 2), keepdim=True) / max(1, len(self.targets) - 1)
        precondition = self._build_preconditioner(curvature.clamp(min=1e-6))

        step, residual, squared_tolerance = torch.zeros_like(gradient), -gradient, cg_tolerance.square()
        direction = precondition(residual)
        residual_product = _compute_inner_products(residual, direction)
        active = residual_product > 0
        for _ in range(_MAX_CG_STEPS):
            logit_change = matmul(direction, self.design.T)
            if self.is_binary:
                logit_change *= variances
            else:
                logit_change = (logit_change - (probabilities * logit_change).sum(1, keepdim=True)) * weighted
            hessian_product = matmul(logit_change, self.design).addcmul_(self.penalty, direction)
            directional_curvature = _compute_inner_products(direction, hessian_product)
            active &= directional_curvature > 0
            step_size = torch.where(active, residual_product / directional_curvature, 0)
            step.addcmul_(step_size, direction)
            residual.addcmul_(step_size, hessian_product, value=-1)
            active &= _compute_inner_products(residual, residual) > squared_tolerance
            if not active.any():
                break
            preconditioned = precondition(residual)
            previous_product, residual_product = (
                residual_product,
                _compute_inner_products(residual, preconditioned),
            )
            direction = preconditioned.addcmul_(
                torch.where(active, residual_product / previous_product, 0), direction
            )
        return step
