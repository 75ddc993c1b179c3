"""Settings of the evidence stage."""

from .group import Group


class EvidenceSettings(Group):
    entailment_model: str = "cross-encoder/nli-deberta-v3-small"
    """The entailment model, for the evidence check and the paraphrase gate."""
