"""Output perturbation: its noise, its one charge, and its behavior under crashes and copies."""

import multiprocessing
import random
import shutil
import signal
from collections import Counter

import numpy as np
import pytest
from scipy import stats

from probeshift.errors import BudgetExhausted, InputError
from probeshift.privacy.accountants.zcdp import compute_zcdp_rho
from probeshift.privacy.accounting import to_fixed_point
from probeshift.privacy.checkpoint import get_checkpoint_path, read_ledger_totals
from probeshift.privacy.output_perturbation import (
    compute_releasable_rho,
    compute_release_tau,
    perturb_weights,
)
from probeshift.serving import head_release
from probeshift.serving.dataset_ledger import adopt_dataset
from probeshift.serving.heads import load_public_head
from probeshift.serving.selector import PublicHeadSelector
from probeshift.serving.state import PrivateState
from tests.privacy.test_ledger import edit_line, list_issue_kinds, recompute_hashes
from tests.serving.releases import create_dataset, export_head, get_terms, release_weights
from tests.serving.selectors import CANDIDATES, parse_scores
from tests.serving.test_selector import verify_ledger

TOTAL_RHO = compute_zcdp_rho(1.0, 1e-6)


@pytest.fixture
def dataset(tmp_path):
    return create_dataset(tmp_path / "state")


def interrupt_release(dataset, monkeypatch, function_name):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(head_release, function_name, lambda *arguments: 1 / 0)
        release_weights(dataset)


def test_noise_is_gaussian_with_the_tau_of_the_weight_sensitivity(dataset):
    head, charged_rho = release_weights(dataset, weights=np.full(1500, 3.0))
    expected_tau = 2 * 0.25 / (100 * 0.01) / (2 * TOTAL_RHO) ** 0.5
    assert TOTAL_RHO - 2e-9 < charged_rho <= TOTAL_RHO
    assert expected_tau < head.metadata.release.tau < expected_tau * 1.00001
    assert stats.kstest(head.weights[0], stats.norm(3, expected_tau).cdf).pvalue > 1e-6
    assert head.weights.std() == pytest.approx(expected_tau, rel=0.1)


@pytest.mark.parametrize("epsilon", [0.01, 1, 8, 10_000])
def test_release_meets_its_delta_on_the_exact_gaussian_privacy_curve(epsilon):
    rho = compute_releasable_rho(-to_fixed_point(-compute_zcdp_rho(epsilon, 1e-6)))
    shift = 1 / compute_release_tau(1.0, rho)
    log_second_term = epsilon + stats.norm.logcdf(-shift / 2 - epsilon / shift)
    assert 0 < stats.norm.cdf(shift / 2 - epsilon / shift) - np.exp(log_second_term) <= 1e-6


def test_releasable_rho_never_rounds_up():
    rng = random.Random(0)
    for amount in (int(10 ** rng.uniform(0, 16)) for _ in range(2000)):
        assert amount - 100 < to_fixed_point(compute_releasable_rho(amount)) <= amount


def test_too_little_noise_is_rejected():
    with pytest.raises(ValueError, match="costs more"):
        perturb_weights(np.zeros(3), 1.0, 0.999, 0.5)


def test_repeat_is_free_and_other_heads_share_the_budget(dataset):
    first_head, first_rho = release_weights(dataset, "a", 0.01)
    repeated_head, repeated_rho = release_weights(dataset, "a", 0.02)
    assert (first_rho, repeated_rho) == (0.01, 0)
    assert (first_head.weights == repeated_head.weights).all()
    with pytest.raises(BudgetExhausted, match=r"release\.rho = 0\.02"):
        release_weights(dataset, "b", 0.02)
    assert release_weights(dataset, "b")[1] == pytest.approx(TOTAL_RHO - 0.01, abs=2e-9)
    with pytest.raises(BudgetExhausted):
        release_weights(dataset, "c")
    status = verify_ledger(dataset.ledger_path)
    assert (status.released_heads, status.queries_left, status.reserved) == (2, None, 0)
    assert 0.999999 < status.spent <= 1


@pytest.mark.parametrize("function_name", ["perturb_weights", "_compute_weight_digest"])
def test_copy_cannot_complete_an_interrupted_release_until_adopted(
    dataset, tmp_path, monkeypatch, function_name
):
    interrupt_release(dataset, monkeypatch, function_name)
    assert verify_ledger(dataset.ledger_path).reserved == pytest.approx(1)
    [copy] = PrivateState(shutil.copytree(tmp_path / "state", tmp_path / "copy")).list_datasets()
    with pytest.raises(InputError, match="--adopt"):
        release_weights(copy)
    adopt_dataset(copy, get_terms(copy))
    assert release_weights(copy)[1] == 0
    assert verify_ledger(copy.ledger_path).spent == pytest.approx(1)


def test_lost_or_replaced_release_is_never_drawn_again(dataset):
    state_files = [dataset.ledger_path, get_checkpoint_path(dataset.ledger_path)]
    unused_contents = [path.read_bytes() for path in state_files]
    for head_id in "ab":
        release_weights(dataset, head_id, 0.01)
    with pytest.raises(InputError, match="is a private head"):
        load_public_head(dataset.get_release_path("a"))
    dataset.get_release_path("b").replace(dataset.get_release_path("a"))
    for head_id, message in [("a", "is not the one"), ("b", "is missing")]:
        with pytest.raises(InputError, match=message):
            release_weights(dataset, head_id)
    for path, content in zip(state_files, unused_contents, strict=True):
        path.write_bytes(content)
    with pytest.raises(InputError, match="has no charge"):
        release_weights(dataset, "a")


def test_replay_recomputes_the_charge_of_a_release(dataset):
    release_weights(dataset)
    lines = dataset.ledger_path.read_bytes().splitlines()
    for edited_lines, kind in [
        (edit_line(lines, 1, tau=2.2), "undercharged"),
        (edit_line(lines, 1, rho=0.03), "overspent"),
        (lines[:1] + lines[2:], "undercharged"),
        (edit_line(lines, 0, rule="fsrc"), "malformed"),
    ]:
        assert list_issue_kinds(recompute_hashes(edited_lines)) == {kind}


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs kill -9")
@pytest.mark.parametrize("kill_count", [6, pytest.param(200, marks=pytest.mark.slow)])
def test_killed_and_concurrent_releases_give_one_head_per_charge(dataset, tmp_path, kill_count):
    context, rng, rho = multiprocessing.get_context("forkserver"), random.Random(0), 1e-4
    context.set_forkserver_preload(["tests.serving.selectors", "tests.serving.releases"])
    release_line_count = export_head(dataset, "0", rho, tmp_path / "0-0.safetensors")
    killed_count, head_count, interrupted_states = 0, 1, Counter()

    def run_callers(head_id, names, kill_line_counts):
        processes = [
            context.Process(
                target=export_head,
                args=(dataset, head_id, rho, tmp_path / f"{head_id}-{name}.safetensors", limit),
            )
            for name, limit in zip(names, kill_line_counts, strict=True)
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
            assert process.exitcode in (0, -signal.SIGKILL)
        totals = read_ledger_totals(dataset.ledger_path)
        assert head_id in totals.head_digests or not list(tmp_path.glob(f"{head_id}-*"))
        is_stored = dataset.get_release_path(head_id).exists()
        interrupted_states[
            head_id in totals.head_reservations, is_stored, head_id in totals.head_digests
        ] += 1
        return sum(process.exitcode != 0 for process in processes)

    while killed_count < kill_count:
        head_id, head_count = str(head_count), head_count + 1
        for names in ("ab", "cd"):
            killed_count += run_callers(head_id, names, [rng.randrange(1, release_line_count) for _ in names])
        run_callers(head_id, "ef", [None, None])
        exports = [path.read_bytes() for path in tmp_path.glob(f"{head_id}-*")]
        assert len(exports) >= 2 and len(set(exports)) == 1
    status = verify_ledger(dataset.ledger_path)
    assert (status.released_heads, status.rho_reserved) == (head_count, 0)
    assert status.rho_spent == pytest.approx(head_count * rho)
    print(f"{killed_count} kills, {head_count} heads; (reserved, stored, settled): {interrupted_states}")


def test_gumbel_noise_follows_the_softmax_and_a_request_id_repeats_it():
    selector = PublicHeadSelector(parse_scores, n=4, gumbel_scale=0.3)
    indices = [selector.answer("prompt", CANDIDATES, str(count)).index for count in range(1500)]
    weights = np.exp(np.array(parse_scores("", CANDIDATES)) / 0.3)
    assert stats.chisquare(np.bincount(indices), 1500 * weights / weights.sum()).pvalue > 1e-3
    assert [selector.answer("prompt", CANDIDATES, str(count)).index for count in range(30)] == indices[:30]
    assert len({selector.answer("prompt", CANDIDATES).index for _ in range(100)}) > 1
    assert PublicHeadSelector(parse_scores, n=4).answer("prompt", ["nan", "-3", "-2", "-2"]).index == 2
