"""A study with two concepts in one CSV file per domain, and custom hypotheses."""

import csv
import json
import random

from tests.studies import commit_all, run_cli

DOMAIN_FILES = {"truth": ("cities", "drugs", "companies"), "sentiment": ("movies", "tweets")}
SETTINGS = {
    "benchmark.activations.layers": [1, 2],
    "benchmark.activations.pooling": ["mean", "last"],
    "benchmark.activations.dtype": "float32",
    "benchmark.estimators": ["mass_mean"],
    "benchmark.seeds": 2,
    "benchmark.protocol.rotation_splits": 2,
    "benchmark.predictors.raptor_fits": 3,
    "benchmark.predictors.sip_halves": 2,
    "benchmark.predictors.augmentation_rows": 20,
}
CUSTOM_HYPOTHESES = """
[[hypotheses.custom]]
id = "T1"
title = "The truth probe transfers to drug claims"
metric = "ood_auroc"
where = { concept = "truth", shift = "domain:drugs", layer = "selected", pooling = "mean" }
direction = "greater"
threshold = 0.6

[[hypotheses.custom]]
id = "T2"
title = "The last token transfers 10 points better than the mean"
metric = "ood_accuracy"
where = { concept = "truth", shift = "domain", layer = 2, pooling = "last" }
minus = { pooling = "mean" }
direction = "greater"
threshold = 0.1

[[hypotheses.custom]]
id = "S1"
title = "The sentiment probe loses little"
metric = "accuracy_drop"
where = { concept = "sentiment", layer = 1, pooling = "last" }
direction = "less"
threshold = 0.5
"""


def write_domain_files(directory, domain_files=DOMAIN_FILES, row_count=80):
    """The label sets one letter's frequency, less so in later domains. A final period hides it from `last`."""
    for concept, domains in domain_files.items():
        for domain_index, domain in enumerate(domains):
            rng = random.Random(domain)
            with (directory / f"{domain}.csv").open("w", newline="") as file:
                writer = csv.writer(file)
                writer.writerow(["text", "label"])
                for index in range(row_count):
                    label, cue = [("no", "a"), ("yes", "b")][index % 2]
                    strength = 0.5 - 0.12 * domain_index
                    letters = [cue if rng.random() < strength else rng.choice("cdefghij") for _ in range(16)]
                    ending = "." if concept == "truth" else "".join(rng.choices("klmnopqrstuvw", k=40))
                    writer.writerow(["".join(letters) + ending, label])


def create_domain_study(directory, name="paper", hypotheses=CUSTOM_HYPOTHESES):
    """Write the draft `name` in a repository that has the domain files and the model directory model/."""
    sources = [
        f"--concepts={concept}{f':{domain}' if index else ''}={domain}.csv"
        for concept, domains in DOMAIN_FILES.items()
        for index, domain in enumerate(domains)
    ]
    settings = [f"--set={key}={json.dumps(value)}" for key, value in SETTINGS.items()]
    run_cli(directory, "new", name, "--only", "benchmark", "--model", "model", *sources, *settings)
    draft_file = directory / "prereg" / name / "draft.toml"
    draft_file.write_text(draft_file.read_text() + hypotheses)
    commit_all(directory)
    return draft_file
