"""Small synthetic pools and frozen plans for them."""

import numpy as np

from probeshift.data.pool import Pool, PoolPrompt
from probeshift.experiments.private_best_of_n.work_unit import simulate_pool
from probeshift.plan.grid import list_work_units
from probeshift.plan.schema import Draft, Plan
from probeshift.study.components import build_components

SMALL_ALIGNMENT_SETTINGS = {
    "n": [1, 4, 16, 256],
    "sigma_sweep": [0.1, 0.25],
    "beta_sweep": [0.05, 0.2],
    "threshold_draws": 32,
}


def build_pool_prompt(name, gold, scores, **fields):
    scores = {model: np.array(values, dtype=float) for model, values in scores.items()}
    return PoolPrompt(
        str(name), None, None, [None] * len(gold), np.array(gold, dtype=float), scores, **fields
    )


def build_synthetic_pool(prompt_count=60, candidate_count=24, seed=0):
    """`sound` tracks correctness, `hackable` also overrates one wrong answer, and `inverted` negates `sound`."""
    rng = np.random.default_rng(seed)
    rows = []
    for index in range(prompt_count):
        gold = (rng.random(candidate_count) < 0.3).astype(float)
        gold[0] = 0
        sound = gold + rng.normal(0, 0.3, candidate_count)
        hackable = np.concatenate([[2.5], sound[1:]])
        rows.append(
            build_pool_prompt(index, gold, {"sound": sound, "hackable": hackable, "inverted": -sound})
        )
    return Pool("planted", tuple(rows))


def build_pool_plan(
    pool, reward_models=None, dev=None, alignment=SMALL_ALIGNMENT_SETTINGS, method_version=2, **sections
):
    if method_version == 1:
        alignment = alignment | {"compare_n": alignment.get("deploy_n", 16)}
    ids = pool.study_prompt_ids
    dev = ids[::3] if dev is None else dev
    pin = {
        "name": pool.name,
        "path": "pool.jsonl",
        "digest": "sha256:0",
        "reward_models": reward_models or pool.reward_models,
        "dev": dev,
        "held_out": [prompt_id for prompt_id in ids if prompt_id not in dev],
    }
    document = {
        "name": "study",
        "version": 1,
        "method_version": method_version,
        "digest": "sha256:0",
        "hypotheses": {"bootstrap_draws": 500},
        "alignment": {"pools": [{"path": "pool.jsonl"}], **alignment},
        "pins": {"pools": [pin]},
        **sections,
    }
    draft = Draft.model_validate({key: document[key] for key in Draft.model_fields if key in document})
    thresholds = draft.hypotheses.model_dump()
    if method_version == 1:
        thresholds = {key: value for key, value in thresholds.items() if key not in ("h3", "h4", "h6")}
    return Plan.model_validate({"components": build_components(draft), **document, "hypotheses": thresholds})


def simulate_test_pool(pool, plan, ledger_directory):
    return [
        row
        for unit in list_work_units(plan)
        for row in simulate_pool(pool, unit, plan, ledger_directory / unit.reward_model)
    ]
