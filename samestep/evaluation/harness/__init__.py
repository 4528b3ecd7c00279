"""Tasks of lm-evaluation-harness. It writes the prompts and judges the answers, which a `Scorer` gives."""
