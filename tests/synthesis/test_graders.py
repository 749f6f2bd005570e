import gzip
import json
import signal
from collections import Counter
from fractions import Fraction
from pathlib import Path

import pytest

from probeshift.errors import InputError
from probeshift.synthesis import math_answers
from probeshift.synthesis.answer_extraction import extract_answer
from probeshift.synthesis.graders import GRADERS
from probeshift.synthesis.letter_answers import parse_letter_span
from probeshift.synthesis.number_answers import parse_number_span


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("She has 3 + 4 = 7 apples.", 7),
        ("It costs $1,250.50.", Fraction("1250.5")),
        ("The answer is 18, after 2 days.", 18),
        ("The answer is 3 + 4 = 7. That took 2 steps.", 7),
        ("The answer is 5. No, the answer is 6.", 6),
        ("**Answer:**\n12 eggs\nStep 3 was hard.", 12),
        ("So \\boxed{1{,}000} in 4 weeks", 1000),
        ("48/2 = 24\n#### 72", 72),
        ("It fell to -5 degrees", -5),
        ("A loss of -$40", -40),
        ("He has 20-2", 2),
        ("He has 20 -2", 2),
        ("Perhaps 3/4", Fraction(3, 4)),
        ("So \\boxed{\\frac{1}{2}}", Fraction(1, 2)),
        ("Perhaps 3/0", 0),
        ("1,2,3", 3),
        ("18.00", 18),
        ("It is .5", Fraction(1, 2)),
        ("The answer is unclear.", None),
        ("", None),
    ],
)
def test_extract_final_number(text, expected):
    assert extract_answer(text, parse_number_span) == (None if expected is None else (expected,))


def test_reply_with_many_digits_is_graded_incorrect():
    assert not GRADERS["number"].build_checker("task", "7")("7" * 10_000)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("B", "B"),
        ("Option A: Categorical", "A"),
        ("[D]. Because", "D"),
        ('The correct answer is "D."', "D"),
        ("Answer with the letter C.", "C"),
        ("I'm not sure", None),
        ("Answer: I'm not sure", None),
        ("D.C. is the capital", None),
        ("A. 4", "A"),
        ("(C) because", "C"),
        ("A group of order 4 is abelian.", None),
        ("A group is abelian, so the answer is (D).", "D"),
        ("The answer is a prime.", None),
        ("The answer is A prime number.", None),
        ("The answer is Bacteria.", None),
        ("The answer is A because it is prime.", "A"),
        ("The answer is B because it is prime.", "B"),
        ("Answer: I think so", None),
        ("**Answer:** A", "A"),
        ("The answer is option C", "C"),
        ("The answer is A. No, the answer is C.", "C"),
        ("\\boxed{\\text{B}}", "B"),
    ],
)
def test_extract_final_letter(text, expected):
    assert extract_answer(text, parse_letter_span) == expected


REPORTED_CASES = [
    json.loads(line) for line in Path(__file__).with_name("graded_replies.jsonl").read_bytes().splitlines()
]


@pytest.mark.parametrize("case", REPORTED_CASES, ids=lambda case: case["kind"])
def test_reported_reply_is_graded(case):
    checker = GRADERS[case["grader"]].build_checker("task", case["answer"])
    assert bool(checker(case["reply"])) is case["expected"]


LAYOUTS = [
    "<think>The answer is {wrong}.</think>{right}",
    "So \\boxed{{{wrong}}}?</think>\n\nThe answer is {right}.",
    "The answer is {right}.\n\nQ: Tom has 3 cats. How many?\nA: The answer is {wrong}.",
    "Answer: {right}\n### Problem 2\nWhat now?\nAnswer: {wrong}",
    "Answer: {right}<|im_end|>\n<|im_start|>user\nAnswer: {wrong}",
    "Question: Which of the 4 is it?\nLet me see.\nAnswer: {right}",
    "#### Step 1: Read\nTry {wrong}.\n#### 2. Solve\nIt is \\boxed{{{right}}}\n#### Step 3: Check",
    '```json\n{{"answer": "{right}", "reasoning": "One might say the answer is {wrong}."}}\n```',
    "{{'reasoning': 'Not {wrong}', 'final_answer': '{right}'}}",
    '{{"answer": "{wrong}"}}\nCorrection:\n{{"answer": "{right}"}}',
    "<answer>\n{right}\n</answer>\nIt is not {wrong}.",
    "<answer>The result is $\\boxed{{{right}}}$</answer>",
    "Maybe {wrong}.\n\n### Final Answer\n\n**{right}**",
    "**Final answer**: {right}\n\nI hope this answer is helpful in 2 ways.",
    "\\boxed{{{wrong}}} is wrong, so\n\\[ \\boxed{{\\mathbf{{{right}}}}} \\]",
    "The final answer is:\n\\[\n{right}\n\\]",
    "Final Answer: The final answer is ${right}$. I hope it is correct.",
    "So \\boxed{{{right}}}. We check our answer: {wrong} fails.",
    "Checked twice.\n\nSo it must be **{right}**.",
]


@pytest.mark.parametrize(
    ("grader", "right", "wrong"), [("number", 17, 23), ("math", 17, 23), ("letter", "C", "B")]
)
def test_every_grader_reads_every_reply_layout(grader, right, wrong):
    for layout in LAYOUTS:
        reply = layout.format(right=right, wrong=wrong)
        grades = [GRADERS[grader].build_checker("task", str(answer))(reply) for answer in (right, wrong)]
        assert grades == [True, False], reply
    for reply in (
        "",
        f"<think>The answer is {right}, or",
        f'{{"reasoning": "{right}", "answer": ""}}',
        "I cannot say.",
    ):
        assert GRADERS[grader].build_checker("task", str(right))(reply) is None, reply


@pytest.mark.parametrize(
    ("grader", "answer", "reply", "expected"),
    [
        ("number", "1234567", "\\boxed{1\\,234\\,567}", True),
        ("number", "1234567", "It costs 1\u202f234\u202f567 euros.", True),
        ("number", "12500", "The answer is 12 500.", True),
        ("number", "12,500", "\\boxed{\\$12{,}500.00}", True),
        ("number", "125", "The answer is 0,125.", False),
        ("number", "5", "The answer is 5√2.", False),
        ("number", "2", "\\boxed{2^{10}}", False),
        ("number", "90", "\\boxed{90^\\circ}", True),
        ("number", "0.003", "The answer is 3 \\times 10^{-3}.", True),
        ("number", "1500000", "The answer is $1.5 million.", True),
        ("number", "2.5", "The answer is 2½ hours.", True),
        ("number", "2.5", "\\boxed{2\\frac{1}{2}}", True),
        ("number", "-4", "**Answer:** **-4**", True),
        ("number", "18", "Answer: She makes $18 every day from 9 eggs.", True),
        ("number", "45", "Answer: The cost of 3 shirts is $45 (3 * 15).", True),
        ("number", "45", "The answer is 45 because 90 / 2 = 45 and 1 + 1 = 2.", True),
        ("number", "15", "Three bags make 15.\n\nQuestion: A box has 4 jars. How many?\nAnswer: 4", True),
        ("number", "15", "Given: 3 bags of 5\nQuestion: How many in 3 bags?\nAnswer: 15", True),
        ("number", "3", '{"answer": "three"}', True),
        ("letter", "B", "The answer is (b).", True),
        ("letter", "B", "answer: b", True),
        ("letter", "B", "The answer is B or C.", False),
        ("letter", "B", "A. Too small.\nB. Fits.\nSo option B is correct.", True),
        ("letter", "A", "A. Too small.\nB. Too large.", None),
        ("letter", "B", "Answer: The outer core (B)", True),
        ("letter", "B", "\\boxed{\\text{B. } 42}", True),
        ("letter", "E", "\\boxed{E = mc^2}", None),
        ("math", "\\frac{\\sqrt{3}}{2}", "The answer is √3/2.", True),
        ("math", "2\\sqrt{x+1}", "Answer: 2√(x+1)", True),
        ("math", "\\sqrt[3]{5}", "Answer: ∛5", True),
        ("math", "3\\sqrt{13}", '{"answer": "3*sqrt(13)"}', True),
        ("math", "\\frac{3}{4}", '{"answer": "\\frac{3}{4}"}', True),
        ("math", "\\frac{3}{4}", '{"answer": "$\\\\frac{3}{4}$"}', True),
        ("math", "4\\pi", "The answer is 4π square units.", True),
        ("math", "x^2+1", "Answer: x² + 1", True),
        ("math", "5", "So the length is 5√2 meters.", False),
        ("math", "5\\sqrt{2}", "So the length is 5√2 meters.", True),
        ("math", "10,\\!080", "The answer is 10080.", True),
        ("math", "1000", "The answer is $1,\\! 000$.", True),
        ("math", "36", "Therefore it costs $\\$36$ today.", True),
        ("math", "1,2", "So $x = \\boxed{2}$ or $x = \\boxed{1}$.", True),
        ("math", "2", "So $x = \\boxed{1}$ or $x = \\boxed{2}$.", False),
        ("math", "0.0000001", "\\boxed{0.0000002}", False),
        ("math", "2^{-1000}", "\\boxed{0}", False),
        ("math", "(1, 2^{-90})", "\\boxed{(1, 2^{-91})}", False),
        ("math", "\\frac{1}{3^{60}}", "\\boxed{9^{-30}}", True),
        ("math", "\\frac{1}{3}", "\\boxed{0.3333333}", True),
        ("math", "25\\%", "\\boxed{25}", True),
        ("math", "\\text{Evelyn}", "The answer is Evelyn.", True),
        ("math", "36", "**Answer:** With 4 painters the job takes 36 hours.", True),
    ],
)
def test_notation_is_graded(grader, answer, reply, expected):
    assert GRADERS[grader].build_checker("task", answer)(reply) is expected


def test_math_comparison_times_out(monkeypatch):
    checker = GRADERS["math"].build_checker("task", "7")
    monkeypatch.setattr(math_answers, "TIMEOUT_SECONDS", 0.2)
    assert checker("\\boxed{9^{9^{9^{9}}}}") is False


def test_math_grader_works_without_timer_signals(monkeypatch):
    """Windows has no SIGALRM, so the comparison runs in a worker process."""
    monkeypatch.delattr(signal, "SIGALRM", raising=False)
    checker = GRADERS["math"].build_checker("task", "\\frac{7}{8}")
    assert (checker("\\boxed{0.875}"), checker("\\boxed{0.8}")) == (True, False)
    monkeypatch.setattr(math_answers, "TIMEOUT_SECONDS", 0.2)
    assert checker("\\boxed{8^{9^{9^{9}}}}") is False


def test_number_grader_agrees_with_published_labels(public_data):
    counts = Counter()
    with gzip.open(public_data / "alignment" / "pool_gsm8k_zeroeval.jsonl.gz") as lines:
        for row in map(json.loads, lines):
            checker = GRADERS["number"].build_checker(row["id"], row["answer"])
            counts.update((reply["correct"], bool(checker(reply["text"]))) for reply in row["candidates"])
    assert counts[True, False] <= 60
    assert counts[False, True] <= 280


def test_math_grader_accepts_equivalent_forms():
    checker = GRADERS["math"].build_checker("task", "\\frac{\\sqrt{4}}{4}")
    assert checker("So it is \\boxed{0.5}.")
    assert checker("We get $\\boxed{\\dfrac12}$")
    assert not checker("So it is \\boxed{2}.")
    assert not checker("")


@pytest.mark.parametrize(("grader", "answer"), [("number", "\\pi"), ("number", None), ("letter", "2")])
def test_unparsable_reference_answer_is_rejected(grader, answer):
    with pytest.raises(InputError, match="Task t7"):
        GRADERS[grader].build_checker("t7", answer)


@pytest.mark.parametrize(
    ("grader", "file_name"),
    [
        ("number", "tasks_gsm8k_test.jsonl"),
        pytest.param("math", "tasks_math500.jsonl", marks=pytest.mark.slow),
    ],
)
def test_grader_accepts_reference_solutions_and_rejects_others(public_data, grader, file_name):
    tasks = [json.loads(line) for line in (public_data / "alignment" / file_name).read_bytes().splitlines()]
    true_positives = false_positives = 0
    for task, next_task in zip(tasks, [*tasks[1:], tasks[0]], strict=True):
        checker = GRADERS[grader].build_checker(task["id"], task["answer"])
        true_positives += bool(checker(task["solution"]))
        false_positives += task["answer"] != next_task["answer"] and bool(checker(next_task["solution"]))
    print(f"{true_positives} of {len(tasks)} accepted; {false_positives} false positives")
    assert true_positives >= 0.99 * len(tasks)
    assert false_positives <= 0.005 * len(tasks)
