"""The spectral identifiability predictors (SIP, arXiv 2511.16288): an eigengap over its sampling error.

Lanczos iteration avoids decomposing a width x width matrix per half sample. It needs only products with the
data, and all halves are batched into each product.
"""

from collections.abc import Callable

lazy import numpy as np
lazy import torch
lazy from torch import Tensor

from probeshift.experiments.probe_stability.predictors.registry import register_predictor
lazy from probeshift.experiments.probe_stability.splits import create_random_state
lazy from probeshift.experiments.probe_stability.training_set import TrainedProbe, TrainingSet
lazy from probeshift.linalg.class_means import compute_class_means
lazy from probeshift.linalg.matmul import compute_gram_matrix, matmul

_LANCZOS_STEPS = 24
_MAX_VECTORS_PER_CHUNK = 512


def _run_lanczos(apply_operator: Callable[[Tensor], Tensor], start: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return Ritz values [..., steps], their eigenvectors [..., steps, steps] and the basis [..., steps, width]."""
    basis = [torch.nn.functional.normalize(start, dim=-1)]
    diagonal: list[Tensor] = []
    subdiagonal: list[Tensor] = []
    for _ in range(_LANCZOS_STEPS):
        image = apply_operator(basis[-1])
        if subdiagonal:
            image.addcmul_(subdiagonal[-1], basis[-2], value=-1)
        diagonal.append((image * basis[-1]).sum(-1, keepdim=True))
        image.addcmul_(diagonal[-1], basis[-1], value=-1)
        subdiagonal.append(torch.linalg.vector_norm(image, dim=-1, keepdim=True))
        basis.append(image / subdiagonal[-1].clamp(min=1e-12))
    tridiagonal = torch.cat(diagonal, -1).diag_embed() + torch.cat(subdiagonal[:-1], -1).diag_embed(-1)
    values, vectors = torch.linalg.eigh(tridiagonal.double())
    return values.float(), vectors.float(), torch.stack(basis[:-1], -2)


def _project_onto_row_span(training_set: TrainingSet) -> Tensor:
    """Return the training rows in a basis of their span, if they number less than half the width."""
    row_count, width = training_set.features.shape
    return (
        torch.linalg.qr(training_set.features.T, mode="r").R.T
        if 2 * row_count < width
        else training_set.features
    )


def _draw_half_weights(training_set: TrainingSet) -> Tensor:
    """Return averaging weights [2, splits, rows] for the splits whose halves both contain every class."""
    first = training_set.draw_split_positions(training_set.settings.predictors.sip_halves, "sip") < 0.5
    halves = np.stack([first, ~first])
    weights = training_set.to_tensor(halves[:, training_set.has_all_classes(halves).all(0)]).float()
    return weights / weights.sum(2, keepdim=True)


def _compute_log_ratio(gap: Tensor, differences: Tensor) -> float:
    """Return log(gap / error), where error is half the median of the operator-norm `differences`."""
    return float((gap / (differences.quantile(0.5) / 2)).log())


def _compute_whitened_contrasts(training_set: TrainingSet, features: Tensor, weights: Tensor) -> Tensor:
    """Return U [samples, classes - 1, n] with U'U = W^(-1/2) Sb W^(-1/2) and W = Sw/2 + (tr Sw / 2d) I."""
    means, class_fractions = compute_class_means(
        features, training_set.to_tensor(training_set.labels), weights, training_set.class_count
    )
    # Helmert contrasts of each class with the preceding classes: K - 1 vectors whose outer products sum to Sb.
    cumulative_fractions = class_fractions.cumsum(1)[..., None]
    preceding_means = ((means * class_fractions[..., None]).cumsum(1) / cumulative_fractions)[:, :-1]
    contrasts = (means[:, 1:] - preceding_means) * (
        class_fractions[:, 1:, None] * cumulative_fractions[:, :-1] / cumulative_fractions[:, 1:]
    ).sqrt()
    weighted_means = means * class_fractions[..., None]
    trace = weights @ features.square().sum(1) - (weighted_means * means).sum((1, 2))

    def apply_within_scatter(vectors: Tensor) -> Tensor:
        scattered = matmul(matmul(vectors, features.T).mul_(weights[:, None]), features)
        return scattered - vectors @ means.mT @ weighted_means

    values, vectors, basis = _run_lanczos(apply_within_scatter, contrasts)
    whitening = ((values.clamp(min=0) + trace[:, None, None] / training_set.features.shape[1]) / 2).rsqrt()
    coefficients = (vectors * (whitening * vectors[..., 0, :])[..., None, :]).sum(-1)
    return (coefficients[..., None, :] @ basis)[..., 0, :] * contrasts.square().sum(-1, keepdim=True).sqrt()


@register_predictor(
    "sip",
    display_name="SIP",
    description="The log of the whitened between-class eigengap over its split-half sampling error.",
    reference="arXiv 2511.16288",
    kind="existing",
    depends_on_estimator=False,
    order=10,
)
def compute_sip(probe: TrainedProbe) -> float:
    """Return log(gap / error) for M = W^(-1/2) Sb W^(-1/2), whose gap is eigenvalue K - 1."""
    training_set = probe.training_set
    halves, (row_count, width) = _draw_half_weights(training_set), training_set.features.shape
    if not halves.numel() or width < training_set.class_count - 1:
        return np.nan
    weights = torch.cat([halves.new_full((1, row_count), 1 / row_count), *halves])
    features = _project_onto_row_span(training_set)
    chunks = weights.split(max(1, _MAX_VECTORS_PER_CHUNK // (training_set.class_count - 1)))
    contrasts = torch.cat(
        [_compute_whitened_contrasts(training_set, features, chunk) for chunk in chunks]
    ).double()
    if not contrasts.isfinite().all():
        return np.nan
    gap = torch.linalg.eigvalsh(contrasts[0] @ contrasts[0].T)[0]
    # M_A - M_B lies in the span of both halves' contrasts, so its norm is that of a small matrix.
    first, second = torch.linalg.qr(torch.cat(contrasts[1:].chunk(2), 1).mT, mode="r").R.chunk(2, dim=2)
    return _compute_log_ratio(gap, torch.linalg.eigvalsh(first @ first.mT - second @ second.mT).abs().amax(1))


@register_predictor(
    "sip_unlabelled",
    display_name="Unlabeled SIP",
    description="The log of the second moment's eigengap over its split-half sampling error.",
    reference="arXiv 2511.16288",
    depends_on_estimator=False,
    order=20,
)
def compute_sip_unlabeled(probe: TrainedProbe) -> float:
    """Return log(gap / error) for the second moment E[hh'], with the gap between eigenvalues K - 1 and K."""
    training_set = probe.training_set
    halves, features = _draw_half_weights(training_set), _project_onto_row_span(training_set)
    row_count, width = features.shape
    if not halves.numel() or width < training_set.class_count:
        return np.nan
    gram_factor = features.T if width <= row_count else features
    gram = compute_gram_matrix(gram_factor.contiguous()[None])[0]
    moments = torch.linalg.eigvalsh(gram / row_count).flip(0)
    signed_weights = halves[0] - halves[1]
    random_state = create_random_state(*training_set.seed_key, "sip start")
    start = training_set.to_tensor(random_state.standard_normal(signed_weights.shape)).float() @ features
    differences, _, _ = _run_lanczos(
        lambda vectors: matmul(matmul(vectors, features.T).mul_(signed_weights), features), start
    )
    return _compute_log_ratio(
        moments[training_set.class_count - 2] - moments[training_set.class_count - 1],
        differences.abs().amax(1),
    )
