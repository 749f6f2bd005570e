"""Reading, hashing and splitting pools."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from probeshift.data.locations import DataLocations
from probeshift.data.pool import TRAIN_SPLIT, CompressedTexts, HeadGuarantees, Pool, PoolPrompt
from probeshift.data.pool_rows import PoolRow, read_pool_rows, read_pool_rows_with_origin, write_pool
from probeshift.data.row import InputRow, parse_boolean, parse_number, parse_rows, parse_text
from probeshift.data.sources import PoolSource
from probeshift.data.table_schemas import MAX_CANDIDATES, MAX_COLUMNS, MAX_POOL_VALUES, READER_VERSION
from probeshift.data.tables import get_source_stem
from probeshift.errors import InputError
from probeshift.stats.seeds import derive_seed
from probeshift.text import pluralize

__all__ = [
    "HeadGuarantees",
    "Pool",
    "PoolPrompt",
    "compute_pool_digest",
    "parse_candidate_texts",
    "read_pool",
    "read_pool_rows",
    "split_prompts",
    "write_pool",
]

CandidateRecords = list[dict[str, Any]]

_MISSING_SCORE_HINT = "Score it with `probeshift pool score`, or list the others in `reward_models`."


def _convert_candidate_values[Value](
    row: InputRow, description: str, convert: Callable[[Any], Value], values: Iterable[Any]
) -> list[Value]:
    converted: list[Value] = []
    try:
        converted.extend(map(convert, values))
    except ValueError as error:
        row.raise_row_error(f"{description} of candidate {len(converted) + 1} {error}")
    return converted


def _parse_numbers(row: InputRow, description: str, values: list[Any]) -> NDArray[np.float64]:
    if set(map(type, values)) == {float} and not np.isinf(numbers := np.array(values)).any():
        return numbers
    return np.array(_convert_candidate_values(row, description, parse_number, values), dtype=np.float64)


def _parse_true_rewards(row: InputRow, candidates: CandidateRecords) -> tuple[str, NDArray[np.float64]]:
    """Return the grade's key (`gold` or `correct`) and its values, of shape (N,)."""
    grades = [candidate.get("gold") for candidate in candidates]
    if grades.count(None) < len(grades):
        key, rewards = "gold", _parse_numbers(row, "`gold`", grades)
    else:
        correct_values = _convert_candidate_values(
            row, "`correct`", parse_boolean, (candidate.get("correct") for candidate in candidates)
        )
        key, rewards = "correct", np.array(correct_values, dtype=np.float64)
    if np.isnan(rewards).all():
        row.raise_row_error(
            "no candidate has `correct` or a `gold` score",
            "Map the grades with --column correct=NAME, or add them with `probeshift pool grade`.",
        )
    for index in np.flatnonzero(np.isnan(rewards)):
        row.raise_row_error(
            f"candidate {index + 1} has no `{key}`", "Set `correct` on all candidates, or `gold` on all."
        )
    return key, rewards


def _collect_model_fields(
    row: InputRow, candidates: CandidateRecords, key: str, reward_models: list[str]
) -> tuple[list[Any], list[str]]:
    """Return each candidate's mapping under `key`, and the selected reward model names in them."""
    mappings = [candidate.get(key) or {} for candidate in candidates]
    if set(map(type, mappings)) != {dict}:
        row.raise_row_error(f"a candidate's `{key}` is not an object", f'Write "{key}": {{"MODEL": ...}}.')
    names = set().union(*mappings)
    if len(names) > MAX_COLUMNS:
        row.raise_row_error(f"more than the limit of {MAX_COLUMNS:,} reward models")
    return mappings, sorted(names & set(reward_models) if reward_models else names)


def _parse_scores(
    row: InputRow, candidates: CandidateRecords, reward_models: list[str]
) -> dict[str, NDArray[np.float64]]:
    mappings, names = _collect_model_fields(row, candidates, "scores", reward_models)
    scores = {}
    for name in names:
        try:
            scores[name] = _parse_numbers(row, f"the {name} score", [mapping[name] for mapping in mappings])
        except KeyError:
            index = next(index for index, mapping in enumerate(mappings) if name not in mapping)
            row.raise_row_error(f"candidate {index + 1} has no score from {name}", _MISSING_SCORE_HINT)
    return scores


def _parse_noise_projections(
    row: InputRow, candidates: CandidateRecords, reward_models: list[str]
) -> dict[str, NDArray[np.float64]]:
    mappings, names = _collect_model_fields(row, candidates, "noise", reward_models)
    noise = {}
    for name in names:
        draws = [mapping.get(name) for mapping in mappings]
        if draws.count(None) == len(draws):
            continue
        try:
            noise[name] = np.array(draws, dtype=np.float64)
            if noise[name].ndim != 2 or not np.isfinite(noise[name]).all():
                raise ValueError
        except ValueError, TypeError, OverflowError:
            row.raise_row_error(
                f"the `noise` of {name} is not a list of numbers of equal length for all candidates",
                _MISSING_SCORE_HINT,
            )
    return noise


def _parse_head_guarantees(row: InputRow, name: str, fields: Any, scored_with: Any) -> HeadGuarantees:
    try:
        unit = str(((scored_with or {}).get(name) or {}).get("unit", "pair"))
        low, high = map(parse_number, fields["bounds"])
        raw_sensitivity, weight_sensitivity = (
            parse_number(fields["raw_sensitivity"]),
            fields.get("weight_sensitivity"),
        )
        head = HeadGuarantees(
            raw_sensitivity,
            None if weight_sensitivity is None else parse_number(weight_sensitivity),
            (low, high),
            unit,
        )
        if not (
            low < high
            and raw_sensitivity > 0
            and (head.weight_sensitivity is None or head.weight_sensitivity > 0)
        ):
            raise ValueError
    except AttributeError, KeyError, TypeError, ValueError:
        row.raise_row_error(
            f"the head {name} needs a positive raw_sensitivity and increasing bounds",
            "Score the pool again with `probeshift pool score`.",
        )
    return head


def parse_candidate_texts(row: InputRow, pool_row: PoolRow) -> list[str | None]:
    """Return the text of each candidate of `pool_row`, or raise an InputError that names `row`."""
    texts = (candidate.get("text") for candidate in pool_row["candidates"])
    return _convert_candidate_values(row, "the text", parse_text, texts)


def _parse_prompt(
    row: InputRow, pool_row: PoolRow, true_reward: NDArray[np.float64], reward_models: list[str]
) -> PoolPrompt:
    candidates = pool_row["candidates"]
    return PoolPrompt(
        id=pool_row["id"],
        prompt=pool_row.get("prompt"),
        answer=pool_row.get("answer"),
        texts=CompressedTexts(parse_candidate_texts(row, pool_row)),
        true_reward=true_reward,
        scores=_parse_scores(row, candidates, reward_models),
        split=pool_row.get("split"),
        heads={
            name: _parse_head_guarantees(row, name, fields, pool_row.get("scored_with"))
            for name, fields in pool_row.get("heads", {}).items()
            if fields is not None and (not reward_models or name in reward_models)
        },
        noise_projections=_parse_noise_projections(row, candidates, reward_models),
    )


def _validate_consistent_scores(source: PoolSource, pool: Pool, row_numbers: list[int]) -> None:
    """Require every study prompt to have all scores, the same heads and the same noise draw counts."""
    models = pool.reward_models
    for name in source.reward_models:
        if name not in models:
            raise InputError(
                f"{source.path} has no scores from {name}.",
                "Check `reward_models`, or add them with `probeshift pool score`.",
            )
    study_prompts = [
        (row_number, pool_prompt)
        for row_number, pool_prompt in zip(row_numbers, pool.prompts, strict=True)
        if pool_prompt.split != TRAIN_SPLIT
    ]
    for row_number, prompt in study_prompts:
        location = f"{source.path}, row {row_number}"
        for name in models:
            if name not in prompt.scores:
                raise InputError(f"{location}: no candidate has a score from {name}.", _MISSING_SCORE_HINT)
        first_row_number, first_prompt = study_prompts[0]
        draw_counts = [
            {name: noise.shape[1] for name, noise in pool_prompt.noise_projections.items()}
            for pool_prompt in (first_prompt, prompt)
        ]
        if prompt.heads != first_prompt.heads or draw_counts[0] != draw_counts[1]:
            raise InputError(
                f"{location}: its `heads` or `noise` differ from those of row {first_row_number}.",
                "Score the entire pool with one call of `probeshift pool score`.",
            )


def _validate_no_missing_scores(source: PoolSource, pool: Pool, row_numbers: list[int]) -> None:
    """Reject missing scores, which would rank last and lower every accuracy, unless the plan accepts that."""
    for name in pool.reward_models if source.missing_score is None else []:
        missing_count_by_row = {
            row_number: int(missing_count)
            for row_number, prompt in zip(row_numbers, pool.prompts, strict=True)
            if prompt.split != TRAIN_SPLIT and (missing_count := np.isnan(prompt.scores[name]).sum())
        }
        if missing_count_by_row:
            raise InputError(
                f"{source.path}: the score from {name} is missing for "
                f"{pluralize(sum(missing_count_by_row.values()), 'candidate')}, "
                f"first in the prompt of row {min(missing_count_by_row)}.",
                f"{_MISSING_SCORE_HINT} To give them the lowest reward, set missing_score = 0 on the pool in the "
                "plan (`new --set alignment.pools.0.missing_score=0`).",
            )


def _validate_gold_varies(source: PoolSource, pool: Pool) -> None:
    """Reject `gold` values that differ only between prompts, as reference answers do."""
    rewards = [prompt.true_reward for prompt in pool.prompts]
    if (
        not any(map(np.ptp, rewards))
        and max(map(len, rewards)) > 1
        and len({values[0] for values in rewards}) > 1
    ):
        raise InputError(
            f"{source.path}: `gold` would be the true reward, but it never differs between a prompt's candidates.",
            "If it is the reference answer, pass --column answer=gold to `probeshift pool grade`.",
        )


def _validate_study_prompts_vary(source: PoolSource, pool: Pool) -> None:
    """Reject a pool whose only non-training prompts are those that yielded no pair (constant grade)."""
    training_varies = [
        np.ptp(prompt.true_reward) > 0
        for prompt in pool.prompts
        if prompt.split == TRAIN_SPLIT and prompt.heads
    ]
    study_varies = [np.ptp(prompt.true_reward) > 0 for prompt in pool.prompts if prompt.split != TRAIN_SPLIT]
    if training_varies and study_varies and all(training_varies) and not any(study_varies):
        raise InputError(
            f"{source.path}: a head was trained on every prompt whose candidates differ in grade, "
            "and selection cannot affect the reward on the others.",
            "Split the pool first, with `probeshift pool pairs --set-aside 0.3 --rest FILE`, and score FILE.",
        )


def read_pool(source: PoolSource, locations: DataLocations, reader_version: int = READER_VERSION) -> Pool:
    """Read and validate a pool.

    Args:
        source: The table. A nonempty `reward_models` selects the scores to load.
        locations: Resolves `source.path`.
        reader_version: The reading rules. Only a frozen plan selects an earlier version.

    Returns:
        The pool. Unless `source.missing_score` is set, only `train` prompts may lack scores.

    Raises:
        InputError: The table is invalid, or exceeds a size limit.
    """
    prompts: list[PoolPrompt] = []
    row_numbers: list[int] = []
    first_row_by_grade_key: dict[str, int] = {}
    candidate_count = value_count = 0

    def parse_origin(origin: tuple[InputRow, PoolRow]) -> tuple[InputRow, str, PoolPrompt]:
        row, pool_row = origin
        key, true_reward = _parse_true_rewards(row, pool_row["candidates"])
        return row, key, _parse_prompt(row, pool_row, true_reward, source.reward_models)

    origins = read_pool_rows_with_origin(source, locations, reader_version)
    for row, key, prompt in parse_rows(origins, parse_origin):
        first_row_by_grade_key.setdefault(key, row.row_number)
        if len(first_row_by_grade_key) > 1:
            row.raise_row_error(
                f"graded by `{key}`, unlike row {min(first_row_by_grade_key.values())}",
                "Set `correct` on all candidates, or `gold` on all.",
            )
        candidate_count += len(prompt.true_reward)
        value_count += sum(
            array.size for array in (*prompt.scores.values(), *prompt.noise_projections.values())
        )
        if candidate_count > MAX_CANDIDATES or value_count > MAX_POOL_VALUES:
            row.raise_row_error(
                f"more than the limit of {MAX_CANDIDATES:,} candidates or {MAX_POOL_VALUES:,} scores",
                "Use a sample of the pool, or list fewer `reward_models`.",
            )
        prompts.append(prompt)
        row_numbers.append(row.row_number)
    pool = Pool(source.name or get_source_stem(source), tuple(prompts))
    _validate_consistent_scores(source, pool, row_numbers)
    _validate_no_missing_scores(source, pool, row_numbers)
    _validate_study_prompts_vary(source, pool)
    if reader_version > 1 and "gold" in first_row_by_grade_key:
        _validate_gold_varies(source, pool)
    return pool


def compute_pool_digest(pool: Pool) -> str:
    """Return the SHA-256 of the ordered records. Frozen plans store it, so the encoding must not change."""
    digest = hashlib.sha256()
    for prompt in pool.prompts:
        score_names, noise_names = sorted(prompt.scores), sorted(prompt.noise_projections)
        arrays = [
            prompt.true_reward,
            *map(prompt.scores.__getitem__, score_names),
            *map(prompt.noise_projections.__getitem__, noise_names),
        ]
        metadata = [
            prompt.id,
            prompt.prompt,
            prompt.answer,
            prompt.split,
            sorted((name, head[:3] if head.unit == "pair" else head) for name, head in prompt.heads.items()),
            score_names,
            noise_names,
        ]
        texts = [text or "" for text in prompt.texts]
        digest.update(
            json.dumps([metadata, [array.shape for array in arrays], texts], separators=(",", ":")).encode()
        )
        for array in arrays:
            # NaN and zero each have several bit patterns. Pools exclude infinity, so it encodes NaN.
            digest.update(np.where(np.isnan(array), np.inf, array + 0.0).astype("<f8").tobytes())
    return "sha256:" + digest.hexdigest()


def split_prompts(ids: Sequence[str], dev_fraction: float, seed: int) -> tuple[list[str], list[str]]:
    """Split prompts into dev and held-out sets.

    The hash of each id determines its set, so adding prompts reassigns none, unless a set would be empty.

    Args:
        ids: `Pool.study_prompt_ids`.
        dev_fraction: The expected fraction of dev prompts.
        seed: The plan's seed.

    Returns:
        (dev ids, held-out ids), each nonempty and in the order of `ids`.

    Raises:
        InputError: There are fewer than 2 ids.
    """
    if len(ids) < 2:
        raise InputError(
            f"A pool needs at least 2 prompts that no head was trained on, and this one has {len(ids)}.",
            "Add prompts.",
        )
    draws = {prompt_id: derive_seed(seed, "dev prompts", prompt_id) / 2**32 for prompt_id in ids}
    dev_ids = {prompt_id for prompt_id, draw in draws.items() if draw < dev_fraction}
    dev_ids = (dev_ids | {min(draws, key=draws.__getitem__)}) - {max(draws, key=draws.__getitem__)}
    return [prompt_id for prompt_id in ids if prompt_id in dev_ids], [
        prompt_id for prompt_id in ids if prompt_id not in dev_ids
    ]
