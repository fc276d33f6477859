"""The trivial baselines in words: the best that can be done without looking at the inputs."""

RULES = {
    "classes": "always giving each client's commonest class",
    "multi-label": "always giving each client's commoner answer for each label",
    "regression": "always giving each client's mean",
    "survival": "giving every sample the same risk",
}
"""Of the constant that stands beside the personal models, by objective."""
SHARED_RULES = {
    name: rule.replace("each client's", "the federation's") for name, rule in RULES.items()
}
"""Of the constant that stands beside the global model."""
