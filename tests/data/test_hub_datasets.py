"""Class names and pinned revisions of Hugging Face datasets, without network access."""

import shutil
from pathlib import Path

import datasets
import huggingface_hub.constants
import pytest

from probeshift.data.concepts import read_concepts, read_merged_concepts
from probeshift.data.locations import DataLocations
from probeshift.data.sources import ConceptSource
from probeshift.errors import InputError

FEATURES = datasets.Features(
    {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["neg", "pos"])}
)


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "cache"


def save_dataset(directory, texts, labels):
    dataset = datasets.Dataset.from_dict({"text": texts, "label": labels}, FEATURES)
    dataset.to_parquet(directory / "reviews" / "train.parquet")
    return directory / "reviews"


@pytest.mark.parametrize("path", ["reviews", "reviews/train.parquet"])
def test_class_names_replace_indices_and_unlabeled_rows_are_dropped(tmp_path, path):
    save_dataset(tmp_path, ["bad", "unknown", "good"], [0, -1, 1])
    source, locations = ConceptSource(path=path), DataLocations(tmp_path)
    (concept,) = read_concepts(source, locations)
    assert ([row[:2] for row in concept.rows], concept.dropped_row_count) == (
        [("bad", "neg"), ("good", "pos")],
        1,
    )
    assert read_merged_concepts([source], locations, reader_version=1)[0].classes == ["-1", "0", "1"]


def test_split_without_labels_is_rejected(tmp_path):
    save_dataset(tmp_path, ["a", "b"], [-1, -1])
    with pytest.raises(InputError, match="choose a split that has labels"):
        read_concepts(ConceptSource(path="reviews/train.parquet"), DataLocations(tmp_path))


def test_offline_read_uses_the_pinned_commit(tmp_path, cache_directory):
    for digit in "12":
        directory = save_dataset(tmp_path / digit, [f"bad {digit}", f"good {digit}"], [0, 1])
        builder = datasets.load_dataset_builder(str(directory), cache_dir=str(tmp_path / digit / "cache"))
        builder.download_and_prepare()
        shutil.copytree(
            Path(builder.cache_dir), cache_directory / "owner___reviews/default/0.0.0" / (digit * 40)
        )

    def read_first_text(digit):
        source = ConceptSource(path="hf:owner/reviews", revision=digit * 40)
        return read_concepts(source, DataLocations(tmp_path))[0].rows[0].text

    assert [read_first_text("1"), read_first_text("2")] == ["bad 1", "bad 2"]
    with pytest.raises(InputError, match=r"revision 3333.* is not cached"):
        read_first_text("3")
