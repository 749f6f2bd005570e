"""The closed forms that spare the audit from importing statsmodels."""

import numpy as np
import pytest
from statsmodels.regression.linear_model import OLS
from statsmodels.stats.multitest import multipletests

from probeshift.stats.holm import apply_holm_correction
from probeshift.stats.regression import fit_clustered_slope


@pytest.mark.parametrize("seed", range(3))
def test_holm_correction_equals_statsmodels(seed):
    p_values = np.random.default_rng(seed).choice([0.001, 0.004, 0.02, 0.03, 0.4], size=8)
    assert apply_holm_correction(p_values.tolist()) == pytest.approx(
        multipletests(p_values, method="holm")[1]
    )


@pytest.mark.parametrize("seed", range(3))
def test_clustered_slope_equals_statsmodels(seed):
    generator = np.random.default_rng(seed)
    clusters, (x, y) = 2 * generator.integers(7, size=40), generator.normal(size=(2, 40))
    expected = OLS(y, x).fit(cov_type="cluster", cov_kwds={"groups": clusters})
    assert fit_clustered_slope(x, y, clusters) == pytest.approx((expected.params[0], expected.bse[0]))
