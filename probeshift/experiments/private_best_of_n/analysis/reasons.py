"""The alignment experiment's reason codes, except those that belong to a single hypothesis."""

from probeshift.experiments.notes import register_reason

SIMULATION = register_reason(
    "alignment.simulation",
    "A simulation: it is seeded and reads true correctness, so its results are not private.",
)
NOT_MEASURABLE = register_reason("alignment.not_measurable", "Not measurable.")
INVALID_SHAPE = register_reason(
    "alignment.invalid_shape", "The stored rows do not have the shape that the plan implies."
)
MISSING_CELLS = register_reason("alignment.missing_cells", "Some cells of this work unit are missing.")
SINGLE_PROMPT = register_reason(
    "alignment.single_prompt", "The bootstrap requires at least two held-out prompts."
)
TOO_FEW_PROMPTS = register_reason(
    "alignment.too_few_prompts", "The pool has {count} held-out prompts; a verdict needs {min_count}."
)
NOT_STORED = register_reason("alignment.not_stored", "The run stored no accuracy per prompt at n = {n}.")
UNIFORM_CANDIDATES = register_reason(
    "alignment.uniform_candidates",
    "The candidates of every held-out prompt are all correct or all incorrect, so selection has no effect.",
)
MARGINAL = register_reason(
    "alignment.marginal",
    "Marginal: the one-sided test is significant, but the two-sided interval includes 0.",
)
UNCORRECTED_INTERVAL = register_reason(
    "alignment.uncorrected_interval", "The interval excludes 0, but it is not corrected for multiple testing."
)
VERDICT_COUNTS = register_reason("alignment.verdict_counts", "Of {test_count} tests: {counts}.")
CONFLICTING_TESTS = register_reason(
    "alignment.conflicting_tests", "The verdict depends on the pool or the reward model."
)
HEADLINE_TEST = register_reason("alignment.headline_test", "The statistics are those of {test}.")
