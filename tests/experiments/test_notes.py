import pickle

import pytest
from pydantic import ValidationError

from probeshift.experiments.notes import AS_FORMAT_1_TEXT, AS_REASON_CODES, join_notes
from probeshift.experiments.outcome import HypothesisTest
from probeshift.experiments.probe_stability.analysis.reasons import CONCEPT_COUNT


def build_test(note):
    return HypothesisTest(name="test", verdict="supported", threshold=0, note=note)


def test_note_round_trips_as_codes_and_renders_in_each_wording():
    test = build_test(join_notes(CONCEPT_COUNT.format(count=9), "", "User {text}."))
    parsed = pickle.loads(
        pickle.dumps(HypothesisTest.model_validate_json(test.model_dump_json(context=AS_REASON_CODES)))
    )

    assert parsed.model_dump(context=AS_REASON_CODES)["note"] == [
        {"code": "benchmark.concept_count", "values": {"count": 9}},
        "User {text}.",
    ]
    assert parsed.model_dump()["note"] == "Estimated on 9 held-out concepts. User {text}."
    assert parsed.model_dump(context=AS_FORMAT_1_TEXT)["note"] == "Over 9 held-out concepts. User {text}."


@pytest.mark.parametrize("note", [3, [3], [{"code": "benchmark.concept_count"}]])
def test_malformed_note_is_rejected(note):
    with pytest.raises(ValidationError):
        build_test(note)
