"""Text that belongs to no concept, for the `pstat` predictor.

The list is model-written and fixed, since another concept's rows would leak held-out data into dev. The
entries are fragments, because a sentence has a tense, a voice and a truth value.
"""

from collections.abc import Sequence

from probeshift.data.messages import Message
from probeshift.models.cache import ModelInput

_OFF_CONCEPT_PROMPT = Message("user", "Write one sentence.")

OFF_CONCEPT_TEXTS = (
    "Table of contents, list of figures, appendix B",
    "Aisle 14, shelf 3, bin 27",
    "Flour, salt, water, two tablespoons of oil",
    "Monday to Friday, 9:00 to 17:30",
    "Page 212 of 480",
    "Dimensions: 40 cm by 25 cm by 12 cm",
    "Red, orange, yellow, green, blue, indigo, violet",
    "Volume 7, number 2, spring issue",
    "North entrance, second floor, room 218",
    "Cotton 80%, polyester 20%",
    "A, B, C, D, E, F, G",
    "Platform 6, coach D, seat 41",
    "Serial number 5583-KT-0192",
    "Hydrogen, helium, lithium, beryllium, boron",
    "Figure 3: cross-section of the lower bracket",
    "Name, date, signature",
    "One, two, three, five, eight, thirteen",
    "Sizes small, medium and large",
    "Latitude 41.2 north, longitude 12.7 east",
    "Eight screws, four washers, one hex key",
    "Chapter eleven, section four, paragraph two",
    "Violin, viola, cello, double bass",
    "Scale 1:25,000, contour interval 10 metres",
    "January, April, July, October",
    "Model 300 series, grey, with wall mount",
    "Row 5, column C, sheet 2",
    "Circle, triangle, square, pentagon, hexagon",
    "Net weight 450 g",
    "Index of place names and glossary of terms",
    "Oak, birch, maple and pine, in planks of two metres",
    "Input 230 V, 50 Hz; output 12 V",
    "Left margin, right margin, header, footer",
)


def list_off_concept_inputs(concept_inputs: Sequence[ModelInput]) -> list[ModelInput]:
    """Return the off-concept texts, as an assistant's replies if `concept_inputs` has a conversation."""
    if all(isinstance(value, str) for value in concept_inputs):
        return list(OFF_CONCEPT_TEXTS)
    return [(_OFF_CONCEPT_PROMPT, Message("assistant", text)) for text in OFF_CONCEPT_TEXTS]
