"""Every setting. A field is a flag, a `COMEAGAIN_` variable and a TOML key, and its docstring is its help."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    HttpUrl,
    SecretStr,
    field_validator,
    model_validator,
)

from ..engine import entailment
from ..engine.policy import (
    DEFAULT_BUDGET,
    NOTICE,
    REPLACEMENT,
    CheckMode,
    Exposure,
    Hold,
    JudgeMode,
    RepromptMode,
)
from ..engine.prompt import TRUSTED, Origin
from ..engine.reprompt.pauses import DEFAULT_CAP, DEFAULT_CUTS, Placement
from ..engine.reprompt.report import Selection
from ..engine.verdict import Action

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_MIB = 1024 * 1024


def _backend_url(url: str) -> str:
    parts = urlsplit(url.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or parts.fragment:
        raise ValueError("give a URL such as http://localhost:8000")
    if parts.username or parts.password:
        raise ValueError("leave credentials out of the URL, and set upstream_key")
    return parts._replace(path=parts.path.rstrip("/")).geturl()


def _key(key: SecretStr) -> SecretStr:
    if not (bare := key.get_secret_value().strip()):
        raise ValueError("a key must not be blank")
    return SecretStr(bare)


def _json_text(value: Any) -> str:
    """In a TOML file it may be a table."""
    return json.dumps(json.loads(value) if isinstance(value, str) else value, ensure_ascii=False)


def _team_name(name: str) -> str:
    if not re.fullmatch(r"[\w.-]{1,64}", name):
        raise ValueError("a key's name has up to 64 letters, digits, dots, dashes and underscores")
    return name


Share = Annotated[float, Field(ge=0, le=1)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Count = Annotated[int, Field(gt=0)]
Url = Annotated[str, AfterValidator(_backend_url)]
Key = Annotated[SecretStr, AfterValidator(_key)]
JsonText = Annotated[str, BeforeValidator(_json_text)]
Wording = str | Annotated[dict[str, str], Field(min_length=1)]


class _Group(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True)


class PolicySettings(_Group):
    """What a model's table and a key's table may set again."""

    detector: str = "default"
    """default, four-feature, four-feature-net, doubt, claims, or a detector file."""
    threshold: Share | None = None
    """Flag scores from this value up, in place of the detector's own threshold."""
    action: Action = "flag"
    """What to do with a flagged answer."""
    fail_closed: bool | None = None
    """Apply the action to answers that could not be checked, too. On by default under block."""
    shadow: bool = False
    """Deliver every answer at once and unchanged, check it afterwards, and store what would have happened."""
    sample: Share = 1.0
    """The share of requests that get the stages beyond logprobs."""
    expose: Exposure = "own"
    """What a client sees of a verdict. own is all but the text and file names of the index."""
    hold: Hold = "sentence"
    """How much of a stream is held back under block."""
    stream_reasoning: bool = False
    """Under block, let reasoning stream before the answer has been checked."""
    notice: Wording = NOTICE
    """What warn appends: a text, or a table of texts by language."""
    replacement: Wording = REPLACEMENT
    """What block answers: a text, or a table of texts by language."""
    replacement_json: JsonText | None = None
    """What block answers where JSON was asked for."""
    allow_loosening: bool = False
    """Let a request ask for a weaker action, a higher threshold or more reprompting."""
    locked: list[Literal["reprompt", "context"]] = []
    """Request options that clients may not use: reprompt, context."""
    trust_context: bool = False
    """Under block, let a request's context lower the score."""
    reprompt: RepromptMode | None = None
    """When to reword a prompt. on-flag by default with escalate_model, or an embedded or tuned model."""
    escalate_model: str | None = None
    """Under on-flag, the model that is asked when the answer stays flagged."""
    max_extra_tokens: Count = DEFAULT_BUDGET
    """Once a request's extra backend calls have used this many tokens, it is not asked again."""
    self_check: CheckMode = "off"
    """When to test an answer that has no evidence by asking the model again."""
    evidence: CheckMode | None = None
    """When to check answers against evidence. By default, if there is a source or the request has some."""
    trusted: list[Origin] = list(TRUSTED)
    """What counts as evidence: context, system, tool, user, index, web."""
    grounded: bool = False
    """Flag every claim that the evidence does not support, even if there is no evidence at all."""
    judge: JudgeMode = "auto"
    """When a chat model checks the answer too. auto: if it is self-hosted, and has passed the exam."""
    index: Path | None = None
    """The folder of the document index that `comeagain index` writes."""

    @property
    def overrides(self) -> dict[str, Any]:
        """The policy settings that were given, and not merely left at their defaults."""
        given = self.model_fields_set.intersection(PolicySettings.model_fields)
        return {name: value for name in given if (value := getattr(self, name)) is not None}


class ModelSettings(PolicySettings):
    upstream: Url | None = None
    upstream_key: Key | None = None


class KeySettings(PolicySettings):
    key: Key
    role: Literal["client", "reviewer"] = "client"


class RepromptSettings(_Group):
    """A cached rewrite holds only while these stay the same."""

    reprompt_deadline: Seconds = 12
    """Seconds after which a prompt goes as written. In mode on-flag, the new answers get as long again."""
    reprompt_concurrency: Count | None = None
    """Rewrites at once in each worker; other prompts go as written. 8, or 2 on the embedded backend."""
    reprompt_retries: int = Field(default=5, ge=1, le=5)
    """In mode on-flag, how many of the best paraphrases to ask."""
    restatements: int = Field(default=2, ge=0, le=3)
    """How many times to also try the question letter for letter, inside other words."""
    paraphrases: int = Field(default=5, ge=0, le=5)
    """How many paraphrases to write. With 0, always only adds pauses."""
    paraphrase_model: str | None = None
    """Another model on the backend that writes the paraphrases."""
    selection: Selection = "confidence"
    """How always chooses a wording: by the model's first answer tokens, or by the paper's comprehension."""
    drop_chat: bool = False
    """Send the question of a rambling message without the talk around it, even if some of that matters."""
    attribution_model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """The local model whose gradients choose a wording: the served one, or a small one of its family."""
    attribution_seconds: Seconds = 1.6
    """The time for IG, DIG and SIG. As many methods and path points run as fit in it."""
    attribution_steps: int | None = Field(default=None, ge=2, le=1000)
    """Have Captum run IG, DIG and SIG with this many steps, as in the paper, however long that takes."""
    pauses: Literal["auto", "force", "off"] = "auto"
    """auto sends pause tokens only to a backend that reads one as one token. force sends them to any."""
    pause_cuts: tuple[float, ...] = tuple(DEFAULT_CUTS)
    """LOW,HIGH: the abstractness cuts that tune printed. A tuned --model folder brings its own."""
    pause_placement: Placement = "throughout"
    """Where in a message pauses go. A tuned --model folder brings its own placement."""
    max_pauses: int = Field(default=DEFAULT_CAP, ge=0)
    """The most pause tokens in one prompt."""
    concreteness_ratings: Path | None = None
    """A table of words and their 1-5 ratings, in place of those of Brysbaert et al."""

    @field_validator("pause_cuts", mode="before")
    @classmethod
    def _split_cuts(cls, value: Any) -> list[str]:
        items = value if isinstance(value, list | tuple) else [value]
        return [part for item in items for part in str(item).split(",")]

    @field_validator("pause_cuts")
    @classmethod
    def _check_cuts(cls, cuts: tuple[float, ...]) -> tuple[float, ...]:
        if len(cuts) != 2 or not cuts[0] <= cuts[1]:
            raise ValueError("give two numbers, the lower first, such as 0.02,0.29")
        return cuts


class _StageSettings(_Group):
    evaluator: str | None = None
    """A local model that scores text without logprobs, such as gpt2. If unset, the backend scores it."""
    evaluator_detector: str | None = None
    """The classifier for the evaluator: a file from `comeagain calibrate --evaluator`."""
    evaluator_fallback: bool = False
    """Score with the evaluator when the backend's answer has no usable logprobs."""
    self_check_answers: int = Field(default=3, ge=1, le=20)
    """The most other answers that a self-check asks for."""
    self_check_deadline: Seconds = 30
    """Seconds that a self-check may take. After that the answer is unchecked."""
    entailment_model: str = entailment.DEFAULT_MODEL
    """The entailment model, for the self-check and the paraphrase gate."""
    multilingual_model: str = entailment.MULTILINGUAL_MODEL
    """The entailment model for other languages. With off, the English model and checker read them all."""
    checker_model: str | None = None
    """Checks evidence in place of ours: a folder from `comeagain train`, LettuceDetect or MiniCheck."""
    checker_url: Url | None = None
    """Where a server runs checker_model: vLLM's /pooling or /classify, or Text Embeddings Inference."""
    checker_key: Key | None = None
    """The key for checker_url."""
    evidence_deadline: Annotated[Seconds, Field(le=3600)] = 10
    """Seconds that the evidence check may take. After that the answer is unchecked."""
    judge_model: str | None = None
    """The model that judges answers. By default, the one that answered."""
    judge_upstream: Url | None = None
    """The URL of the backend that serves the judge, if it is another."""
    judge_key: Key | None = None
    """That backend's API key."""
    judge_deadline: Seconds = 30
    """Seconds that the judge may take. After that the answer is unchecked, except under auto."""
    searxng_url: HttpUrl | None = None
    """A SearXNG server to search for evidence. Users' questions are sent to it."""
    brave_key: SecretStr | None = None
    """A Brave Search API key. Users' questions are sent to Brave."""
    brave_url: HttpUrl | None = None
    """Where to reach Brave's web search, if it is through a gateway."""
    device: str = "cpu"
    """Where local models run: cpu, mps, cuda or a named GPU such as cuda:1."""
    model_service: Url | None = None
    """The URL of a `comeagain models` service that runs the local models. Unset, a child process does."""
    model_service_key: Key | None = None
    """The key that the model service asks for, and that replicas send to it."""

    def entailment_model_for(self, is_english: bool) -> str:
        return (
            self.entailment_model
            if is_english or self.multilingual_model == "off"
            else self.multilingual_model
        )


class _ServerSettings(_Group):
    host: str = "127.0.0.1"
    """The address to listen on."""
    port: int = Field(default=8080, ge=0, le=65535)
    """The port to listen on."""
    workers: Count = 1
    """Proxy processes. They share one copy of each model."""
    drain_seconds: Count = 30
    """How long open requests may go on after SIGTERM."""
    upstream: Url | None = None
    """The backend's URL, with or without /v1. Without it, the embedded backend runs."""
    upstream_key: Key | None = None
    """The backend's API key. If neither it nor any client key is set, each client's own is passed through."""
    model: str | None = None
    """The model to serve without --upstream (SmolLM2-360M-Instruct by default), or to ask on a remote one."""
    timeout: Seconds = 600
    """Seconds that the backend, or a local evaluator, may stay silent."""
    side_concurrency: Count = 64
    """The most backend calls at once, in one worker, beyond the clients' own."""
    keep_alive: Seconds = 5
    """Seconds between keep-alive comments while a stream is held back."""
    stream_interval: float = Field(default=0.05, ge=0, le=1)
    """Seconds for which a worker with 32 open streams or more gathers each one's events. 0 never waits."""

    api_keys: list[Key] = []
    """Keys that clients must present. Without any, and without named keys, none is needed."""
    cors_origins: list[str] = []
    """Origins whose pages may call the proxy."""
    forward: list[Annotated[str, Field(pattern="^/")]] = []
    """More paths to forward unguarded. A final * matches the rest of a path."""
    max_body_bytes: Count = 32 * _MIB
    """The largest request body."""
    max_buffered_bytes: Count = 128 * _MIB
    """The most bytes that a worker holds at once, of decoded requests and of whole replies over 1 MiB."""
    max_response_bytes: Count = 256 * _MIB
    """The largest response from the backend, logprobs included."""
    max_concurrency: Count = 2048
    """The most requests in flight in one worker."""
    max_shadow_bytes: Count = 64 * _MIB
    """The most bytes of answers and prompts that wait for their checks in shadow, in one worker."""
    client_timeout: Seconds = 45
    """Seconds after which `serve` drops a client that does not finish its headers, or does not read."""

    store: str | None = None
    """Where verdicts and feedback are kept: an SQLite file, a postgresql:// or redis:// URL, or off."""
    store_days: Annotated[float, Field(gt=0)] = 30
    """Days for which a verdict is kept, and the text of a labelled one."""
    store_labelled_days: Annotated[float, Field(gt=0)] | None = None
    """Days for which a labelled verdict is kept. By default, until it is erased."""
    store_max_records: Count = 1_000_000
    """The most verdicts kept, besides the labelled ones."""
    store_text: bool = False
    """Keep conversations, answers and passages in the store, too."""
    page: bool = True
    """Serve the page at /."""
    access_log: bool = True
    """Log a JSON line for each request."""
    metrics_key: Key | None = None
    """The key that /metrics asks for. Without it, a proxy that has keys names no team or model there."""
    traces: str | None = None
    """The URL of an OTLP/HTTP collector to send traces to."""


class Settings(_StageSettings, RepromptSettings, PolicySettings, _ServerSettings):
    models: dict[str, ModelSettings] = {}
    """Policy and backend by model name."""
    keys: dict[Annotated[str, AfterValidator(_team_name)], KeySettings] = {}
    """Keys by team name, each with its role and policy."""

    @property
    def tables(self) -> list[PolicySettings]:
        """Every place where a policy is set."""
        return [self, *self.models.values(), *self.keys.values()]

    @property
    def indexes(self) -> set[Path]:
        """Every index that some policy names."""
        return {table.index for table in self.tables if table.index}

    @model_validator(mode="after")
    def _served_checker_is_named(self) -> Self:
        if self.checker_url and not self.checker_model:
            raise ValueError("checker_url needs checker_model, the model that the server runs")
        return self

    @model_validator(mode="after")
    def _keys_differ(self) -> Self:
        named = [table.key for table in self.keys.values()]
        if len(set(named)) < len(named) or set(named).intersection(self.api_keys):
            raise ValueError("Each named key must differ from every other key, and from those in api_keys")
        return self
