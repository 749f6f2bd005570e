"""`probeshift data check` for every kind of table: recognition of the kind, and the kinds' summaries."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

import numpy as np

from probeshift.data.check import ConceptTextOverlap, ConceptValidationReport, validate_concept_sources
from probeshift.data.locations import DataLocations
from probeshift.data.pool_rows import read_pool_rows_with_origin
from probeshift.data.pools import compute_pool_digest, read_pool
from probeshift.data.preferences import read_preferences
from probeshift.data.source_parsing import TableInput, build_pool_source, get_cwd_locations
from probeshift.data.sources import ConceptSource, DataSource
from probeshift.data.table_schemas import CONCEPT_SCHEMA, POOL_SCHEMA, PREFERENCE_SCHEMA, TASK_SCHEMA
from probeshift.data.tables import read_table_preview
from probeshift.data.tasks import read_tasks
from probeshift.errors import InputError
from probeshift.text import pluralize


@dataclass(frozen=True)
class PoolReport:
    """The field names of this and the following reports are `--json` keys."""

    path: str
    prompts: int
    candidates: int
    reward_models: list[str]
    base_accuracy: float | None
    """The mean true reward over prompts. None, like `digest`, for an ungraded pool."""
    digest: str | None
    warnings: list[str]


@dataclass(frozen=True)
class TaskReport:
    path: str
    tasks: int
    answered: int
    repeated: int
    first_prompt: str
    first_answer: str | None
    warnings: list[str]


@dataclass(frozen=True)
class PreferenceReport:
    """Counts only, since preferences are private by default."""

    path: str
    pairs: int
    prompts: int
    annotators: int
    warnings: list[str]


@dataclass(frozen=True)
class TableReports:
    concepts: list[ConceptValidationReport] = field(default_factory=list)
    shared: list[ConceptTextOverlap] = field(default_factory=list)
    pools: list[PoolReport] = field(default_factory=list)
    tasks: list[TaskReport] = field(default_factory=list)
    preferences: list[PreferenceReport] = field(default_factory=list)


def _has_concept_options(source: ConceptSource) -> bool:
    has_class_columns = any(":" in role for role in source.columns)
    return has_class_columns or any((source.concept, source.shift, source.shifts, source.shift_by_length))


def detect_table_kind(source: DataSource, locations: DataLocations) -> str:
    """Return `concepts`, `preferences`, `pools` or `tasks` by a table's columns. The default is `concepts`."""
    schemas = [
        schema
        for schema in (CONCEPT_SCHEMA, PREFERENCE_SCHEMA, POOL_SCHEMA, TASK_SCHEMA)
        if source.columns.keys() <= schema.aliases_by_role.keys()
    ]
    first_error = None
    for schema in schemas:
        try:
            preview = read_table_preview(source, locations, schema, max_rows=50)
        except InputError as error:
            first_error = first_error or error
            continue
        matches = schema.match_columns(preview.columns, source.columns)
        if schema.list_missing_role_groups(matches):
            continue
        task_matches = TASK_SCHEMA.match_columns(preview.columns, {})
        has_label = CONCEPT_SCHEMA.match_columns(preview.columns, {})["label"]
        if schema is POOL_SCHEMA and not any(
            matches[role] for role in ("candidates", "replies", "score", "scores")
        ):
            # Tasks may have a `correct` letter or an `output`, but not several rows per prompt.
            key_index = preview.columns.index((matches["id"] or matches["prompt"])[0].partition("+")[0])
            has_repeats = len({row[key_index] for row in preview.rows}) < len(preview.rows)
            has_grades = (matches["correct"] or matches["gold"]) and not task_matches["options"]
            if not (has_repeats or has_grades or (matches["text"] and matches["answer"])):
                continue
        if schema is TASK_SCHEMA and has_label and not (matches["answer"] or matches["options"]):
            continue
        return schema.display_name
    if first_error:
        raise first_error
    return (schemas[0] if schemas else CONCEPT_SCHEMA).display_name


def _check_pool(source: DataSource, locations: DataLocations) -> PoolReport:
    pool_source = build_pool_source(source)
    candidate_counts, score_names = [], set[str]()
    for _, row in read_pool_rows_with_origin(pool_source, locations, allow_single_candidates=True):
        if any(
            candidate.get(key) is not None for candidate in row["candidates"] for key in ("correct", "gold")
        ):
            break
        candidate_counts.append(len(row["candidates"]))
        score_names.update(
            *(
                scores
                for candidate in row["candidates"]
                if isinstance(scores := candidate.get("scores"), dict)
            )
        )
    else:
        warning = "It has no grades. Add them with `probeshift pool grade`."
        return PoolReport(
            source.path,
            len(candidate_counts),
            sum(candidate_counts),
            sorted(score_names),
            None,
            None,
            [warning],
        )
    pool = read_pool(pool_source, locations)
    rewards = [prompt.true_reward for prompt in pool.prompts]
    warnings = [] if pool.reward_models else ["It has no scores. Add them with `probeshift pool score`."]
    if not any(map(np.ptp, rewards)):
        warnings.append(
            "No prompt has candidates with different grades, so selection cannot affect the reward."
        )
    return PoolReport(
        source.path,
        len(rewards),
        sum(map(len, rewards)),
        pool.reward_models,
        fmean(float(prompt_rewards.mean()) for prompt_rewards in rewards),
        compute_pool_digest(pool),
        warnings,
    )


def _check_tasks(source: DataSource, locations: DataLocations) -> TaskReport:
    tasks, repeated_count = read_tasks(source, locations)
    answered_count = sum(task.answer is not None for task in tasks)
    warnings = [f"Dropped {pluralize(repeated_count, 'repeated row')}."] if repeated_count else []
    if answered_count < len(tasks):
        warnings.append(
            f"The answer is missing in {pluralize(len(tasks) - answered_count, 'task')}. "
            "--grader needs one: map it with --column answer=NAME, or use --judge."
        )
    return TaskReport(
        source.path, len(tasks), answered_count, repeated_count, tasks[0].prompt, tasks[0].answer, warnings
    )


def _check_preferences(source: DataSource, locations: DataLocations) -> PreferenceReport:
    pairs = read_preferences(source, locations)
    pair_counts_by_prompt = Counter(pair.prompt for pair in pairs)
    problem_counts = {
        "The prompt is empty": pair_counts_by_prompt[""],
        "Both replies are the same": sum(pair.chosen == pair.rejected for pair in pairs),
    }
    warnings = [
        f"{problem} in {pluralize(count, 'pair')}." for problem, count in problem_counts.items() if count
    ]
    annotators = {pair.annotator for pair in pairs} - {None}
    return PreferenceReport(source.path, len(pairs), len(pair_counts_by_prompt), len(annotators), warnings)


def check_tables(tables: Sequence[TableInput], kind: str | None = None) -> TableReports:
    """Read each table as the command that uses it would, and summarize it.

    Args:
        tables: Table arguments, relative to the working directory.
        kind: `concepts`, `pools`, `tasks` or `preferences`. None detects each table's kind.

    Returns:
        The reports by kind.

    Raises:
        InputError: A table cannot be parsed, or is an invalid pool, task list or preference file.
    """
    locations, reports = get_cwd_locations(), TableReports()
    concept_sources = []
    for source in (source for table in tables for source in table.to_concept_sources(locations)):
        data_source = DataSource(**source.model_dump(include=set(DataSource.model_fields)))
        match kind or ("concepts" if _has_concept_options(source) else detect_table_kind(source, locations)):
            case "pools":
                reports.pools.append(_check_pool(data_source, locations))
            case "tasks":
                reports.tasks.append(_check_tasks(data_source, locations))
            case "preferences":
                reports.preferences.append(_check_preferences(data_source, locations))
            case _:
                concept_sources.append(source)
    concept_report = validate_concept_sources(concept_sources, locations)
    return replace(reports, concepts=concept_report.concepts, shared=concept_report.shared)
