"""In-memory migration of frozen plans to the current format. The stored file and its digest never change.

Every value here is a literal from the release that wrote the format. Nothing is read from the current schema
or registries, so a new component or a new key's default never reaches an old plan.
"""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from probeshift.digest import has_valid_digest
from probeshift.errors import InputError, UnsupportedFormatError

SUPPORTED_PLAN_FORMATS = (1, 2)

# For each plan key added after format 1, the value that preserves format 1 behavior, by dotted key.
# `None` keeps an optional key unset. A key in a list of tables applies to every table of the list.
FORMAT_1_VALUES: dict[str, Any] = {
    "benchmark.data.encoding": None,
    "benchmark.data.shift": None,
    "benchmark.data.shift_by_length": None,
    "alignment.pools.encoding": None,
    "alignment.pools.missing_score": 0,
    "release.head_id": None,
    "release.rho": None,
    "release.gumbel_scale": None,
    "pins.reader_version": 1,
    "pins.concepts.sources": [],
    "pins.concepts.dropped_rows": 0,
    "alignment.compare_n": None,  # `upgrade_plan_document` sets it to deploy_n.
    "benchmark.activations.layers": None,
    "benchmark.intervals": False,
    "benchmark.imported": None,
    "pins.imported": [],
    "hypotheses.enabled": None,
    "hypotheses.custom": None,
    "benchmark.activations.special_tokens": "text",
    "pins.models.cache_version": None,
    "pins.judge.cache_version": None,
    "components.hypotheses.quantifier": None,
    "benchmark.data.family": None,
    "pins.concepts.family": None,
    "benchmark.predictors.plugins": [],
    "pins.plugins": [],
}

_FORMAT_1_PREDICTORS = {
    "sip": "existing",
    "sip_unlabelled": "other",
    "dispersion": "existing",
    "n_over_d": "control",
    "classes": "control",
    "raptor": "existing",
    "fragility": "existing",
    "augmentation": "existing",
    "pstat": "other",
    "id_accuracy": "control",
    "random": "control",
}
_FORMAT_1_MECHANISMS = ("bon", "privbon", "itp", "privitp")
_FORMAT_1_ACCOUNTING_RULES = ("basic", "fsrc", "zcdp")
_FORMAT_1_TARGET_NAMES = {
    "rotation": "rotation",
    "accuracy_drop": "accuracy drop",
    "rotation_raw": "raw rotation",
}
_FORMAT_1_THRESHOLD_KEYS = {
    "H1": ("max_rho",),
    "H2": ("min_rho",),
    "H3": ("min_cliffs_delta",),
    "H4": ("min_tau",),
    "H5": ("min_entailment", "min_agreement"),
    "A2": ("margin",),
    "A4": ("min_share",),
    "A5": ("min_ratio",),
}


def migrate_plan_document(document: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """Verify a frozen plan's digest on the raw document, then upgrade the document.

    Args:
        document: The parsed TOML file.
        origin: The file's name in error messages.

    Returns:
        A copy in the current format, with the stored digest.

    Raises:
        InputError: The digest does not match, or `upgrade_plan_document` rejects the document.
    """
    if not has_valid_digest(document):
        raise InputError(
            f"{origin} was modified after it was frozen: its digest does not match.",
            "`probeshift audit` shows the change. Restore the file with git, and use `probeshift amend` instead.",
        )
    return upgrade_plan_document(document, origin)


def upgrade_plan_document(document: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """Upgrade a frozen plan without verifying its digest, which the audit reports separately.

    Args:
        document: The parsed TOML file.
        origin: The file's name in error messages.

    Returns:
        A copy in the current format.

    Raises:
        UnsupportedFormatError: `format` is not in `SUPPORTED_PLAN_FORMATS`.
        InputError: A format 1 plan lacks a format 1 key or has a key of a later format.
    """
    version = document.get("format")
    if type(version) is not int or version not in SUPPORTED_PLAN_FORMATS:
        raise UnsupportedFormatError.from_version(
            origin, version, " or ".join(map(str, SUPPORTED_PLAN_FORMATS))
        )
    upgraded = deepcopy(dict(document))
    if version == 1:
        try:
            for key, value in {**FORMAT_1_VALUES, "components": _build_format_1_components(document)}.items():
                _insert_value(upgraded, key.split("."), value)
            if alignment := upgraded.get("alignment"):
                alignment["compare_n"] = alignment["deploy_n"]
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise InputError(
                f"{origin} is not a valid format 1 plan ({type(error).__name__}: {error}).",
                "Restore the file with git.",
            ) from None
        upgraded["format"] = 2
    return upgraded


def _insert_value(table: Any, keys: list[str], value: Any) -> None:
    """Set a new key in `table`, or in each table of a list. An absent parent table stays absent."""
    key, *remaining_keys = keys
    if isinstance(table, list):
        for entry in table:
            _insert_value(entry, keys, value)
    elif remaining_keys:
        if key in table:
            _insert_value(table[key], remaining_keys, value)
    elif key in table:
        raise ValueError(f"format 1 has no key {key}")
    elif value is not None:
        table[key] = deepcopy(value)


def _build_format_1_components(document: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `[components]` table that a format 1 plan implies."""
    settings = document["hypotheses"]
    components: dict[str, Any] = {
        "predictors": [],
        "estimators": [],
        "mechanisms": [],
        "accounting_rules": [],
    }
    conditions: dict[str, str] = {}
    if benchmark := document.get("benchmark"):
        components["predictors"] = list(_FORMAT_1_PREDICTORS)
        components["predictor_kinds"] = dict(_FORMAT_1_PREDICTORS)
        components["estimators"] = list(benchmark["estimators"])
        conditions |= _format_benchmark_conditions(settings, benchmark)
    if alignment := document.get("alignment"):
        components["mechanisms"] = list(_FORMAT_1_MECHANISMS)
        components["accounting_rules"] = list(_FORMAT_1_ACCOUNTING_RULES)
        conditions |= _format_alignment_conditions(settings, alignment)
    elif release := document.get("release"):
        components["mechanisms"] = [release["mechanism"]]
        components["accounting_rules"] = [document["privacy"]["rule"]]
    components["hypotheses"] = [
        {
            "id": hypothesis_id,
            "rule": f"Supported if {condition}.",
            "thresholds": {
                key: settings[hypothesis_id.lower()][key]
                for key in _FORMAT_1_THRESHOLD_KEYS.get(hypothesis_id, ())
            },
        }
        for hypothesis_id, condition in conditions.items()
    ]
    return components


def _format_benchmark_conditions(settings: Mapping[str, Any], benchmark: Mapping[str, Any]) -> dict[str, str]:
    """Return the conditions of H1 to H5 as release 0.1.1 worded them."""
    interval = f"{float(settings['confidence']) * 100:g}% interval"
    holm = f"Holm-adjusted p < {settings['alpha']:g}"
    target, h5 = _FORMAT_1_TARGET_NAMES[benchmark["target"]], settings["h5"]
    return {
        "H1": f"the {interval} of rho between ID accuracy and retention lies wholly below "
        f"{settings['h1']['max_rho']:g}",
        "H2": f"one of sip, raptor, fragility, augmentation, dispersion predicts low {target} with the "
        f"{interval} of its rho wholly above {settings['h2']['min_rho']:g} and {holm}",
        "H3": f"PAC has less rank error than both raptor and augmentation, each with {holm} "
        f"and Cliff's delta of at least {settings['h3']['min_cliffs_delta']:g}",
        "H4": f"predictor rankings agree at a mean Kendall tau of at least {settings['h4']['min_tau']:g}, "
        "across estimators and across models",
        "H5": f"for each rewritten shift type the judge finds at least {h5['min_entailment'] * 100:g}% of "
        f"{h5['sample']} rewrites entailed both ways, and a person, blind, keeps the label on at least "
        f"{h5['min_agreement'] * 100:g}% of {h5['ratings']}",
    }


def _format_alignment_conditions(settings: Mapping[str, Any], alignment: Mapping[str, Any]) -> dict[str, str]:
    """Return the conditions of A1 to A5 as release 0.1.1 worded them."""
    holm = f"(Holm-adjusted p < {settings['alpha']:g})"
    max_n, deploy_n = alignment["n"][-1], alignment["deploy_n"]
    return {
        "A1": f"BoN is more accurate at the best n on dev prompts than at n = {max_n} {holm}",
        "A2": f"at n = {max_n} PrivBoN loses less than {settings['a2']['margin']:g} accuracy to BoN {holm}",
        "A3": f"at n = {deploy_n} and equal sigma PrivITP is more accurate than PrivBoN {holm}",
        "A4": f"at n = {deploy_n} PrivITP keeps more than {settings['a4']['min_share'] * 100:g}% of ITP's lift "
        f"{holm}",
        "A5": f"PrivITP answers more than {settings['a5']['min_ratio']:g} times as many queries under fsrc as "
        f"under basic {holm}",
    }
