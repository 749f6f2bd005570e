"""A model given on the command line, with its dtype and device."""

import json
from dataclasses import dataclass, replace
from functools import cached_property

from probeshift.data.locations import DataLocations
from probeshift.data.source_parsing import get_cwd_locations
from probeshift.models.config import Dtype, ModelPin
from probeshift.models.devices import get_default_dtype, select_device
from probeshift.models.pinning import pin_model, resolve_model_directory


@dataclass(frozen=True)
class ModelSpec:
    """A model identifier and its runtime options. The revision is resolved on first use."""

    identifier: str
    """`ID`, `ID@REVISION` or a local directory."""
    requested_dtype: Dtype | None = None
    device: str | None = None
    trust_remote_code: bool = False

    @cached_property
    def locations(self) -> DataLocations:
        return get_cwd_locations()

    @cached_property
    def pin(self) -> ModelPin:
        return pin_model(self.identifier, self.locations)

    @cached_property
    def dtype(self) -> Dtype:
        return self.requested_dtype or get_default_dtype(self.device)

    @cached_property
    def cache_key(self) -> list[str]:
        """The values that determine this model's output."""
        return [self.pin.revision, self.dtype, select_device(self.device).type]

    @cached_property
    def provenance(self) -> dict[str, str]:
        """The model metadata that is stored in a pool."""
        return {"model": self.pin.id, "revision": self.pin.revision, "dtype": self.dtype}

    def resolve_checkpoint_dtype(self) -> ModelSpec:
        """Return a spec that defaults to float32, unless the checkpoint itself is bfloat16."""
        if self.requested_dtype:
            return self
        config = json.loads((resolve_model_directory(self.pin, self.locations) / "config.json").read_bytes())
        is_bfloat16_checkpoint = "bfloat16" in (config.get("dtype"), config.get("torch_dtype"))
        return self if is_bfloat16_checkpoint else replace(self, requested_dtype="float32")
