import random

import pytest

from probeshift.models.optimizations.prefix_tree import build_tree_batches

TOKEN_BUDGET = 200
MAX_LENGTH = 30


def generate_sequences(seed, prefix_length):
    rng = random.Random(seed)
    suffixes = (
        rng.choices(range(50), k=rng.randint(1, MAX_LENGTH - prefix_length))
        for _ in range(rng.randint(1, 300))
    )
    return [[0] * prefix_length + suffix for suffix in suffixes]


def count_nodes(sequences):
    return len({tuple(sequence[:end]) for sequence in sequences for end in range(1, len(sequence) + 1)})


@pytest.mark.parametrize("prefix_length", [0, 10, 28])
def test_batches_partition_sequences_near_token_budget(prefix_length):
    for seed in range(30):
        sequences = generate_sequences(seed, prefix_length)
        batches = [
            [sequences[index] for index in batch] for batch in build_tree_batches(sequences, TOKEN_BUDGET)
        ]
        assert [sequence for batch in batches for sequence in batch] == sorted(sequences)
        assert len(batches) == 1 or len(batches) % 2 == 0
        assert max(map(count_nodes, batches)) <= 1.5 * TOKEN_BUDGET + 2 * MAX_LENGTH
        assert max(sum(map(len, batch)) for batch in batches) <= 4 * (1.5 * TOKEN_BUDGET + MAX_LENGTH)


def test_batch_sizes_differ_by_at_most_two_sequences():
    for seed in range(30):
        sequences = generate_sequences(seed, 0)
        sizes = [
            count_nodes([sequences[index] for index in batch])
            for batch in build_tree_batches(sequences, TOKEN_BUDGET)
        ]
        assert max(sizes) - min(sizes) <= 2 * MAX_LENGTH


def test_oversized_sequences_get_separate_nonempty_batches():
    assert build_tree_batches([[2] * 900, [1] * 900], TOKEN_BUDGET) == [[1], [0]]
    assert build_tree_batches([], TOKEN_BUDGET) == []
