"""The proxy's own settings."""

from pydantic import BaseModel, ConfigDict, Field, SecretStr

from ..engine.stages import EvidenceMode, RepromptMode
from ..engine.verdict import Action


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    upstream: str | None = None
    """The backend's URL, with or without /v1."""
    upstream_key: SecretStr | None = None
    """The backend's API key."""
    reprompt: RepromptMode | None = None
    """When to reprompt."""
    evidence: EvidenceMode | None = None
    """When to check answers against evidence."""
    action: Action = "flag"
    """What to do with a flagged answer."""
    detector: str = "default"
    """A shipped detector's name, or a detector file."""
    threshold: float | None = Field(default=None, ge=0, le=1)
    """Flag scores from this value up, in place of the detector's own threshold."""
    store: str | None = None
    """Where verdicts and feedback are kept."""
