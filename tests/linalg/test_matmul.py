import pytest
import torch

from probeshift.linalg.matmul import build_packed_matmul, compute_gram_matrix, matmul


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("fit_count", [1, 40])
def test_matmul_matches_float64_product_for_every_backend_and_layout(fit_count, transposed):
    torch.manual_seed(0)
    vectors = torch.randn(700, 3, fit_count).permute(2, 1, 0)
    matrix = torch.randn(300, 700).T if transposed else torch.randn(700, 301)[:, :300]
    assert torch.allclose(matmul(vectors, matrix).double(), vectors.double() @ matrix.double(), atol=1e-3)


@pytest.mark.parametrize("row_count", [2, 32])
def test_packed_matmul_matches_float64_product(row_count):
    torch.manual_seed(0)
    left, right = torch.randn(3, row_count, 400), torch.randn(3, 500, 400).mT
    assert torch.allclose(
        build_packed_matmul(right, row_count)(left).double(), left.double() @ right.double(), atol=1e-3
    )


@pytest.mark.parametrize("row_count", [5, 200, 777])
def test_gram_matrix_matches_float64_product(row_count):
    torch.manual_seed(0)
    rows = torch.randn(2, row_count, 130)
    assert torch.allclose(compute_gram_matrix(rows).double(), rows.double() @ rows.double().mT, atol=1e-3)
