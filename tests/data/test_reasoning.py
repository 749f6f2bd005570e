import pytest

from probeshift.data.reasoning import strip_reasoning


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<think>\nMaybe 4.\n</think>\n\nIt is 5.", "It is 5."),
        ("<think>Maybe 4, but", ""),
        ("Maybe 4.\n</think>\nIt is 5.", "It is 5."),
        ("<THINK>a</THINK>One. <think>b</think>Two. <think>c", "One. Two."),
        ("<think>a <think> b </thought> c</think>Done.", "Done."),
        ("[THINK]a[/THINK]Done.", "Done."),
        (
            "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>Done.",
            "Done.",
        ),
        (" I think that 3 < 4. \n", " I think that 3 < 4. \n"),
    ],
)
def test_strip_reasoning(text, expected):
    assert strip_reasoning(text) == expected
