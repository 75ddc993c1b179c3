"""The proxy's own settings."""

from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, SecretStr, field_validator

from ..engine.policy import NOTICE, REPLACEMENT, Hold
from ..engine.stages import EvidenceMode, RepromptMode
from ..engine.verdict import Action

Probability = Annotated[float, Field(ge=0, le=1)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Count = Annotated[int, Field(gt=0)]

_MIB = 1024 * 1024
_CONFIG = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


class ModelSettings(BaseModel):
    """What may differ from model to model. What is left out follows the setting of the same name."""

    model_config = _CONFIG

    action: Action | None = None
    threshold: Probability | None = None
    detector: str | None = None
    fail_closed: bool | None = None
    hold: Hold | None = None
    notice: str | None = None
    replacement: str | None = None


class Settings(BaseModel):
    model_config = _CONFIG

    upstream: str | None = None
    """The backend's URL, with or without /v1. Without it, the embedded backend runs."""
    upstream_key: SecretStr | None = None
    """The backend's API key. Without it, each client's own key is passed through."""
    timeout: Seconds = 600
    """Seconds that the backend may stay silent."""

    reprompt: RepromptMode | None = None
    """When to reprompt. On by default for the embedded backend and for one tuned for pauses."""
    evidence: EvidenceMode | None = None
    """When to check answers against evidence. On by default once there is a source or a context."""
    detector: str = "default"
    """default, four-feature, four-feature-net, or a detector file."""
    threshold: Probability | None = None
    """Flag scores from this value up, in place of the detector's own threshold."""

    action: Action = "flag"
    """What to do with a flagged answer."""
    fail_closed: bool = False
    """Apply the action to answers that could not be checked, too."""
    hold: Hold = "sentence"
    """How much of a stream is held back under block."""
    stream_reasoning: bool = False
    """Under block, let reasoning stream before the answer has been checked."""
    keep_alive: Seconds = 5
    """Seconds between keep-alive comments while a stream is held back."""
    notice: str = NOTICE
    """What warn appends."""
    replacement: str = REPLACEMENT
    """What block answers."""
    models: dict[str, ModelSettings] = {}
    """Policy by model name."""

    allow_loosening: bool = False
    """Let a request ask for a weaker action or a higher threshold."""
    locked: list[Literal["reprompt", "context"]] = []
    """Request options that clients may not use: reprompt, context."""
    trust_context: bool = False
    """Under block, let a request's context lower the score."""

    api_keys: list[SecretStr] = []
    """Keys that clients must present. Without any, none is needed."""
    cors_origins: list[str] = []
    """Origins whose pages may call the proxy."""
    forward: list[str] = []
    """More paths to forward unguarded. A final * matches the rest of a path."""
    max_body_bytes: Count = 32 * _MIB
    """The largest request body."""
    max_response_bytes: Count = 256 * _MIB
    """The largest response from the backend, logprobs included."""
    max_concurrency: Count = 2048
    """The most requests in flight in one worker."""

    store: str | None = None
    """Where verdicts and feedback are kept: an SQLite file, a redis:// URL, or off."""
    store_days: Annotated[float, Field(gt=0)] = 30
    """Days for which a verdict is kept."""
    store_max_records: Count = 1_000_000
    """The most verdicts kept."""
    store_text: bool = False
    """Keep prompts, answers and span text in the store, too."""
    page: bool = True
    """Serve the page at /."""
    access_log: bool = True
    """Log a JSON line for each request."""
    traces: str | None = None
    """The URL of an OTLP/HTTP collector to send traces to."""

    @field_validator("upstream")
    @classmethod
    def _root_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        parts = urlsplit(url.strip())
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.query or parts.port == 0:
            raise ValueError("give a URL such as http://localhost:8000")
        if parts.username or parts.password:
            raise ValueError("leave credentials out of the URL, and set upstream_key")
        return parts.geturl().rstrip("/").removesuffix("/v1")

    @field_validator("forward")
    @classmethod
    def _absolute_paths(cls, paths: list[str]) -> list[str]:
        if any(not path.startswith("/") for path in paths):
            raise ValueError("each path must start with /")
        return paths

    @field_validator("api_keys")
    @classmethod
    def _no_blank_keys(cls, keys: list[SecretStr]) -> list[SecretStr]:
        if any(not key.get_secret_value().strip() for key in keys):
            raise ValueError("a key must not be blank")
        return keys
