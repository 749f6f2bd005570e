"""The base class of method 1's benchmark hypotheses."""

from probeshift.experiments.probe_stability.analysis.hypothesis import BaseBenchmarkHypothesis
lazy from probeshift.experiments.probe_stability.analysis.method_1.context import Method1Context

# A type alias is evaluated lazily, so subclassing does not import NumPy.
type _Context = Method1Context


class Method1Hypothesis(BaseBenchmarkHypothesis[_Context]):
    """A hypothesis whose verdict need not follow from its interval."""
