"""The descriptive tables of one pool and reward model. None of them decides a verdict."""

from math import sqrt
from statistics import fmean
from typing import Any

from probeshift.experiments.private_best_of_n.analysis.contrasts import EQUAL_RHO_CONTRAST, ContrastResults
from probeshift.experiments.private_best_of_n.analysis.pool_results import MeasuredUnit, UnitResult
from probeshift.experiments.private_best_of_n.analysis.summary import (
    Crossover,
    CurveSummary,
    EqualGainComparison,
    MatchedRhoComparison,
    NoiseComparison,
    OutputPerturbationSummary,
    RegretSummary,
    ScalingSummary,
    SpendingSummary,
    SweepSummary,
)
from probeshift.experiments.private_best_of_n.config import AlignmentSettings, scale_sweep_values
from probeshift.experiments.private_best_of_n.records import (
    DeploymentRecord,
    SweepPoint,
    get_sensitivity_basis,
)
from probeshift.privacy import PrivBoN, PrivITP
from probeshift.privacy.accounting import ACCOUNTANTS
from probeshift.privacy.config import PrivacySettings
from probeshift.stats.estimate import round_for_storage


def _get_unit_fields(result: UnitResult) -> dict[str, Any]:
    return {"pool": result.unit.pool.name, "reward_model": result.unit.reward_model}


def summarize_scaling(result: UnitResult, privacy: PrivacySettings) -> ScalingSummary:
    """Return the reward scaling of a work unit, or the reason why it was not measured."""
    if not isinstance(result, MeasuredUnit):
        return ScalingSummary(
            **_get_unit_fields(result),
            sensitivity_basis=get_sensitivity_basis(privacy, None),
            reason=result.reason,
        )
    setup = result.setup
    return ScalingSummary(
        **_get_unit_fields(result),
        **setup.model_dump(
            include=set(ScalingSummary.model_fields) - {"pool", "reward_model", "base_accuracy"}
        ),
        sensitivity_basis=get_sensitivity_basis(privacy, setup.head_sensitivity),
        base_accuracy=round_for_storage(fmean(setup.base_accuracy)),
    )


def summarize_curves(result: MeasuredUnit) -> list[CurveSummary]:
    """Return one row per mechanism and n."""
    pool_size = result.setup.smallest_pool
    return [
        CurveSummary(
            **_get_unit_fields(result),
            **dict(point),
            mechanism=mechanism,
            above_pool_size=point.n > pool_size,
        )
        for mechanism, row in result.curves.items()
        for point in row.points
    ]


def summarize_spending(result: MeasuredUnit, privacy: PrivacySettings) -> list[SpendingSummary]:
    """Return one row per mechanism and accounting rule, averaged over deployment seeds."""
    rows = []
    for deployment in result.deployments.values():
        accuracies = [accuracy for accuracy in deployment.accuracy if accuracy is not None]
        rows.append(
            SpendingSummary(
                **_get_unit_fields(result),
                mechanism=deployment.mechanism,
                rule=deployment.rule,
                sensitivity_basis=get_sensitivity_basis(privacy, result.setup.head_sensitivity),
                queries=round_for_storage(fmean(deployment.queries)),
                queries_range=(min(deployment.queries), max(deployment.queries)),
                epsilon_spent=round_for_storage(fmean(deployment.spent)),
                accuracy=round_for_storage(fmean(accuracies)) if accuracies else None,
                capped=deployment.capped,
            )
        )
    return rows


def summarize_sweeps(result: MeasuredUnit) -> list[SweepSummary]:
    """Return the sweep points. The best beta is selected on dev prompts, to avoid selection bias."""
    best_by_sigma: dict[float, SweepPoint] = {}
    for point in result.sweeps.points:
        if (
            point.beta is not None
            and point.dev_accuracy > best_by_sigma.setdefault(point.sigma, point).dev_accuracy
        ):
            best_by_sigma[point.sigma] = point
    return [
        SweepSummary(
            **_get_unit_fields(result), **dict(point), best_beta=best_by_sigma.get(point.sigma) is point
        )
        for point in result.sweeps.points
    ]


def find_crossovers(
    result: MeasuredUnit, settings: AlignmentSettings, privacy: PrivacySettings
) -> list[Crossover]:
    """Return, for each sigma, the n from which PrivBoN is more accurate than BoN."""
    by_sigma = dict(
        zip(scale_sweep_values(settings.sigma_sweep, privacy), result.sweeps.privbon_accuracy, strict=True)
    )
    by_sigma[privacy.privbon.sigma] = [point.accuracy for point in result.curves["privbon"].points]
    rows = []
    for sigma, accuracy in sorted(by_sigma.items()):
        crossover_n = None
        for privbon_accuracy, bon_point in zip(accuracy, result.curves["bon"].points, strict=True):
            crossover_n = (
                (crossover_n or bon_point.n)
                if privbon_accuracy > bon_point.accuracy and bon_point.n > 1
                else None
            )
        rows.append(Crossover(**_get_unit_fields(result), sigma=sigma, n=crossover_n))
    return rows


def compare_noise_distributions(result: MeasuredUnit) -> list[NoiseComparison]:
    """Return the results of Gumbel and Gaussian noise at each n."""
    return [
        NoiseComparison(
            **_get_unit_fields(result),
            n=gumbel.n,
            gumbel_accuracy=gumbel.accuracy,
            gaussian_accuracy=gaussian.accuracy,
            gumbel_proxy_reward=gumbel.proxy_reward,
            gaussian_proxy_reward=gaussian.proxy_reward,
        )
        for gumbel, gaussian in zip(result.curves["privbon"].points, result.sweeps.gaussian, strict=True)
    ]


def compare_at_matched_rho(
    result: MeasuredUnit, settings: AlignmentSettings, contrast_results: ContrastResults
) -> list[MatchedRhoComparison]:
    """Return the comparison of PrivITP with PrivBoN at equal rho, or an empty list if it is missing."""
    baseline, equal_sigma = result.matches.equal_rho, result.matches.equal_sigma
    if baseline is None or equal_sigma is None:
        return []
    privitp, privbon = (
        fmean(result.get_prompt_accuracies("privitp", settings.get_compare_n())),
        fmean(baseline.prompt_accuracy),
    )
    return [
        MatchedRhoComparison(
            **_get_unit_fields(result),
            rho=baseline.rho,
            privbon_sigma=baseline.sigma,
            privbon_accuracy=round_for_storage(privbon),
            privitp_accuracy=round_for_storage(privitp),
            difference=round_for_storage(privitp - privbon),
            interval=contrast_results[EQUAL_RHO_CONTRAST].mean.interval
            if EQUAL_RHO_CONTRAST in contrast_results
            else None,
            equal_sigma_difference=round_for_storage(privitp - fmean(equal_sigma.prompt_accuracy)),
        )
    ]


def summarize_output_perturbation(result: MeasuredUnit) -> list[OutputPerturbationSummary]:
    """Return the output-perturbation baseline, or an empty list if it was not measured."""
    row = result.baseline
    if row.rho is None or row.tau is None or not row.accuracy or not row.proxy_reward:
        return []
    return [
        OutputPerturbationSummary(
            **_get_unit_fields(result),
            rho=row.rho,
            tau=row.tau,
            accuracy=round_for_storage(fmean(row.accuracy)),
            accuracy_range=(min(row.accuracy), max(row.accuracy)),
            proxy_reward=round_for_storage(fmean(row.proxy_reward)),
        )
    ]


def summarize_regret(result: MeasuredUnit, settings: AlignmentSettings) -> list[RegretSummary]:
    """Return the regret at the largest n beside its bounds, or an empty list if the run stored no inputs."""
    setup, n = result.setup, settings.n[-1]
    # A prompt whose true rewards are all 0 has no coverage, and adds 0 to every sum of accuracies.
    indices = [index for index, best in enumerate(setup.best_accuracy) if best or setup.base_accuracy[index]]
    if not indices:
        return []
    scale = fmean(sqrt(setup.coverage[index]) * setup.reward_error[index] for index in indices)
    best_sum, prompt_count = sum(setup.best_accuracy), len(setup.best_accuracy)
    return [
        RegretSummary(
            **_get_unit_fields(result),
            prompts=len(indices),
            n=n,
            reward_error=round_for_storage(fmean(setup.reward_error[index] for index in indices)),
            coverage=round_for_storage(fmean(setup.coverage[index] for index in indices)),
            skyline=round_for_storage(scale / 4),
            bound=round_for_storage(3 * scale),
            regret={
                mechanism: round_for_storage(
                    max(best_sum - prompt_count * result.get_curve_point(mechanism, n).accuracy, 0)
                    / len(indices)
                )
                for mechanism in result.curves
            },
        )
    ]


def get_rule_delta(rule: str, delta: float) -> float:
    """Return `delta` if the accounting `rule` spends it, or else 0."""
    return delta if ACCOUNTANTS.get(rule).uses_delta else 0.0


def _select_baseline_deployment(
    result: MeasuredUnit, privacy: PrivacySettings, delta: float
) -> DeploymentRecord:
    """Return the PrivITP deployment that answers the most queries among the plan's rules that spend `delta`."""
    deployments = [
        deployment
        for (mechanism, rule), deployment in result.deployments.items()
        if mechanism == PrivITP.name and get_rule_delta(rule, privacy.delta) == delta
    ]
    return max(reversed(deployments), key=lambda deployment: (sum(deployment.queries), deployment.capped))


def compare_at_equal_gain(
    result: MeasuredUnit, settings: AlignmentSettings, privacy: PrivacySettings, require_equal_delta: bool
) -> list[EqualGainComparison]:
    """Return the query count of PrivITP and its matched PrivBoN under each accounting rule.

    Args:
        result: The work unit.
        settings: The plan's `[alignment]` table.
        privacy: The plan's `[privacy]` table.
        require_equal_delta: Whether each ratio's baseline spends the row's delta. Method 1's spends none.
    """
    privbon, base_reward = result.matches.equal_gain, result.setup.base_proxy_reward
    if privbon is None or base_reward is None:
        return []
    privitp = result.get_curve_point(PrivITP.name, settings.deploy_n)
    matched = {
        PrivITP.name: (privacy.privitp.sigma_reward, privitp.proxy_reward, privitp.accuracy),
        PrivBoN.name: (privbon.sigma, privbon.proxy_reward, fmean(privbon.prompt_accuracy)),
    }
    rows = []
    for (mechanism, rule), deployment in result.deployments.items():
        if mechanism not in matched:
            continue
        sigma, proxy_reward, accuracy = matched[mechanism]
        delta = get_rule_delta(rule, privacy.delta)
        baseline = _select_baseline_deployment(result, privacy, delta if require_equal_delta else 0.0)
        # PrivBoN's charge is fixed, so its count at the matched sigma is exact and never capped.
        is_exact = mechanism == PrivBoN.name
        queries = result.matches.equal_gain_queries.get(rule, 0) if is_exact else fmean(deployment.queries)
        is_comparable = any(baseline.queries) and not baseline.capped and (is_exact or not deployment.capped)
        rows.append(
            EqualGainComparison(
                **_get_unit_fields(result),
                mechanism=mechanism,
                rule=rule,
                delta=delta,
                sigma=sigma,
                proxy_gain=round_for_storage(proxy_reward - base_reward),
                accuracy=round_for_storage(accuracy),
                queries=round_for_storage(queries),
                ratio=round_for_storage(queries / fmean(baseline.queries)) if is_comparable else None,
                baseline_rule=baseline.rule,
            )
        )
    return rows
