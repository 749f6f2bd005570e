"""Sites: the (layer, pooling) pairs at which a model is probed, and the cell ids that name them."""

from collections.abc import Sequence
from dataclasses import dataclass

from probeshift.experiments.cell_ids import build_cell_id
from probeshift.experiments.probe_stability.plan_view import BenchmarkPlan
from probeshift.models.config import Pooling


@dataclass(frozen=True)
class Site:
    """One layer under one pooling. Both are None for activations that do not come from a plan's grid."""

    layer: int | None = None
    """The 1-based index of the block."""
    pooling: Pooling | None = None
    is_only_site: bool = True
    """Cell ids omit the only site of a grid, as format 1 does."""

    @property
    def key(self) -> tuple[int, Pooling]:
        """The site's key in an `EncodedGrid`."""
        assert self.layer is not None and self.pooling is not None
        return self.layer, self.pooling

    def build_probe_cell_id(self, model: str, concept: str, estimator: str) -> str:
        """Return the cell id of a probe row. A shift row's id appends the shift."""
        site_parts = () if self.is_only_site else (f"layer {self.layer}", str(self.pooling))
        return build_cell_id("benchmark", model, concept, *site_parts, estimator)


UNSPECIFIED_SITE = Site()


def list_sites(plan: BenchmarkPlan, model_id: str) -> list[Site]:
    """Return the sites of the model `model_id`, ordered by layer and then by pooling. All models have as many."""
    assert plan.benchmark is not None
    layers, poolings = plan.pins.get_layers(model_id), plan.benchmark.activations.list_poolings()
    is_only_site = len(layers) * len(poolings) == 1
    return [Site(layer, pooling, is_only_site) for layer in layers for pooling in poolings]


def find_site(sites: Sequence[Site], layer: int | None, pooling: str | None) -> Site | None:
    """Return the element of `sites` that a stored row names, or None. A format 1 row names the only site."""
    if layer is None and pooling is None and len(sites) == 1:
        return sites[0]
    return next((site for site in sites if (site.layer, site.pooling) == (layer, pooling)), None)
