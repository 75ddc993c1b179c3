import pytest
import torch

from comeagain.engine.errors import ComeAgainError
from comeagain.engine.evaluator import ForceDecode
from comeagain.engine.prompt import Prompt
from comeagain.models.evaluators import load_evaluator
from support.calibration import WINDOW, tiny_evaluator


def in_float32(folder):
    evaluator = load_evaluator(folder)
    evaluator.model.float()
    return evaluator


@pytest.fixture(scope="module")
def causal(tmp_path_factory):
    return in_float32(tiny_evaluator(tmp_path_factory.mktemp("causal")))


@pytest.fixture(scope="module")
def seq2seq(tmp_path_factory):
    return in_float32(tiny_evaluator(tmp_path_factory.mktemp("seq2seq"), "seq2seq"))


@pytest.fixture(params=["causal", "seq2seq"])
def evaluator(request):
    return request.getfixturevalue(request.param)


def force(evaluator, question, text, alternatives=1, system=None):
    return evaluator([ForceDecode(Prompt.of(question, system), text, alternatives)])[0]


def logprobs(answer):
    return [token.logprob for token in (*answer.tokens, answer.end)]


def causal_loss(evaluator, prompt, answer):
    ids = torch.tensor([evaluator.tokenizer(prompt + answer + "</s>").input_ids])
    labels = ids.clone()
    labels[0, : len(prompt)] = -100
    return evaluator.model(ids, labels=labels).loss.item()


def test_a_causal_model_gives_the_probabilities_behind_its_own_loss(causal):
    found = logprobs(force(causal, "Who?", "Ada"))
    assert -sum(found) / len(found) == pytest.approx(causal_loss(causal, "Who?\nAnswer:", " Ada"), abs=1e-4)


def test_a_sequence_to_sequence_model_never_shows_the_answer_to_its_encoder(seq2seq):
    source, labels = (torch.tensor([seq2seq.tokenizer(text).input_ids]) for text in ("Who?", "Ada"))
    rows = seq2seq.model(source, labels=labels).logits[0].log_softmax(-1)
    expected = rows[range(labels.shape[1]), labels[0]].tolist()[1:]
    assert logprobs(force(seq2seq, "Who?", "Ada")) == pytest.approx(expected, abs=1e-4)


def test_a_chat_template_is_used_even_if_it_refuses_system_messages(tmp_path):
    template = (
        "{% if messages[0].role == 'system' %}{{ raise_exception('No system') }}{% endif %}"
        "U:{{ messages[0].content }}|A:"
    )
    evaluator = in_float32(tiny_evaluator(tmp_path, chat_template=template))
    found = logprobs(force(evaluator, "Who?", "Ada", system="Brief."))
    expected = causal_loss(evaluator, "U:Brief.\nWho?|A:", "Ada")
    assert -sum(found) / len(found) == pytest.approx(expected, abs=1e-4)


def test_company_in_a_batch_changes_nothing(evaluator):
    pairs = [("Who?", "Ada"), ("Where was it?", "In Bath, I think"), ("Who?", "Not Ada"), ("", "")]
    together = evaluator([ForceDecode(Prompt.of(question), text) for question, text in pairs])
    for answer, pair in zip(together, pairs, strict=True):
        assert logprobs(answer) == pytest.approx(logprobs(force(evaluator, *pair)), abs=1e-4)


def test_a_long_prompt_loses_its_middle(evaluator):
    def scores(start, middle, end):
        return logprobs(force(evaluator, f"{start}{'x' * WINDOW}{middle}{'y' * WINDOW}{end}", "Ada"))

    assert scores("a", "b", "c") == scores("a", "B", "c")
    assert scores("A", "b", "c") != scores("a", "b", "c") != scores("a", "b", "C")


def test_an_answer_longer_than_the_window_is_scored_to_its_end(evaluator):
    text = "0123456789" * WINDOW
    answer = force(evaluator, "Count. " * WINDOW, text)
    assert "".join(token.text for token in answer.tokens) == text


@pytest.mark.parametrize("text", ["Zoë 😀  ok\n", " lead", "a </s> b", "lone \ud800 half"])
def test_offsets_cover_the_text_and_never_fall(evaluator, text):
    answer = force(evaluator, "Who \ud800?", text)
    covered = {at for start, end in zip(answer.starts, answer.ends, strict=True) for at in range(start, end)}
    assert covered == set(range(len(text)))
    assert (answer.starts, answer.ends) == (sorted(answer.starts), sorted(answer.ends))
    assert "</s>" not in [token.text for token in answer.tokens]


def test_alternatives_are_the_likeliest_tokens(evaluator):
    for token in force(evaluator, "Who?", "Ada", alternatives=3).tokens:
        values = [alternative.logprob for alternative in token.alternatives]
        assert len(values) == 3
        assert max(values) >= token.logprob


def test_a_folder_without_a_model_is_a_clear_error(tmp_path):
    with pytest.raises(ComeAgainError, match="Cannot load the model"):
        load_evaluator(str(tmp_path))
