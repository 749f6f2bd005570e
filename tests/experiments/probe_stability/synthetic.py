"""Concepts with synthetic activations and a known rotation."""

import numpy as np

from probeshift.data.concept import Concept, ConceptRow
from probeshift.experiments.probe_stability.augmentation import augment_text
from probeshift.experiments.probe_stability.seed_split import load_concept_activations
from probeshift.experiments.probe_stability.unit_inputs import build_extraction_layout
from probeshift.experiments.probe_stability.work_unit import list_required_texts, measure_concept
from probeshift.plan.schema import Draft


def build_draft(estimators=("logistic",), seeds=2, seed=0, **sections):
    benchmark = {
        "models": ["m"],
        "data": [{"path": "c.jsonl"}],
        "estimators": list(estimators),
        "seeds": seeds,
    }
    return Draft.model_validate({"seed": seed, "benchmark": benchmark | sections})


class SyntheticConcept:
    """Class means plus correlated noise. Each shift rotates the means by a given 1 - cosine.

    The dominant noise directions are orthogonal to the means, so the optimal probe is the mean difference. A
    rewrite has half of its noise variance in common with its source, and an augmented text is a small
    perturbation of its source. `seed` determines the distribution, and `sample_seed` the rows drawn from it.
    """

    def __init__(
        self,
        item_count=100,
        width=32,
        class_count=2,
        separation=3.0,
        shifts=None,
        natural=False,
        seed=0,
        sample_seed=0,
    ):
        self.random_state = random_state = np.random.RandomState(seed)
        self.width, self.vectors = width, {}
        axes = np.linalg.qr(random_state.randn(width, 2 * class_count + 4))[0].T
        means, orthogonal_means, nuisance_axes = np.split(axes, [class_count, 2 * class_count])

        random_state.seed([seed, sample_seed])

        def draw_noise():
            return (
                random_state.randn(item_count, width)
                + random_state.randn(item_count, 4) @ nuisance_axes * np.sqrt(width) / 3
            )

        labels, item_noise, rows = np.arange(item_count) % class_count, draw_noise(), []
        for shift, rotation in {"none": 0.0, **({"paraphrase": 0.3} if shifts is None else shifts)}.items():
            rotated_means = (1 - rotation) * means + np.sqrt(1 - (1 - rotation) ** 2) * orthogonal_means
            row_noise = draw_noise() if natural else (item_noise + draw_noise()) / np.sqrt(2)
            for index, vector in enumerate(separation / np.sqrt(2) * rotated_means[labels] + row_noise + 2):
                text, item = f"Some words of {shift} number {index}.", None if natural else str(index)
                rows.append(ConceptRow(text, f"c{labels[index]}", shift, item, item or text))
                self.vectors[text] = vector
        self.concept = Concept(f"world{seed}", tuple(rows))

    def generate_activations(self, plan, concept=None):
        concept = concept or self.concept
        for row in concept.rows:
            if row.shift == "none":
                for kind in plan.benchmark.predictors.augmentations:
                    perturbed = self.vectors[row.text] + 0.3 * self.random_state.randn(self.width)
                    self.vectors.setdefault(augment_text(row.text, kind, plan.seed), perturbed)
        texts = list_required_texts(concept, plan)
        values = [self.vectors.setdefault(text, 3 + self.random_state.randn(self.width)) for text in texts]
        return texts, np.array(values, dtype=np.float32)

    def build_unit(self, plan, concept=None, too_long=()):
        texts, values = self.generate_activations(plan, concept)
        return load_concept_activations(
            build_extraction_layout(concept or self.concept, plan),
            values,
            np.isin(texts, too_long),
            "m",
            "cpu",
        )

    def measure_unit(self, plan, concept=None, too_long=(), model="m"):
        texts, values = self.generate_activations(plan, concept)
        return measure_concept(concept or self.concept, values, np.isin(texts, too_long), model, plan, "cpu")
