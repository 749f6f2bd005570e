"""One-step arithmetic word problems, easy enough that a very small model sometimes solves them."""

from itertools import product

import numpy as np

from probeshift.errors import InputError
from probeshift.stats.seeds import derive_seed

_OWNERS = ("A baker", "A farmer", "A teacher", "A child", "A painter", "A sailor", "A student", "A gardener")
_OBJECTS = ("apples", "pencils", "coins", "books", "eggs", "stamps", "shells", "cards")
_TEMPLATES = {
    "+": (
        "{owner} has {a} {things} and gets {b} more. How many {things} are there now?",
        "{owner} finds {a} {things} on Monday and {b} on Tuesday. How many {things} is that in all?",
    ),
    "-": (
        "{owner} has {a} {things} and gives away {b}. How many {things} are left?",
        "{owner} has {a} {things} and loses {b}. How many {things} remain?",
    ),
    "*": (
        "{owner} has {a} boxes with {b} {things} in each. How many {things} is that in all?",
        "{owner} buys {a} {things} a day for {b} days. How many {things} is that in total?",
    ),
}


def _list_calculations() -> list[tuple[str, int, int, int]]:
    """List (operation, a, b, answer). No answer equals an operand, so copying a number is never correct."""
    operands = range(2, 21)
    calculations = [("+", a, b, a + b) for a, b in product(operands, operands) if a >= b]
    calculations += [("-", a, b, a - b) for a, b in product(range(4, 26), operands) if a > b and a != 2 * b]
    calculations += [("*", a, b, a * b) for a, b in product(range(2, 13), repeat=2) if a >= b]
    return calculations


def generate_word_problems(count: int, seed: int) -> list[dict[str, str]]:
    """Generate tasks with distinct calculations, so that training on some leaks no answer to the others.

    Args:
        count: The number of tasks. A smaller count returns a prefix of a larger one.
        seed: Determines the order and wording.

    Returns:
        Rows with `id`, `prompt` and `answer`.

    Raises:
        InputError: `count` exceeds the number of distinct calculations.
    """
    calculations = _list_calculations()
    if count > len(calculations):
        raise InputError(
            f"There are only {len(calculations)} distinct word problems.", "Reduce --count or --skip."
        )
    rng = np.random.RandomState(derive_seed(seed, "word problems"))
    problems = []
    for problem_number, index in enumerate(rng.permutation(len(calculations))[:count]):
        operation, a, b, answer = calculations[index]
        template, owner, objects = (
            rng.choice(choices) for choices in (_TEMPLATES[operation], _OWNERS, _OBJECTS)
        )
        prompt = template.format(owner=owner, things=objects, a=a, b=b)
        problems.append({"id": f"arithmetic-{problem_number:03}", "prompt": prompt, "answer": str(answer)})
    return problems
