"""All the settings, in one class."""

from ...proxy.settings import Settings as ProxySettings
from .embedded import EmbeddedSettings
from .evaluator import EvaluatorSettings
from .evidence import EvidenceSettings
from .pauses import PauseSettings
from .reprompt import RepromptSettings


class Settings(
    EvaluatorSettings, EvidenceSettings, PauseSettings, RepromptSettings, EmbeddedSettings, ProxySettings
):
    pass
