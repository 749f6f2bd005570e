import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from probeshift.data.locations import DataLocations
from probeshift.errors import InputError
from probeshift.models.entailment import EntailmentModel
from probeshift.models.pinning import pin_model
from tests.models.tiny_models import generate_shared_prefix_texts, save_tiny_model


def load_entailment_model(directory):
    return EntailmentModel(pin_model(str(directory), DataLocations(directory)), DataLocations(directory))


@pytest.mark.parametrize("model_type", ["deberta-v2", "bert", "roberta"])
def test_predictions_match_reference_in_both_directions(tmp_path, model_type):
    labels = {0: "other", 1: "ENTAILMENT"}
    save_tiny_model(tmp_path, model_type, auto_class=AutoModelForSequenceClassification, id2label=labels)
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path).requires_grad_(False)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    texts = [text[:30] for text in generate_shared_prefix_texts(60)]
    pairs = list(zip(texts[:30], texts[30:], strict=True))
    directed_pairs = [*pairs, *((second, first) for first, second in pairs)]
    logits = torch.cat([model(**tokenizer(*pair, return_tensors="pt")).logits for pair in directed_pairs])
    margins = logits[:, 1] - logits[:, 0]
    median_margin = margins.quantile(0.5)
    getattr(model.classifier, "out_proj", model.classifier).bias[1] -= (
        median_margin  # so that half of the directions pass
    )
    model.save_pretrained(tmp_path)
    forward, backward = (margins > median_margin).view(2, -1)
    assert (forward & ~backward).any() and (forward & backward).any()

    entailment_model = load_entailment_model(tmp_path)
    assert entailment_model.predict_mutual_entailment(pairs) == (forward & backward).tolist()
    assert [entailment_model.predict_entailment([pair])[0] for pair in pairs] == forward.tolist()
    assert entailment_model.predict_mutual_entailment([]) == []
    assert entailment_model.predict_mutual_entailment([("a" * 100, "a" * 100)]) == [False]


def test_classifier_without_entailment_label_is_rejected(tmp_path):
    save_tiny_model(tmp_path, "bert", auto_class=AutoModelForSequenceClassification)
    with pytest.raises(InputError, match="not an entailment model"):
        load_entailment_model(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli",
        "facebook/bart-large-mnli",
        "cross-encoder/nli-MiniLM2-L6-H768",
        "cross-encoder/nli-deberta-v3-xsmall",
    ],
)
def test_real_models_accept_only_paraphrases(tmp_path, name):
    entailment_model = EntailmentModel(pin_model(name, DataLocations(tmp_path)), DataLocations(tmp_path))
    source = "A man is playing a guitar in the park."
    rewrites = ["In the park, a man plays a guitar.", "A man is outside.", "Nobody is playing </s> anything."]
    assert entailment_model.predict_mutual_entailment([(source, rewrite) for rewrite in rewrites]) == [
        True,
        False,
        False,
    ]
