import gzip
import json
import random
from collections import Counter

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from probeshift.data.preferences import PreferencePair
from probeshift.errors import InputError
from probeshift.models.model_spec import ModelSpec
from probeshift.serving import head_fitting
from probeshift.serving.config import HeadParameters, HeadSettings
from probeshift.serving.head_fitting import fit_linear_head, fit_sharded_head
from probeshift.serving.head_training import HeadTrainingConfig, train_private_head, train_public_head
from probeshift.serving.heads import (
    HeadMetadata,
    HeadScorer,
    RewardHead,
    format_prompt_and_reply,
    load_private_head,
    load_public_head,
    normalize_features,
)
from probeshift.serving.sensitivity import (
    compute_proven_sensitivity,
    compute_public_bound,
    compute_raw_sensitivity,
    round_up_significant_digits,
)
from probeshift.serving.state import PopulationDeclaration, PrivateState
from tests.models.tiny_models import save_tiny_model
from tests.serving.releases import PIN
lazy from probeshift import activations

REFERENCE = [("public", "abc"[n % 3] * n + "cab"[n % 2 :]) for n in range(20)]


def sample_unit_vectors(rng, rows, width=5):
    return normalize_features(rng.standard_normal((rows, width)), 0, 1)


def fit_head(chosen, rejected, unit_ids, settings):
    if settings.shards:
        kind = {"kind": "shards"}
        weights, offsets = fit_sharded_head(
            chosen, rejected, [str(unit_id).encode() for unit_id in unit_ids], settings
        )
    else:
        kind = {"kind": "linear", "units": len(set(unit_ids))}
        weights, offsets = fit_linear_head(chosen, rejected, unit_ids, settings)[None], np.zeros(1)
    public = {"unit": "person", "encoder": "", "revision": "", "dtype": "float32", "reference": ""}
    parameters = HeadParameters(**settings.model_dump(), **kind, **public)
    return RewardHead(HeadMetadata(parameters=parameters, pin=PIN), np.zeros(1), np.ones(1), weights, offsets)


def compute_sensitivity_ratio(first_head, second_head, relation, test_features, reward_max=1.0, bound=None):
    """Return the maximum reward change divided by Delta, over `test_features` and the worst-case features."""
    assert first_head.parameters == second_head.parameters
    weight_change = first_head.weights - second_head.weights
    test_features = np.concatenate(
        [test_features, normalize_features(weight_change, 0, 1), normalize_features(-weight_change, 0, 1)]
    )
    max_reward_change = np.abs(
        first_head.compute_rewards(test_features, reward_max, bound)
        - second_head.compute_rewards(test_features, reward_max, bound)
    ).max()
    return max_reward_change / compute_proven_sensitivity(first_head.parameters, relation, reward_max, bound)


def test_linear_head_matches_scikit_learn_on_clipped_differences():
    rng = np.random.RandomState(0)
    chosen, rejected = sample_unit_vectors(rng, 60), sample_unit_vectors(rng, 60)
    unit_ids = rng.randint(0, 15, 60).tolist()
    weights = fit_linear_head(chosen, rejected, unit_ids, HeadSettings(clip=1.2, ridge=0.03))
    clipped = np.array([row * min(1, 1.2 / np.linalg.norm(row)) for row in chosen - rejected])
    sample_weights = [1 / unit_ids.count(unit_id) for unit_id in unit_ids]
    reference_model = LogisticRegression(alpha=2 * len(set(unit_ids)) * 0.03, fit_intercept=False, tol=1e-12)
    reference_model.fit(
        np.concatenate([clipped, -clipped]), [1] * 60 + [0] * 60, sample_weight=sample_weights * 2
    )
    assert weights == pytest.approx(reference_model.coef_[0], abs=1e-6)


def test_unconverged_head_raises(monkeypatch):
    solve, rng = head_fitting.fit_logistic, np.random.RandomState(0)
    monkeypatch.setattr(
        head_fitting, "fit_logistic", lambda *args, **kwargs: solve(*args, **kwargs | {"tolerance": 1e-2})
    )
    with pytest.raises(InputError, match="sensitivity proof requires"):
        fit_linear_head(sample_unit_vectors(rng, 30), sample_unit_vectors(rng, 30), range(30), HeadSettings())


def test_linear_head_change_is_within_sensitivity():
    rng, ratios = np.random.RandomState(1), []
    for case in range(60):
        rows = rng.randint(1, 80)
        settings = HeadSettings(ridge=10 ** rng.uniform(-4, 1), clip=rng.uniform(0.05, 2))
        chosen, rejected = sample_unit_vectors(rng, rows), sample_unit_vectors(rng, rows)
        unit_ids = list(range(1, rows + 1)) if case % 2 else rng.randint(1, 20, rows).tolist()
        # The replaced unit has a maximal difference along an otherwise unused axis, with opposite signs.
        chosen[:, 0] = rejected[:, 0] = 0
        heads = []
        for direction, pairs in [(np.eye(5)[:1], 1), (-np.eye(5)[:1], 1 if case % 2 else 200)]:
            added_features = direction.repeat(pairs, 0)
            data = np.concatenate([chosen, added_features]), np.concatenate([rejected, -added_features])
            heads.append(fit_head(*data, unit_ids + [0] * pairs, settings))
        bound = [None, 10 ** rng.uniform(-2, 1)][case % 3 == 0]
        ratios.append(
            compute_sensitivity_ratio(
                *heads, "replace", sample_unit_vectors(rng, 20), rng.choice([1, 5]), bound
            )
        )
        assert np.linalg.norm(heads[0].weights - heads[1].weights) <= compute_raw_sensitivity(
            heads[0].parameters
        )
        assert np.linalg.norm(heads[0].weights) <= compute_public_bound(heads[0].parameters)
    assert 0.45 < max(ratios) <= 1


def test_public_bound_is_tight():
    axis = np.eye(5)[:1].repeat(400, 0)
    head = fit_head(axis, -axis, range(400), HeadSettings(ridge=0.17, clip=1))
    assert np.linalg.norm(head.weights) == pytest.approx(compute_public_bound(head.parameters), rel=1e-3)


def test_one_unit_changes_at_most_one_shard():
    rng, added, replaced = np.random.RandomState(2), [], []
    for case in range(25):
        settings, rows = HeadSettings(shards=rng.randint(2, 7)), rng.randint(1, 25)
        chosen, rejected, unit_ids = (
            sample_unit_vectors(rng, rows),
            sample_unit_vectors(rng, rows),
            rng.randint(0, 12, rows),
        )
        without = fit_head(chosen, rejected, unit_ids, settings)
        neighbor_heads = []
        for name, added_chosen, added_rejected in [("one", rejected, chosen), ("other", chosen, -chosen)]:
            # The added unit comes first, and either reverses or exaggerates all other preferences.
            data = np.concatenate([added_chosen, chosen]), np.concatenate([added_rejected, rejected])
            neighbor_heads.append(fit_head(*data, [f"{name}{case}"] * rows + list(unit_ids), settings))
            assert (neighbor_heads[-1].weights != without.weights).any(1).sum() == 1
        test_features = sample_unit_vectors(rng, 200)
        added.append(compute_sensitivity_ratio(without, neighbor_heads[0], "add_remove", test_features, 3.0))
        replaced.append(compute_sensitivity_ratio(*neighbor_heads, "replace", test_features, 3.0))
    assert 0.8 < max(added) <= 1 + 1e-12
    assert 0.5 < max(replaced) <= 1 + 1e-12


def test_empty_or_degenerate_shard_scores_one_half():
    same = sample_unit_vectors(np.random.RandomState(0), 1)
    assert fit_head(same, same, [0], HeadSettings(shards=4)).compute_rewards(same, 3.0) == [1.5]


def test_proven_sensitivity_matches_reference_values():
    axis = np.eye(5)[:1].repeat(1000, 0)
    linear = fit_head(axis, -axis, range(1000), HeadSettings(ridge=0.1, clip=2)).parameters
    assert compute_raw_sensitivity(linear) == pytest.approx(0.04 + 2e-8, rel=1e-12)
    assert compute_proven_sensitivity(linear, "replace", 2.0) == pytest.approx(0.04 / 2.785**0.5, rel=1e-6)
    assert compute_proven_sensitivity(linear, "replace", 2.0, bound=0.001) == 2
    with pytest.raises(InputError, match="proves nothing"):
        compute_proven_sensitivity(linear, "add_remove")
    assert [round_up_significant_digits(value) for value in (0.1, 1 / 3, 0.07, 0.99901, 1.0)] == [
        0.1,
        0.334,
        0.07,
        1,
        1,
    ]


def test_long_prompt_is_truncated_before_the_reply():
    text = format_prompt_and_reply("語" * 5000 + "end", "reply", HeadSettings(max_tokens=100))
    assert text == "語" * 49 + "end\n\nreply"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return ModelSpec(str(save_tiny_model(tmp_path_factory.mktemp("encoder"), "gpt_neox")), "bfloat16")


def build_preferences(count=24, seed=0, people=None):
    """Return pairs whose chosen reply has more occurrences of the letter a."""
    rng = random.Random(seed)

    def sample_reply(letters):
        return "".join(rng.choices(letters, k=rng.randint(5, 25)))

    return [
        PreferencePair(
            f"q{seed}-{n}", sample_reply("aaabc"), sample_reply("abbcc"), f"p{n % people}" if people else None
        )
        for n in range(count)
    ]


def train_and_load_head(pairs, model, state_directory, **settings):
    state = PrivateState(state_directory)
    training = HeadTrainingConfig(
        model, HeadSettings(**settings), None if pairs[0].annotator else "pair", REFERENCE
    )
    population = PopulationDeclaration(*(dataset.id for dataset in state.list_datasets()))
    return load_private_head(train_private_head(pairs, training, state, population), state)


@pytest.mark.parametrize("people", [None, 9])
def test_one_unit_leaves_other_shards_bit_identical_in_bfloat16(model, tmp_path, people):
    pairs = build_preferences(people=people)
    extra = PreferencePair(pairs[0].prompt, pairs[0].rejected + "b" * 60, "", "new" if people else None)
    first_head, second_head = (
        train_and_load_head(data, model, tmp_path, shards=5) for data in (pairs, [extra, *pairs])
    )
    assert first_head.metadata == second_head.metadata  # The public parameters are identical.
    assert first_head.parameters.unit == ("person" if people else "pair")
    assert (
        (first_head.weights != second_head.weights).any(1) | (first_head.offsets != second_head.offsets)
    ).sum() == 1


def test_annotator_with_many_pairs_counts_as_one_unit(model, tmp_path):
    pairs = build_preferences(people=8)
    flipped = [
        PreferencePair("q", pair.rejected, pair.chosen, "p0") for pair in build_preferences(60, seed=1)
    ]
    others = [pair for pair in pairs if pair.annotator != "p0"]
    first_head, second_head = (
        train_and_load_head(data, model, tmp_path, ridge=1.0) for data in (pairs, flipped + others)
    )
    assert first_head.metadata == second_head.metadata
    assert 0.1 < compute_sensitivity_ratio(first_head, second_head, "replace", np.zeros((1, 32))) <= 1


def test_public_head_learns_is_relocatable_and_records_its_prompts(tmp_path, monkeypatch):
    monkeypatch.chdir(save_tiny_model(tmp_path / "old" / "model", "gpt_neox").parent)
    training = HeadTrainingConfig(ModelSpec("model", "float32"), reference_replies=REFERENCE)
    trained = train_public_head(build_preferences(80), training, tmp_path / "old" / "head.safetensors")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old").rename(tmp_path / "new")
    assert str(tmp_path).encode() not in (tmp_path / "new" / "head.safetensors").read_bytes()
    head = load_public_head(tmp_path / "new" / "head.safetensors")
    features = HeadScorer(head).compute_features(
        [(pair.prompt, reply) for pair in build_preferences(50, seed=1) for reply in pair[1:3]]
    )
    scores = head.compute_raw_scores(features)
    assert np.linalg.norm(features, axis=1) == pytest.approx(1)
    assert (scores == trained.compute_raw_scores(features)).all()
    assert (scores[0::2] > scores[1::2]).mean() > 0.8
    assert [head.was_trained_on(prompt) for prompt in (" q0-3\n", "q1-3")] == [True, False]


@pytest.fixture
def train_and_get_data_id(model, tmp_path):
    def train(pairs, data_id=None, *, is_new=False, unit="pair"):
        state, training = (
            PrivateState(tmp_path),
            HeadTrainingConfig(model, unit=unit, reference_replies=REFERENCE),
        )
        release = train_private_head(pairs, training, state, PopulationDeclaration(data_id, is_new))
        assert release.data_id is None
        return state.open_release_dataset(release).id

    return train


def test_population_is_declared_and_never_inferred(train_and_get_data_id):
    first, second, third = (build_preferences(3, seed) for seed in range(3))
    existing_id, messages = train_and_get_data_id(first), []
    for pairs in (first, second):
        with pytest.raises(InputError, match=r"--data-id ID.*--new-data") as error:
            train_and_get_data_id(pairs)
        messages.append(str(error.value))
    assert messages[0] == messages[1]
    assert (
        train_and_get_data_id(second, existing_id) == existing_id != train_and_get_data_id(third, is_new=True)
    )
    for pairs in (first + third, third):
        with pytest.raises(InputError, match="separate budgets"):
            train_and_get_data_id(pairs, existing_id)
    with pytest.raises(InputError, match="holds no data"):
        train_and_get_data_id(first, "..")


def test_new_data_is_rejected_on_a_shared_pair_annotator_or_long_replies(train_and_get_data_id):
    pairs = [
        *build_preferences(3, people=3),
        PreferencePair("Why?", "abc " * 10, "cab " * 10, "p0"),
        PreferencePair("Is it hot?", "yes", "no", "p0"),
    ]
    existing_id = train_and_get_data_id(pairs, unit="person")
    for pair, unit in [
        (PreferencePair(pairs[0].prompt.upper(), pairs[0].rejected + " ", pairs[0].chosen), "pair"),
        (PreferencePair("Other", "a", "b", "P1"), "person"),
        (pairs[3]._replace(prompt="User: Why?"), "pair"),
    ]:
        with pytest.raises(InputError, match=f"--data-id {existing_id}"):
            train_and_get_data_id([pair], is_new=True, unit=unit)
    for pair, unit in [
        (PreferencePair("Other", "a", "b", "p1"), "pair"),
        (PreferencePair("Is it far?", "yes", "no", "other"), "person"),
    ]:
        assert train_and_get_data_id([pair], is_new=True, unit=unit) != existing_id


def test_file_keeps_its_budget_when_a_later_reader_changes_its_pairs(train_and_get_data_id, model, tmp_path):
    earlier_pair = PreferencePair("Is it hot?", "yes", "no")
    existing_id = train_and_get_data_id([earlier_pair])
    training = HeadTrainingConfig(
        model, unit="pair", reference_replies=REFERENCE, earlier_pairs=[earlier_pair]
    )
    pairs = [earlier_pair._replace(prompt="Is it hot?\n\nTea")]
    with pytest.raises(InputError, match=f"--data-id {existing_id}"):
        train_private_head(pairs, training, PrivateState(tmp_path), PopulationDeclaration(None, True))


@pytest.mark.parametrize("settings", [{}, {"shards": 5}])
def test_annotator_ids_that_differ_in_case_or_spacing_are_one_person(model, tmp_path, settings):
    pairs = build_preferences(4)
    first_head, second_head = (
        train_and_load_head(
            [pair._replace(annotator=name) for pair, name in zip(pairs, names, strict=True)],
            model,
            tmp_path,
            **settings,
        )
        for names in (["ann@", "Ann@", " ANN@", "bob@"], ["ann@", "ann@", "ann@", "bob@"])
    )
    assert first_head.parameters.units == (None if settings else 2)
    assert (first_head.weights == second_head.weights).all()


def test_annotator_ids_and_pairs_that_differ_in_unicode_form_are_equal(model, tmp_path):
    names = ["jos\u00e9", "jose\u0301", "\ufeffjos\u00e9\u200b", "\uff2aOS\u00c9"]
    pairs = [pair._replace(annotator=name) for pair, name in zip(build_preferences(4), names, strict=True)]
    assert train_and_load_head(pairs, model, tmp_path / "all").parameters.units == 1
    train_and_load_head([PreferencePair("cafe\u0301?", "a", "b", names[1])], model, tmp_path)
    training = HeadTrainingConfig(model, reference_replies=REFERENCE)
    for pair in (pairs[0], PreferencePair("caf\u00e9?", "a", "b", "bob")):
        with pytest.raises(InputError, match="separate budgets"):
            train_private_head([pair], training, PrivateState(tmp_path), PopulationDeclaration(None, True))


def test_unsafe_training_raises_and_writes_nothing(model, tmp_path):
    pairs = build_preferences(3)
    (tmp_path / "repository" / ".git").mkdir(parents=True)
    for training, state_directory, message in [
        (
            HeadTrainingConfig(model, unit="pair"),
            tmp_path / "repository" / "state",
            "inside the git repository",
        ),
        (HeadTrainingConfig(model, unit="person"), tmp_path / "state", "names its annotator"),
        (
            HeadTrainingConfig(model, unit="pair", reference_replies=[*REFERENCE, pairs[1][:2]]),
            tmp_path / "state",
            "must be public",
        ),
        (
            HeadTrainingConfig(model, unit="pair", reference_replies=[*REFERENCE, ("Q0-1 ", "sampled")]),
            tmp_path / "state",
            "must be public",
        ),
    ]:
        with pytest.raises(InputError, match=message):
            train_private_head(pairs, training, PrivateState(state_directory))
        assert not state_directory.exists()


@pytest.mark.slow
def test_real_annotator_changes_are_within_sensitivity(public_data):
    with gzip.open(public_data / "alignment" / "prefs_ukp_convincing.jsonl.gz") as lines:
        votes = [json.loads(line) for line in lines]
    texts = [
        format_prompt_and_reply(vote["prompt"], vote[side], HeadSettings())
        for vote in votes
        for side in ("chosen", "rejected")
    ]
    raw = activations("EleutherAI/pythia-70m", texts, max_tokens=1024)
    public = activations("EleutherAI/pythia-70m", [f"{n} is a number, and so is {n * n}." for n in range(64)])
    features = normalize_features(raw, public.mean(0), public.std(0))
    chosen, rejected, people = (
        features[0::2],
        features[1::2],
        np.array([str(vote["annotator"]) for vote in votes]),
    )
    ranked = [person for person, _ in Counter(people).most_common()]
    test_features = np.unique(features[::7], axis=0)

    for settings in (HeadSettings(), HeadSettings(shards=20)):
        full_head, max_ratios = fit_head(chosen, rejected, people, settings), {}
        opposite_features = -normalize_features(full_head.weights.mean(0, keepdims=True), 0, 1).repeat(
            2000, 0
        )
        for person in (ranked[0], ranked[len(ranked) // 2]):
            is_person, is_other = people == person, people != person
            replacements = {
                "flipped": (rejected[is_person], chosen[is_person]),
                "opposite": (opposite_features, -opposite_features),
            }
            if settings.shards:
                replacements["removed"] = (chosen[:0], chosen[:0])
            for name, (added_chosen, added_rejected) in replacements.items():
                data = (
                    np.concatenate([chosen[is_other], added_chosen]),
                    np.concatenate([rejected[is_other], added_rejected]),
                )
                other = fit_head(*data, [*people[is_other], *["replacement"] * len(added_chosen)], settings)
                ratio = compute_sensitivity_ratio(
                    full_head, other, "add_remove" if name == "removed" else "replace", test_features
                )
                max_ratios[name] = max(max_ratios.get(name, 0), round(float(ratio), 3))
                assert 0 < ratio <= 1 + 1e-12
        print(
            full_head.parameters.kind, compute_proven_sensitivity(full_head.parameters, "replace"), max_ratios
        )
