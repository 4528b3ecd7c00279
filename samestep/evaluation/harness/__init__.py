"""Tasks of lm-evaluation-harness. It writes the prompts and judges the answers, which a `Scorer` gives."""

from samestep.evaluation.harness.scoring import Harness, HarnessScores

__all__ = ["Harness", "HarnessScores"]
