from hypothesis import given, settings
from hypothesis import strategies as st

from probeshift.digest import compute_digest
from probeshift.experiments.cell_ids import build_cell_id
from probeshift.plan.diff import FieldChange, diff_documents

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(0, 2) | st.sampled_from(["a", "b"]),
    lambda children: (
        st.lists(children, max_size=3) | st.dictionaries(st.sampled_from(["name", "x"]), children)
    ),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(JSON_VALUES, JSON_VALUES)
def test_diff_is_empty_if_and_only_if_digests_are_equal(before, after):
    assert bool(list(diff_documents(before, after))) == (compute_digest(before) != compute_digest(after))


def test_adding_a_named_table_is_one_change():
    first, second = {"name": "a", "rows": 1}, {"name": "b", "rows": 2}
    assert list(diff_documents({"pins": [second]}, {"pins": [first, second]})) == [
        FieldChange("pins[a]", "(absent)", '{"name": "a", "rows": 1}')
    ]
    assert list(diff_documents([first, second], [second, first]))


def test_cell_ids_do_not_collide():
    assert (
        len(
            {
                build_cell_id("u", "a | b", "c"),
                build_cell_id("u", "a", "b | c"),
                build_cell_id("u", "a %7C b", "c"),
            }
        )
        == 3
    )
