"""Metrics of held-out samples."""

Metrics = dict[str, float | None]
"""Values by name. One that is not defined on the samples is `None`."""

MAX_RANKED = 20
"""With more classes than this, AUC is measured within clients only."""

RECALL = "recall_"
"""Followed by a class's name, it names that class's recall."""
