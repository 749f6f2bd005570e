"""The one-hidden-layer probe, trained in batches of fits.

Training is full-batch gradient descent with momentum. The first layer starts as a small random linear
combination of the fit's rows and stays in their span, so with few rows only the combination's coefficients
are trained, against the Gram matrix. Both parameterizations give the same network, which would not hold with
Adam.
"""

lazy import torch
lazy from torch import Tensor

from probeshift.experiments.probe_stability.estimators.registry import register_estimator
lazy from probeshift.experiments.probe_stability.config import ProbeSettings
lazy from probeshift.experiments.probe_stability.fit_problem import FitProblem
lazy from probeshift.experiments.probe_stability.probe_batch import MlpProbeBatch
lazy from probeshift.linalg.matmul import build_packed_matmul, compute_gram_matrix

# Inputs are scaled to a largest variance of 1 in any direction, so one step size suits all data.
_STEP_SIZE = 0.5
_MOMENTUM = 0.9
_INITIAL_RMS = 0.1
_POWER_STEPS = 6
# On a CPU, fits train in groups whose matrices stay in the cache between steps.
_MAX_ELEMENTS_PER_GROUP = 2**20


def _estimate_max_variance(factors: list[Tensor], weights: Tensor, start: Tensor) -> Tensor:
    """Return the top variance [fits, 1, 1] by power iteration. The product of `factors` is the Gram matrix."""
    vector = start
    for _ in range(_POWER_STEPS):
        vector = torch.nn.functional.normalize(vector, dim=2) * weights.sqrt()
        for factor in factors:
            vector = vector @ factor
        vector = vector * weights.sqrt()
    return vector.square().sum(2, keepdim=True).sqrt()


def _train_in_place(
    network: tuple[Tensor, Tensor, Tensor],
    input_matrix: Tensor,
    uses_gram: bool,
    targets: Tensor,
    weights: Tensor,
    step_count: int,
) -> None:
    """Train `network`, whose first layer times `input_matrix` gives the pre-activations [fits, hidden, rows]."""
    layer, output_weights, output_biases = network
    multiply_forward = build_packed_matmul(input_matrix, layer.shape[1])
    multiply_backward = None if uses_gram else build_packed_matmul(input_matrix.mT, layer.shape[1])
    velocities = [torch.zeros_like(parameter) for parameter in network]
    for _ in range(step_count):
        activations = multiply_forward(layer).relu_()
        logits = torch.baddbmm(output_biases, output_weights, activations)
        errors = (
            (logits.sigmoid_() if logits.shape[1] == 1 else logits.softmax(1)).sub_(targets).mul_(weights)
        )
        output_gradient = errors @ activations.mT
        hidden_gradient = activations.sign_().mul_(output_weights.mT @ errors)
        gradients = (
            multiply_backward(hidden_gradient) if multiply_backward else hidden_gradient,
            output_gradient,
            errors.sum(2, True),
        )
        for parameter, velocity, gradient in zip(network, velocities, gradients, strict=True):
            torch.add(gradient, velocity, alpha=_MOMENTUM, out=velocity)
            parameter.sub_(velocity, alpha=_STEP_SIZE)


@register_estimator(
    "mlp",
    display_name="MLP",
    description="A network with one hidden ReLU layer, whose direction is its mean input gradient.",
    order=30,
)
def fit_mlp_probes(problem: FitProblem) -> MlpProbeBatch:
    """Train one network per row of `problem.weights`."""
    features, settings = problem.features, problem.settings
    generator = torch.Generator().manual_seed(problem.seed)
    one_hot = torch.nn.functional.one_hot(problem.labels, problem.class_count).T
    targets = (one_hot[1:] if problem.class_count == 2 else one_hot).float()
    max_row_count = int((problem.weights > 0).sum(1).max())
    chunks = problem.split_weights(max_row_count * max(features.shape[1], settings.mlp_hidden))
    return MlpProbeBatch.concatenate(
        [_fit_chunk(features, targets, weights, settings, generator) for weights in chunks]
    )


def _fit_chunk(
    features: Tensor,
    targets: Tensor,
    weights: Tensor,
    settings: ProbeSettings,
    generator: torch.Generator,
) -> MlpProbeBatch:
    """Train on `features` [rows, width] and `targets` [outputs, rows], with normalized `weights` [fits, rows]."""
    fit_count, hidden_size, width = len(weights), settings.mlp_hidden, features.shape[1]
    max_row_count = int((weights > 0).sum(1).max())
    # Each fit's weighted rows come first; zero-weight rows pad the smaller fits.
    row_indices = (weights <= 0).to(torch.uint8).argsort(dim=1, stable=True)[:, :max_row_count]
    weights = weights.gather(1, row_indices)[:, None]
    targets = targets[:, row_indices].transpose(0, 1).contiguous()
    inputs = features.index_select(0, row_indices.flatten()).view(fit_count, max_row_count, width)
    center = weights @ inputs
    inputs -= center

    # Drawn on the CPU, so that every device starts from the same network.
    row_coefficients = (
        torch.randn(fit_count, hidden_size, max_row_count, generator=generator).to(features) * weights.sqrt()
    )
    output_weights = (
        torch.randn(fit_count, len(targets[0]), hidden_size, generator=generator).to(features)
        / hidden_size**0.5
    )

    uses_gram = max_row_count < 2 * width
    factors = [compute_gram_matrix(inputs)] if uses_gram else [inputs, inputs.mT]
    variance = _estimate_max_variance(factors, weights, row_coefficients[:, :1])
    scale = torch.where(variance > 0, variance.rsqrt(), 0)
    # A constant input of 1 implements the hidden units' biases.
    if uses_gram:
        layer, input_matrix = row_coefficients, factors[0].mul_(scale.square()).add_(1)
    else:
        design = torch.nn.functional.pad(inputs.mul_(scale), (0, 1), value=1.0)
        layer, input_matrix = row_coefficients @ design, design.mT
    rms = ((layer @ input_matrix).square() * weights).sum(2, keepdim=True).sqrt()
    layer *= _INITIAL_RMS / rms

    output_biases = features.new_zeros(fit_count, len(targets[0]), 1)
    group_size = max(1, _MAX_ELEMENTS_PER_GROUP // input_matrix[0].numel()) if features.is_cpu else fit_count
    for start in range(0, fit_count, group_size):
        group = slice(start, start + group_size)
        network = layer[group], output_weights[group], output_biases[group]
        _train_in_place(
            network, input_matrix[group], uses_gram, targets[group], weights[group], settings.mlp_steps
        )

    if uses_gram:
        input_weights, biases = (layer * scale.square()) @ inputs, layer.sum(2)
    else:
        input_weights, biases = layer[..., :-1] * scale, layer[..., -1]
    return MlpProbeBatch(
        input_weights, biases - (input_weights @ center.mT)[..., 0], output_weights, output_biases[..., 0]
    )
