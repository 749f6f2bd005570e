"""The presets of a new study."""

from dataclasses import dataclass, field
from typing import Any

from probeshift.data.locations import list_builtin_files
from probeshift.data.sources import BUILTIN_PREFIX
from probeshift.errors import InputError
from probeshift.study.draft_file import serialize_sources
lazy from probeshift.study.paper_pools import build_paper_pool_sources

_PYTHIA_PREFIX = "EleutherAI/pythia-"
_GPT2_MODEL_ID = "openai-community/gpt2"
_DEMO_CONCEPT_COUNT = 16


@dataclass(frozen=True)
class Preset:
    """The initial models, data and settings of a draft."""

    models: list[str]
    concepts: list[dict[str, Any]]
    pools: list[dict[str, Any]]
    settings: dict[str, Any] = field(default_factory=dict)
    """Dotted keys that differ from the schema's defaults."""


PRESET_DESCRIPTIONS = {
    "starter": "All 24 built-in concepts, three small models and the built-in pool. Fits a laptop.",
    "demo": "16 built-in concepts, Pythia 14M and 31M, and the built-in pool. A few minutes.",
    "paper": "Nine models up to 2.8B, and pools that you sample from Phi-3 and Gemma. Needs a GPU and vLLM.",
}


def get_preset(name: str) -> Preset:
    """Return the preset called `name`, or raise `InputError` with the known names."""
    if name not in PRESET_DESCRIPTIONS:
        raise InputError(f"There is no preset {name}.", f"Choose from: {', '.join(PRESET_DESCRIPTIONS)}.")
    concepts = [{"path": BUILTIN_PREFIX + concept} for concept in list_builtin_files("concepts")]
    pools = [{"path": f"{BUILTIN_PREFIX}arithmetic"}]
    small_models = [f"{_PYTHIA_PREFIX}70m", f"{_PYTHIA_PREFIX}160m"]
    if name == "demo":
        settings = {
            "benchmark.estimators": ["logistic", "mass_mean"],
            "hypotheses.h5.judge": "cross-encoder/nli-MiniLM2-L6-H768",
            "hypotheses.h5.sample": 100,
        }
        return Preset(
            [f"{_PYTHIA_PREFIX}14m", f"{_PYTHIA_PREFIX}31m"], concepts[:_DEMO_CONCEPT_COUNT], pools, settings
        )
    if name == "starter":
        return Preset([*small_models, _GPT2_MODEL_ID], concepts, pools)
    large_models = [f"{_PYTHIA_PREFIX}{size}" for size in ("410m", "1b", "1.4b", "2.8b")]
    models = [*small_models, *large_models, _GPT2_MODEL_ID, f"{_GPT2_MODEL_ID}-medium", "Qwen/Qwen2.5-0.5B"]
    return Preset(models, concepts, serialize_sources(build_paper_pool_sources()))
