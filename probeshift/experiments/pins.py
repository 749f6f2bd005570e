"""The model revisions and data digests that `freeze` resolves and stores in the plan."""

from typing import Literal

from probeshift.data.pins import ConceptPin, PoolPin
from probeshift.data.table_schemas import READER_VERSION
from probeshift.models.config import ModelPin, to_list
from probeshift.schema import Section

PluginKind = Literal["predictor", "estimator"]


class PluginPin(Section):
    name: str
    """The name in the plan: the reference, or an entry point's name."""
    kind: PluginKind
    reference: str
    """`module:attribute`."""
    digest: str
    """The digest of its source files."""
    packages: dict[str, str]
    """The version of each distribution that provides it. It is empty for a module in the project."""


class ActivationFilePin(Section):
    """The content of one entry of `benchmark.imported`."""

    path: str
    digest: str
    """The SHA-256 of the file."""
    alignment_digest: str
    """The digest of the table rows that each concept uses, which decides the text of each array row."""


class Pins(Section):
    models: list[ModelPin] = []
    layers: dict[str, int | list[int]] = {}
    """By model id, the 1-based index of the probed block, or the indices of several."""
    judge: ModelPin | None = None
    concepts: list[ConceptPin] = []
    pools: list[PoolPin] = []
    plugins: list[PluginPin] = []
    imported: list[ActivationFilePin] = []
    """One per entry of `benchmark.imported`, in its order."""
    reader_version: int = READER_VERSION
    """The rules under which the data files were read, and are read again."""

    def list_loaded_models(self) -> list[ModelPin]:
        """Return the judge and the probed models whose activations are not imported."""
        return [pin for pin in (*self.models, self.judge) if pin and not pin.is_imported]

    def describe_probed_models(self) -> list[str]:
        """Return each model's id with its layers, such as `gpt2 (layer 3, 6 of 12)`."""
        return [
            f"{pin.id} (layer {', '.join(map(str, self.get_layers(pin.id)))}"
            + (", imported)" if pin.is_imported else f" of {pin.blocks})")
            for pin in self.models
        ]

    def get_layers(self, model_id: str) -> list[int]:
        """Return the probed blocks of `model_id`, ascending. Equal indices are one level of the layer axis."""
        return to_list(self.layers[model_id])
