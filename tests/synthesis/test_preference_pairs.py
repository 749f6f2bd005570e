import operator
import re
from itertools import permutations

import numpy as np
import pytest

from probeshift.data.pool import Pool, PoolPrompt
from probeshift.errors import InputError
from probeshift.synthesis.preference_pairs import SyntheticLabeler, derive_pairs, select_training_prompts
from probeshift.synthesis.word_problems import generate_word_problems


def build_prompt(name, grades, texts=None, split=None):
    texts = texts or [f"reply {index}" for index in range(len(grades))]
    return PoolPrompt(name, f"task {name}", None, texts, np.array(grades, float), {}, split)


def test_pairs_are_exactly_those_whose_grades_differ():
    grades = np.random.RandomState(0).randint(4, size=12) / 3
    pairs = derive_pairs([build_prompt("a", grades)], SyntheticLabeler(pairs_per_prompt=1000))
    expected = [(f"reply {i}", f"reply {j}") for i, j in permutations(range(12), 2) if grades[i] > grades[j]]
    assert sorted((pair["chosen"], pair["rejected"]) for pair in pairs) == sorted(expected)


@pytest.mark.parametrize(
    ("noise", "bias", "expected_error_rate"), [(0.3, 0, 0.3), (0, 0.6, 0.6), (0.25, 1, 0.75)]
)
def test_label_noise_and_length_bias_match_their_rates(noise, bias, expected_error_rate):
    texts = [f"ok {index}" for index in range(70)] + [f"long and wrong {index}" for index in range(70)]
    pairs = derive_pairs([build_prompt("a", [1] * 70 + [0] * 70, texts)], SyntheticLabeler(4000, noise, bias))
    assert len(pairs) == 4000
    assert np.mean(["wrong" in pair["chosen"] for pair in pairs]) == pytest.approx(
        expected_error_rate, abs=0.03
    )


def test_training_selection_is_independent_of_grades():
    def select_ids(grades):
        pool = Pool("p", tuple(build_prompt(str(index), grades(index)) for index in range(40)))
        return [prompt.id for prompt in select_training_prompts(pool, 0.25, seed=0)]

    assert len(select_ids(lambda index: [0, 1])) == 10
    assert select_ids(lambda index: [0, index % 2]) == select_ids(lambda index: [0, 1])


def test_prompts_marked_train_are_selected_by_default():
    pool = Pool("p", (build_prompt("a", [0, 1]), build_prompt("b", [0, 1], split="train")))
    assert [prompt.id for prompt in select_training_prompts(pool, None, seed=0)] == ["b"]


def test_pool_with_constant_grades_is_rejected():
    with pytest.raises(InputError, match="no pairs"):
        derive_pairs([build_prompt("a", [0, 0]), build_prompt("b", [1])], SyntheticLabeler())


def test_word_problems_are_correct_and_distinct():
    operations = {"more|Tuesday": operator.add, "gives|loses": operator.sub, "boxes|days": operator.mul}
    calculations = set()
    for task in generate_word_problems(500, seed=3):
        (operation,) = (
            function for pattern, function in operations.items() if re.search(pattern, task["prompt"])
        )
        numbers = [int(number) for number in re.findall(r"\d+", task["prompt"])]
        assert operation(*numbers) == int(task["answer"]) not in numbers
        calculations.add((operation, *sorted(numbers)))
    assert len(calculations) == 500
    assert generate_word_problems(500, seed=3)[:20] == generate_word_problems(20, seed=3)
