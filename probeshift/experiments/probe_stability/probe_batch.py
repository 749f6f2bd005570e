"""Batches of fitted probes, and the comparison of their directions."""

from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor

from probeshift.linalg.matmul import matmul


@dataclass(frozen=True)
class ProbeBatch:
    """Linear probes. Two classes have one output, positive for class 1; more have one output each."""

    weights: Tensor
    """[fits, units, width]. A linear probe's units are its outputs."""
    biases: Tensor
    """[fits, units]"""

    def get_tensors(self) -> dict[str, Tensor]:
        """Return the parameters by field name."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __getitem__(self, fits: slice) -> Self:
        return type(self)(**{name: tensor[fits] for name, tensor in self.get_tensors().items()})

    def __len__(self) -> int:
        return len(self.weights)

    @classmethod
    def concatenate(cls, batches: list[Self]) -> Self:
        """Join `batches` along the fit axis."""
        if len(batches) == 1:
            return batches[0]
        columns = zip(*(batch.get_tensors().values() for batch in batches), strict=True)
        return cls(*map(torch.cat, columns))

    def apply_first_layer(self, features: Tensor) -> Tensor:
        """Map `features` [rows, width] to pre-activations [fits, units, rows]."""
        return matmul(self.weights, features.T).add_(self.biases[..., None])

    def apply_output_layer(self, first_layer: Tensor) -> Tensor:
        """Map `first_layer` [fits, units, rows] to scores [fits, outputs, rows]."""
        return first_layer

    def compute_scores(self, features: Tensor) -> Tensor:
        """Map `features` [rows, width] to scores [fits, outputs, rows]."""
        return self.apply_output_layer(self.apply_first_layer(features))

    def compute_directions(self, anchor_features: Tensor) -> Tensor:
        """Compute each probe's mean input gradient.

        Args:
            anchor_features: [rows, width], the rows to average over. A linear probe's gradient is constant.

        Returns:
            [fits, outputs, width], centered across classes.
        """
        return center_outputs(self.weights)


@dataclass(frozen=True)
class MlpProbeBatch(ProbeBatch):
    """Probes whose units pass through a ReLU and then a linear layer."""

    output_weights: Tensor
    """[fits, outputs, units]"""
    output_biases: Tensor
    """[fits, outputs]"""

    def apply_output_layer(self, first_layer: Tensor) -> Tensor:
        return torch.baddbmm(self.output_biases[..., None], self.output_weights, first_layer.relu())

    def compute_directions(self, anchor_features: Tensor) -> Tensor:
        active_fractions = self.apply_first_layer(anchor_features).gt_(0).mean(2)
        return center_outputs((self.output_weights * active_fractions[:, None]) @ self.weights)


def center_outputs(outputs: Tensor) -> Tensor:
    """Subtract the mean over `outputs` [..., outputs, n], which affects no prediction. One output is unchanged."""
    return outputs if outputs.shape[-2] == 1 else outputs - outputs.mean(-2, keepdim=True)


def compute_mean_cosine(first: Tensor, second: Tensor) -> Tensor:
    """Compute the signed cosine of corresponding outputs, averaged over outputs.

    Args:
        first: [..., outputs, n].
        second: [..., outputs, n], broadcast against `first`.

    Returns:
        The cosines [...], with NaN where a vector is zero.
    """
    norm_products: Tensor = torch.linalg.vector_norm(first, dim=-1) * torch.linalg.vector_norm(second, dim=-1)
    return ((first * second).sum(-1) / norm_products).mean(-1)


def predict_labels(scores: Tensor) -> Tensor:
    """Map `scores` [..., outputs, rows] to labels [..., rows]."""
    return (scores[..., 0, :] > 0).long() if scores.shape[-2] == 1 else scores.max(-2).indices
