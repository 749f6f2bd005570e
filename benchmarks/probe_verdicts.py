"""Error rates of H1 to H6 in simulated studies: `python -m benchmarks.probe_verdicts [STUDIES [PREFIX ...]]`.

Gaussian cells with a known truth go through the hypotheses' own `evaluate`. The grid has 3 models, 2 shift types
and 2 estimators. A concept's cells share 70% of their variance, and a shift adds 10% to the target.
"""

import math
import sys
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from scipy import integrate, optimize, special

from probeshift.experiments.hypothesis import get_hypothesis_registry
from probeshift.experiments.probe_stability.analysis.cell_array import CellArray
from probeshift.experiments.probe_stability.analysis.context import AnalysisContext
from probeshift.experiments.probe_stability.analysis.hypotheses.h5 import evaluate_h5
from probeshift.experiments.probe_stability.records import EntailmentJudgment, EntailmentRow, Rating
from probeshift.stats.seeds import derive_seed
from tests.experiments.probe_stability.analysis.synthetic import build_synthetic_plan

FAMILY_COUNTS = (20, 50, 100)
PREDICTORS = ("raptor", "augmentation", "sip", "fragility", "dispersion")
_CONCEPT_VARIANCE, _STABILITY_VARIANCE, _FAMILY_CORRELATION = 0.7, 0.9, 0.8
_MODEL_ACCURACIES = np.array([0.0, 0.5, 1.0])


def _vary_by_estimator(*rhos):
    return np.reshape(rhos, (1, 1, 1, 2, 1, 1))


def _vary_by_model(*rhos):
    return np.reshape(rhos, (1, 3, 1, 1, 1, 1))


def _compute_loading(rho):
    """Return the weight on the hidden stability that gives a Spearman correlation of `rho` with the target."""
    return 2 * np.sin(np.pi * np.asarray(rho) / 6) / math.sqrt(_STABILITY_VARIANCE)


def _compute_pac_gain(raptor, augmentation, error_correlation):
    """Return the true rho of the equally weighted PAC minus that of raptor."""
    first, second = _compute_loading([raptor, augmentation])
    correlation = first * second + error_correlation * math.sqrt((1 - first**2) * (1 - second**2))
    pearson = math.sqrt(_STABILITY_VARIANCE) * (first + second) / math.sqrt(2 + 2 * correlation)
    return 6 / math.pi * math.asin(pearson / 2) - raptor


def _compute_tau_gain(noise):
    """Return the true tau of accuracy plus `noise` times a normal, minus the tau of the models' true order."""

    def compute_pair_gain(gap):
        def compute_integrand(difference):
            density = math.exp(-((difference - gap) ** 2) / 4) / math.sqrt(4 * math.pi)
            return density * special.erf(abs(difference) / (2 * noise))

        return integrate.quad(compute_integrand, -15, 15, points=[0])[0] - special.erf(gap / 2)

    return np.mean([compute_pair_gain(gap) for gap in (0.5, 0.5, 1.0)])


@dataclass(frozen=True)
class Scenario:
    hypothesis_id: str
    description: str
    counted_verdict: str
    is_error: bool = True
    """Whether `counted_verdict` is wrong. Otherwise the effect is clear."""
    rhos: dict = field(default_factory=dict)
    """Each predictor's true rho, by default 0."""
    error_correlation: float = 0.0
    """Between raptor and augmentation."""
    selection_noises: tuple = ()
    """For H6: each predictor is shifted accuracy plus this much noise."""
    is_dev_reversed: bool = False


def list_scenarios():
    """Return each hypothesis's least favorable boundaries, and a clear effect in each direction."""
    weaker_rho = optimize.brentq(lambda rho: _compute_pac_gain(0.6, rho, 0) - 0.02, 0, 0.6)
    equal_errors = optimize.brentq(lambda value: _compute_pac_gain(0.6, 0.6, value) - 0.02, 0, 1)
    boundary_noise = optimize.brentq(_compute_tau_gain, 0.1, 50)
    tie = {"raptor": _vary_by_estimator(0.6, 0.5), "augmentation": _vary_by_estimator(0.5, 0.6)}
    one_loss = {"raptor": 0.6, "augmentation": _vary_by_estimator(0.7, 0.1)}
    many_losses = {
        "raptor": 0.5,
        "augmentation": _vary_by_estimator(0.6, 0.2),
        "sip": _vary_by_estimator(0.2, 0.6),
        "fragility": _vary_by_model(0.6, 0.3, 0.3),
        "dispersion": _vary_by_model(0.3, 0.6, 0.3),
    }
    reversal = {"raptor": _vary_by_estimator(0.7, 0.1), "augmentation": _vary_by_estimator(0.1, 0.7)}
    stable_order = dict(zip(PREDICTORS, (0.7, 0.4, 0.3, 0.2, 0.1), strict=True))
    components, pure_noise = ("raptor", "augmentation"), 1e6
    return [
        Scenario("H1", "rho 0.5", "supported", rhos={"id_accuracy": 0.5}),
        Scenario("H1", "rho 0.5", "contradicted", rhos={"id_accuracy": 0.5}),
        Scenario("H1", "rho 0.2", "supported", False, {"id_accuracy": 0.2}),
        Scenario("H1", "rho 0.75", "contradicted", False, {"id_accuracy": 0.75}),
        Scenario("H2", "all five at 0.4", "supported", rhos=dict.fromkeys(PREDICTORS, 0.4)),
        Scenario(
            "H2",
            "one at 0.4, four at -0.5",
            "contradicted",
            rhos=dict.fromkeys(PREDICTORS, -0.5) | {"sip": 0.4},
        ),
        Scenario("H2", "one at 0.7", "supported", False, {"sip": 0.7}),
        Scenario("H2", "all at 0", "contradicted", False),
        Scenario(
            "H3", "one gain 0.02, one large", "supported", rhos={"raptor": 0.6, "augmentation": weaker_rho}
        ),
        Scenario("H3", "both gains 0.02", "contradicted", True, dict.fromkeys(components, 0.6), equal_errors),
        Scenario("H3", "errors cancel", "supported", False, dict.fromkeys(components, 0.5), -0.9),
        Scenario("H3", "one useless component", "contradicted", False, {"raptor": 0.7}),
        Scenario("H4", "useless predictors", "supported"),
        Scenario("H4", "regret 0.1 at one level", "supported", rhos=one_loss),
        Scenario("H4", "regret 0.1, tied winners", "supported", rhos=tie),
        Scenario("H4", "regret 0.1 at four levels", "contradicted", rhos=many_losses),
        Scenario("H4", "a stable order", "supported", False, stable_order),
        Scenario("H4", "regret 0.6", "contradicted", False, reversal),
        Scenario("H6", "all five equal the default", "supported", selection_noises=(boundary_noise,) * 5),
        Scenario(
            "H6",
            "noise, dev order reversed",
            "supported",
            selection_noises=(pure_noise,) * 5,
            is_dev_reversed=True,
        ),
        Scenario(
            "H6",
            "one equals it, four are noise",
            "contradicted",
            selection_noises=(boundary_noise, *[pure_noise] * 4),
        ),
        Scenario("H6", "one gains 0.48", "supported", False, selection_noises=(0.3, *[pure_noise] * 4)),
        Scenario("H6", "all are noise", "contradicted", False, selection_noises=(pure_noise,) * 5),
    ]


class SimulatedCellArray(CellArray):
    """Serves `arrays` in place of stored cells. Any other field is missing."""

    def __init__(self, plan, role):
        super().__init__(plan, role, [], [])
        self.arrays = {}

    def build_measure_array(self, field, *required_fields):
        return np.broadcast_to(self.arrays.get(field, np.nan), self.shape)

    def build_predictor_array(self, name):
        return np.broadcast_to(self.arrays.get(name, np.nan), self.probe_shape)


def _build_plan(concept_count, has_dev, families=None):
    plan = build_synthetic_plan(
        concept_count,
        dev=3 * has_dev,
        models=3,
        shifts=("domain", "paraphrase"),
        estimators=["logistic", "mass_mean"],
        target="accuracy_drop",
        predictors={"pac_weights": [0.5]},
    )
    components = plan.components.model_copy(update={"predictors": [*PREDICTORS, "id_accuracy", "n_over_d"]})
    pins = plan.pins
    if families is not None:
        concepts = [
            pin.model_copy(update={"family": str(family)})
            for pin, family in zip(pins.concepts, families, strict=True)
        ]
        pins = pins.model_copy(update={"concepts": concepts})
    return plan.model_copy(update={"components": components, "pins": pins})


def _draw_arrays(random, scenario, cell_array, families=None):
    def draw_normal(shape):
        values = random.normal(size=shape)
        if families is None:
            return values
        shared = random.normal(size=shape)[families]
        return math.sqrt(_FAMILY_CORRELATION) * shared + math.sqrt(1 - _FAMILY_CORRELATION) * values

    def draw_clustered(shape=cell_array.probe_shape):
        concept_effects = draw_normal((shape[0], 1, 1, 1, 1, 1))
        return math.sqrt(_CONCEPT_VARIANCE) * concept_effects + math.sqrt(
            1 - _CONCEPT_VARIANCE
        ) * draw_normal(shape)

    if scenario.selection_noises:
        # One draw per concept and model, so that shift types and estimators add no information.
        shape = (cell_array.shape[0], 3, 1, 1, 1, 1)
        accuracy = _vary_by_model(*_MODEL_ACCURACIES) + draw_normal(shape)
        scores = (accuracy + noise * draw_normal(shape) for noise in scenario.selection_noises)
        return dict(zip(PREDICTORS, scores, strict=True)) | {"ood_accuracy": accuracy}
    stability = draw_clustered()
    target = math.sqrt(_STABILITY_VARIANCE) * stability + math.sqrt(1 - _STABILITY_VARIANCE) * draw_clustered(
        cell_array.shape
    )
    errors = {name: draw_clustered() for name in (*PREDICTORS, "id_accuracy")}
    shared = scenario.error_correlation
    errors["augmentation"] = shared * errors["raptor"] + math.sqrt(1 - shared**2) * errors["augmentation"]
    arrays = {
        "retention": target,
        "accuracy_drop": -target,
        "n_over_d": draw_normal((len(target), 1, 1, 1, 1, 1)),
    }
    for name, error in errors.items():
        loading = _compute_loading(scenario.rhos.get(name, 0))
        arrays[name] = loading * stability + np.sqrt(1 - loading**2) * error
    return arrays


def simulate_outcomes(scenario, concept_count, study_count, families=None, declares_families=True):
    """Yield the outcome of `study_count` studies. `families` gives each concept's corpus, with shape (concepts,)."""
    plan = _build_plan(
        concept_count, scenario.hypothesis_id in ("H3", "H6"), families if declares_families else None
    )
    hypothesis = get_hypothesis_registry(plan.method_version).get(scenario.hypothesis_id)
    random = np.random.default_rng(derive_seed(scenario.hypothesis_id, scenario.description, concept_count))
    held_out, dev = SimulatedCellArray(plan, "held_out"), SimulatedCellArray(plan, "dev")
    if scenario.hypothesis_id == "H3":
        # Equal dev scales keep PAC's true weights equal.
        dev.arrays = dict.fromkeys(
            ("raptor", "augmentation", "accuracy_drop"), np.arange(3.0).reshape(3, 1, 1, 1, 1, 1)
        )
    if scenario.hypothesis_id == "H6":
        dev.arrays = {
            "ood_accuracy": _vary_by_model(*_MODEL_ACCURACIES) * (-1 if scenario.is_dev_reversed else 1)
        }
    for _ in range(study_count):
        held_out.arrays = _draw_arrays(random, scenario, held_out, families)
        yield hypothesis.evaluate(AnalysisContext(plan, held_out, dev))


def simulate_rate(scenario, family_count, study_count):
    """Return the fraction of studies whose verdict is `scenario.counted_verdict`."""
    outcomes = simulate_outcomes(scenario, family_count, study_count)
    return np.mean([outcome.verdict == scenario.counted_verdict for outcome in outcomes])


def simulate_coverage(family_count, study_count, declares_families=True):
    """Return the coverage of H1's 95% interval, with families of 3 and 4 concepts that correlate at 0.8."""
    families = np.repeat(np.arange(family_count), np.resize([3, 4], family_count))
    scenario = Scenario("H1", "coverage", "", rhos={"id_accuracy": 0.4})
    outcomes = simulate_outcomes(scenario, len(families), study_count, families, declares_families)
    return np.mean([outcome.interval[0] <= 0.4 <= outcome.interval[1] for outcome in outcomes])


def simulate_h5(preserved_fraction, detection_rate, study_count):
    """Return the verdict counts for three shift types, a judge that rejects 9% of good rewrites and a perfect rater."""
    plan = build_synthetic_plan(held_out=2, dev=0)
    random, verdicts = np.random.default_rng(derive_seed(preserved_fraction, detection_rate)), Counter()
    for _ in range(study_count):
        rows, ratings = [], []
        for shift in plan.pins.concepts[0].rewritten:
            is_preserved = random.random(200) < preserved_fraction
            is_entailed = random.random(200) >= np.where(is_preserved, 0.09, detection_rate)
            keys = [{"concept": "held_out_000", "item": str(index), "shift": shift} for index in range(200)]
            judgments = [
                EntailmentJudgment(**key, entailed=value)
                for key, value in zip(keys, is_entailed.tolist(), strict=True)
            ]
            rows.append(
                EntailmentRow(cell=shift, shift_type=shift, rewrites=200, kept=200, judgements=judgments)
            )
            ratings += [
                Rating(**key, label="a", chosen="a" if is_preserved[index] else "b")
                for index, key in enumerate(keys)
                if index < 50 or not is_entailed[index]
            ]
        verdicts[evaluate_h5(plan, rows, ratings).verdict] += 1
    return verdicts


def _print_row(*cells):
    print(
        "| " + " | ".join(f"{cell:.1%}" if isinstance(cell, float) else cell for cell in cells) + " |",
        flush=True,
    )


def main(study_count, prefixes):
    """Print the tables whose label starts with one of `prefixes`. Clear effects use a fifth of `study_count`."""
    for scenario in list_scenarios():
        if scenario.hypothesis_id.startswith(prefixes):
            count = study_count if scenario.is_error else study_count // 5
            rates = [simulate_rate(scenario, family_count, count) for family_count in FAMILY_COUNTS]
            verdict = f"{'falsely' if scenario.is_error else 'rightly'} {scenario.counted_verdict}"
            _print_row(scenario.hypothesis_id, scenario.description, verdict, *rates)
    if "coverage".startswith(prefixes):
        _print_row("Coverage", *(simulate_coverage(count, study_count) for count in FAMILY_COUNTS))
        _print_row("Coverage, families not declared", simulate_coverage(FAMILY_COUNTS[0], study_count, False))
    if "H5".startswith(prefixes):
        for preserved, detected in ((1, 1), (0.98, 1), (0.95, 1), (0.9, 1), (0.85, 1), (0.9, 0), (0.8, 0)):
            verdicts = simulate_h5(preserved, detected, study_count)
            rates = (verdicts[name] / study_count for name in ("supported", "inconclusive", "contradicted"))
            _print_row("H5", f"{preserved:.0%} preserved", f"{detected:.0%} detected", *rates)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000, tuple(sys.argv[2:]) or ("",))
