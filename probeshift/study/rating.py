"""The blind human check of H5, which shows rewrites without their labels or source texts."""

from dataclasses import dataclass
from pathlib import Path

from probeshift.data.sources import DataSource
from probeshift.data.table_schemas import TableSchema
from probeshift.data.tables import read_table
from probeshift.digest import compute_digest, shorten_digest
from probeshift.errors import InputError
from probeshift.experiments.probe_stability.ratings import get_rewrite_key, select_rewrites_to_rate
from probeshift.experiments.probe_stability.records import Rating
from probeshift.files import write_atomically
from probeshift.plan.pinned_data import read_pinned_data
from probeshift.plan.results import read_entailment_rows, read_results
from probeshift.storage.json_records import append_records, read_lines, read_records
from probeshift.study.project import Study
from probeshift.text import format_csv, unescape_formula

NO_MATCHING_LABEL = "(none fits)"

_SHEET_SCHEMA = TableSchema(
    "ratings", {"id": (), "your_label": ()}, (("id",), ("your_label",)), max_rows=100_000, max_bytes=2**27
)


@dataclass(frozen=True)
class RatingQuestion:
    """A rewrite to rate, and the labels to choose from."""

    id: str
    concept: str
    text: str
    labels: list[str]


def _build_question_id(concept: str, item: str, shift: str) -> str:
    """Return an id that starts with a letter, so that spreadsheets do not parse it as a number."""
    return f"r{shorten_digest(compute_digest([concept, item, shift]))}"


class RatingSheet:
    """The rewrites to rate. Each rating is saved immediately and is immutable; `commit_ratings` commits them."""

    def __init__(self, study: Study) -> None:
        results = read_results(study)
        self._study, self._path = study, results.run.ratings_file
        concepts = read_pinned_data(results.plan, study.locations).concepts
        rewrites = {
            (name, row.item, row.shift): row for name, concept in concepts.items() for row in concept.rows
        }
        self._questions: dict[str, RatingQuestion] = {}
        self._unrated: dict[str, Rating] = {}
        entailment_rows = read_entailment_rows(results.run, results.manifest)
        for concept, item, shift in select_rewrites_to_rate(results.plan, entailment_rows):
            row, name = rewrites[concept, item, shift], _build_question_id(concept, item, shift)
            self._questions[name] = RatingQuestion(name, concept, row.text, concepts[concept].classes)
            self._unrated[name] = Rating(
                concept=concept, item=item, shift=shift, chosen=None, label=row.label
            )
        if not self._questions:
            raise InputError(
                f"{study.name} has no rewrites to rate.", "H5 needs held-out concepts with rewritten shifts."
            )

    @property
    def question_count(self) -> int:
        return len(self._questions)

    def _read_ratings(self) -> dict[str, Rating]:
        ratings = read_records(Rating, self._path)
        return {_build_question_id(*get_rewrite_key(rating)): rating for rating in ratings}

    def list_pending_questions(self) -> list[RatingQuestion]:
        """Return the unrated questions sorted by hashed id, which hides shift types and the judge's result."""
        return [
            self._questions[name] for name in sorted(self._questions.keys() - self._read_ratings().keys())
        ]

    def record_rating(self, question: RatingQuestion, chosen_label: str | None) -> None:
        """Save `chosen_label`, which is one of the question's labels or None if none applies."""
        self._record_choices({question.id: chosen_label})

    def _record_choices(self, choices: dict[str, str | None]) -> int:
        with self._study.repository.hold_lock():
            ratings = self._read_ratings()
            for name, chosen in choices.items():
                if name in ratings and ratings[name].chosen != chosen:
                    raise InputError(
                        f"{name} is already rated, and a rating cannot change.", "Remove that row."
                    )
            new_ratings = [
                self._unrated[name].model_copy(update={"chosen": chosen})
                for name, chosen in choices.items()
                if name not in ratings
            ]
            if new_ratings:
                write_atomically(self._path, append_records(read_lines(self._path), new_ratings))
        return len(new_ratings)

    def commit_ratings(self) -> None:
        """Commit the ratings file if it has uncommitted changes."""
        if self._path.exists() and not self._study.repository.is_committed(self._path):
            self._study.repository.commit_files(
                {self._path: self._path.read_bytes()}, f"Add a person's ratings to {self._study.name}"
            )

    def export_csv(self, path: Path) -> int:
        """Write the pending questions to the new file `path`, and return their count."""
        if path.exists():
            raise InputError(
                f"{path} already exists, and may contain ratings.", "Import it first, or choose another name."
            )
        pending = self.list_pending_questions()
        rows = [
            [
                question.id,
                question.concept,
                question.text,
                " / ".join([*question.labels, NO_MATCHING_LABEL]),
                "",
            ]
            for question in pending
        ]
        write_atomically(path, format_csv(["id", "concept", "text", "choices", "your_label"], rows))
        return len(pending)

    def import_csv(self, path: Path) -> int:
        """Save every filled row of `path`, or none if any is invalid, and return the number of new ratings."""
        choices: dict[str, str | None] = {}
        for row in read_table(DataSource(path=str(path.resolve())), self._study.locations, _SHEET_SCHEMA):
            name, user_input = row.get_name("id") or "", row.get_name("your_label")
            if user_input is None:
                continue
            if name not in self._questions:
                row.raise_row_error(f"{name!r} is not a rewrite of this run's sample", "Export a new sheet.")
            options: dict[str, str | None] = {label: label for label in self._questions[name].labels} | {
                NO_MATCHING_LABEL: None
            }
            if user_input not in options:
                user_input = unescape_formula(user_input)
            matches = (
                [user_input]
                if user_input in options
                else [option for option in options if option.casefold() == user_input.casefold()]
            )
            if len(matches) != 1:
                row.raise_row_error(
                    f"{user_input!r} is not a label here", f"Write one of: {', '.join(options)}."
                )
            if choices.setdefault(name, options[matches[0]]) != options[matches[0]]:
                row.raise_row_error(f"{name} is rated twice, differently")
        return self._record_choices(choices)
