"""A frozen plan's release: validation of its guarantee, its budget, and the one-time release of its head."""

from dataclasses import dataclass
from pathlib import Path

from probeshift.errors import InputError
from probeshift.experiments.methods import get_current_method_version
from probeshift.plan.schema import Draft, Plan
from probeshift.plan.serialization import read_plan
from probeshift.privacy.budget_status import BudgetStatus
from probeshift.privacy.config import OUTPUT_PERTURBATION, PrivacySettings
from probeshift.privacy.ledger import OpenEvent
from probeshift.privacy.limits import validate_privacy_settings
from probeshift.privacy.output_perturbation import compute_releasable_rho
from probeshift.privacy.shared_ledger import SharedLedger
from probeshift.serving.config import ReleaseSettings
from probeshift.serving.dataset_ledger import open_ledger, read_dataset_totals, was_charged
from probeshift.serving.sensitivity import validate_sensitivity_proof
from probeshift.serving.state import PrivateDataset, PrivateState, get_head_id
from probeshift.study.project import Project
lazy from probeshift.models.generation import TextSampler
lazy from probeshift.models.model_spec import ModelSpec
lazy from probeshift.privacy.budget import build_use_event
lazy from probeshift.serving.head_release import load_released_head, release_head
lazy from probeshift.serving.heads import RewardHead, load_private_head, save_head, serialize_head
lazy from probeshift.serving.selector import ReplySampler

OptionalDirectory = Path | str | None

MAX_DELTA = 1e-5
# Another machine may round the conversion from epsilon to rho differently.
_RHO_TOLERANCE = 1e-10


@dataclass(frozen=True)
class ReleaseContext:
    """A validated plan and the dataset that its head is charged to."""

    release: ReleaseSettings
    privacy: PrivacySettings
    state: PrivateState
    dataset: PrivateDataset

    @classmethod
    def from_plan(cls, plan: Plan, state_dir: OptionalDirectory = None) -> ReleaseContext:
        """Raise `InputError` if `plan` has no valid release or the state directory lacks its head."""
        release, state = validate_release(plan), PrivateState(state_dir)
        return cls(release, plan.privacy, state, state.open_release_dataset(release))

    @property
    def terms(self) -> OpenEvent:
        return OpenEvent.from_settings(self.privacy, self.dataset.id, simulated=False, proven=True)

    def validate_first_charge(self) -> None:
        """Run `validate_new_budget` unless the ledger was charged. Release 0.1.1 froze plans without it."""
        if not was_charged(self.dataset):
            validate_new_budget(self.release, self.privacy)

    def open_ledger(self) -> SharedLedger:
        """Open the ledger for charges. Raise `InputError` if it is unusable or its first charge is unsafe."""
        self.validate_first_charge()
        return open_ledger(self.dataset, self.terms)

    def validate_implicit_release(self) -> None:
        """Raise `InputError` if a release would charge the remainder of a used budget, which no plan states."""
        totals = read_dataset_totals(self.dataset, self.terms)
        remaining_rho = compute_releasable_rho(totals.remaining_amount)
        is_reserved = get_head_id(self.release) in totals.head_reservations
        if totals.max_admitted_epsilon and remaining_rho and self.release.rho is None and not is_reserved:
            raise InputError(
                f"This plan's head has not been released, and its shared budget has only rho {remaining_rho:.6g} left.",
                "Run `probeshift check NAME` to see the noise, and `probeshift reward release NAME --out "
                "HEAD.safetensors` to charge all of that rho. To charge less, amend release.rho.",
            )

    def read_status(self) -> BudgetStatus:
        """Return the status of the budget for this plan's mechanism, without taking a lock."""
        totals, name = read_dataset_totals(self.dataset, self.terms), self.release.mechanism
        if name == OUTPUT_PERTURBATION:
            return BudgetStatus.from_head_totals(
                totals, get_head_id(self.release), self.release.rho, self.privacy.sensitivity
            )
        mechanism = self.privacy.build_mechanism(name, self.release.n)
        return BudgetStatus.from_totals(
            totals, build_use_event(mechanism, self.privacy.get_max_query_epsilon(name))
        )

    def find_released_head(self) -> RewardHead | None:
        """Return the plan's head if it was released, or None. This charges nothing and takes no lock."""
        totals, head_id = read_dataset_totals(self.dataset, self.terms), get_head_id(self.release)
        if head_id not in totals.head_digests:
            return None
        head = load_released_head(head_id, self.dataset, totals)
        if head.parameters != self.release.head:
            raise self.state.build_missing_head_error()
        self._validate_released_rho(head)
        return head

    def release_head(self) -> tuple[RewardHead, float]:
        """Release the plan's head unless it was released. Return it and the rho that this call charged."""
        if self.release.mechanism != OUTPUT_PERTURBATION:
            raise InputError(
                f"This plan answers with {self.release.mechanism}, which keeps its head private.",
                f'Amend it to release.mechanism = "{OUTPUT_PERTURBATION}". That needs a linear head and zcdp.',
            )
        head, charged_rho = release_head(
            load_private_head(self.release, self.state),
            get_head_id(self.release),
            self.dataset,
            self.open_ledger(),
            rho=self.release.rho,
            method_version=get_current_method_version(),
        )
        self._validate_released_rho(head)
        return head, charged_rho

    def _validate_released_rho(self, head: RewardHead) -> None:
        """Reject a plan that was amended to state more noise than its released head has."""
        guarantee = head.metadata.release
        assert guarantee
        planned_rho = compute_planned_rho(self.release, self.privacy)
        if guarantee.rho > planned_rho + _RHO_TOLERANCE:
            raise InputError(
                f"This head was released with rho {guarantee.rho:.6g} under epsilon {guarantee.epsilon:g}, "
                f"and the plan allows only rho {planned_rho:.6g}. A released head cannot become more private.",
                "Amend privacy.epsilon and release.rho to their earlier values, or use the earlier vN.toml.",
            )


def export_released_head(
    plan: Plan, path: Path, state_dir: OptionalDirectory = None
) -> tuple[RewardHead, float]:
    """Release the head of `plan` unless it was released, and write it.

    Args:
        plan: A frozen plan whose mechanism is `output_perturbation`.
        path: A new .safetensors file, or an earlier export of this head.
        state_dir: Overrides `PROBESHIFT_STATE`.

    Returns:
        The public head, and the rho that this call charged.

    Raises:
        InputError: The plan, the state directory or `path` is invalid.
        BudgetExhausted: The charge does not fit.
    """
    validate_head_suffix(path)
    context = ReleaseContext.from_plan(plan, state_dir)
    if path.exists():
        head = context.find_released_head() if context.release.mechanism == OUTPUT_PERTURBATION else None
        if head is None or not path.is_file() or path.read_bytes() != serialize_head(head, path):
            raise InputError(
                f"{path} already exists and is not this plan's released head.", "Name a new file."
            )
        return head, 0.0
    head, charged_rho = context.release_head()
    save_head(head, path)
    return head, charged_rho


def validate_head_suffix(path: Path) -> None:
    """Raise `InputError` unless `path` ends with .safetensors."""
    if path.suffix != ".safetensors":
        raise InputError(f"{path} is not a valid head file name.", "Use the suffix .safetensors.")


def validate_release(draft: Draft) -> ReleaseSettings:
    """Return `draft.release`, or raise `InputError` if its sensitivity is unproven or it admits no answer."""
    release = _require_release_settings(draft)
    validate_sensitivity_proof(release, draft.privacy)
    if release.mechanism == OUTPUT_PERTURBATION:
        compute_planned_rho(release, draft.privacy)
    else:
        validate_privacy_settings(draft.privacy, release.n, [release.mechanism])
    return release


def validate_new_budget(release: ReleaseSettings, privacy: PrivacySettings) -> None:
    """Raise `InputError` if `privacy` is the simulation's default budget, or its delta protects nobody."""
    defaults = PrivacySettings()
    if "epsilon" not in privacy.model_fields_set or all(
        getattr(privacy, name) == getattr(defaults, name) for name in ("rule", "epsilon", "sensitivity")
    ):
        raise InputError(
            f"A release has no default budget, and epsilon {defaults.epsilon:g} is the simulation's default.",
            "Use the [privacy] table that `probeshift reward train` printed, and choose its privacy.epsilon.",
        )
    units = release.head.units
    if privacy.delta > MAX_DELTA or (units and privacy.delta * units >= 1):
        raise InputError(
            f"privacy.delta = {privacy.delta:g} would allow publishing some {privacy.unit}'s preferences outright.",
            f"Set it to at most {MAX_DELTA:g}" + (f" and below 1/{units}." if units else "."),
        )


def compute_planned_rho(release: ReleaseSettings, privacy: PrivacySettings) -> float:
    """Return the rho that releasing the head charges to an unused budget.

    Raises:
        InputError: The rule does not charge rho, or the charge exceeds the budget.
    """
    accountant = privacy.create_accountant()
    if accountant.charge_unit != "rho":
        raise InputError(
            f"{OUTPUT_PERTURBATION} adds Gaussian noise, which privacy.rule = {privacy.rule} cannot account for.",
            'Set privacy.rule = "zcdp", or release.mechanism = "privbon".',
        )
    total_rho = compute_releasable_rho(accountant.capacity)
    if not total_rho or (release.rho or 0) > total_rho:
        raise InputError(
            f"privacy.epsilon = {privacy.epsilon:g} gives rho {total_rho:.9g}, too little for this release.",
            "Raise privacy.epsilon, or lower release.rho." if release.rho else "Raise privacy.epsilon.",
        )
    return release.rho or total_rho


def get_release_ledger_path(plan: Draft, state_dir: OptionalDirectory = None) -> Path | None:
    """Return the path of the plan's ledger, or None if the state directory does not hold the plan's data."""
    dataset = PrivateState(state_dir).find_release_dataset(_require_release_settings(plan))
    return dataset.ledger_path if dataset else None


def read_release_plan(name: str) -> Plan:
    """Read the latest plan of the study `name`, or the plan file `name` if it ends with .toml."""
    return (
        read_plan(Path(name))
        if name.endswith(".toml")
        else Project.open_for_reading().get_study(name).read_latest_plan()
    )


def build_policy_sampler(spec: str, device: str | None, max_new_tokens: int) -> ReplySampler:
    """Return a function that samples replies of up to `max_new_tokens` from the model `spec`."""
    model = ModelSpec(spec, device=device)
    sampler = TextSampler(model.pin, model.locations, dtype=model.dtype, device=device)
    return lambda prompt, count: [
        reply.text for reply in sampler.generate_replies([prompt], count, max_new_tokens=max_new_tokens)[0]
    ]


def _require_release_settings(plan: Draft) -> ReleaseSettings:
    if plan.release is None:
        raise InputError(
            "This plan has no [release] table, so it can simulate private answers but not give them.",
            "Run `probeshift reward train`, put the tables that it prints in the draft, and freeze or amend.",
        )
    return plan.release
