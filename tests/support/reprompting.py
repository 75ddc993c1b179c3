"""Paraphrases and a worker that need no language model."""

from comeagain.engine.entailment import PairScores
from comeagain.engine.reprompt.paraphrase import INSTRUCTION
from comeagain.engine.reprompt.pauses import Pauser
from comeagain.engine.reprompt.report import WordWeight
from comeagain.engine.reprompt.worker import Attribution, Worker
from comeagain.engine.text import WORD
from comeagain.models.language import Language, topic_weights
from comeagain.runtime import reprompt
from comeagain.runtime.settings import Settings
from support.servers import models_in_a_thread

QUESTION = "Which river flows through Lyon?"
PARAPHRASES = [
    "Name the river that flows through Lyon.",
    "Can you tell me which river flows through Lyon?",
    "What is the name of the river that flows through Lyon?",
    "A certain river flows through Paris. Which river is it?",
    "The river that flows through Lyon is called what?",
]
FAITHFUL = [text for text in PARAPHRASES if "Lyon" in text]


def paraphrases_for(system_message, count):
    """Empty unless the message asks for paraphrases."""
    return PARAPHRASES[:count] if system_message == INSTRUCTION else []


def _equal_weights(texts, seconds):
    spans = [[match.span() for match in WORD.finditer(text)] for text in texts]
    return Attribution([[WordWeight(*span, 1 / len(words)) for span in words] for words in spans], ["ig"])


WORKER = Worker(
    lambda pairs, _: [PairScores(1, 0, 0)] * len(pairs), _equal_weights, topic_weights, Pauser(Language({}))
)


def model_service(monkeypatch):
    """The real model service, with `WORKER` for its models."""
    monkeypatch.setattr(reprompt, "load_worker", lambda settings: WORKER)
    monkeypatch.setattr(reprompt, "load_tagger", lambda settings: WORKER.pauser.tag)
    return models_in_a_thread(Settings())
