import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from comeagain.engine.verify.reading import Hint, Stretch, Threshold
from comeagain.engine.verify.windows import Piece
from comeagain.models.checker import folder, int8
from comeagain.models.checker.network import FIRST_JOINT, CheckerNetwork
from comeagain.models.checker.tokens import FEATURES, Tokenizer
from comeagain.models.checker.trained import TrainedChecker
from support.checkers import tiny_base

WINDOWS = [(Piece("system", "The shop opens at nine.\nIt shuts late."),), (Piece("tool", '{"open": true}'),)]
ANSWER = Stretch("It opens at ten.", (Hint(12, 15, "run 0"),))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    name = tiny_base(tmp_path_factory.mktemp("base"))
    model = transformers.AutoModel.from_pretrained(name).eval().requires_grad_(False)
    return model, CheckerNetwork(model), Tokenizer(transformers.AutoTokenizer.from_pretrained(name))


@pytest.fixture
def adapter(base):
    torch.manual_seed(1)
    return {name: 0.05 * torch.randn_like(each) for name, each in base[1].new_adapter().items()}


def test_the_layers_compute_what_the_librarys_do(base):
    model, network, tokenizer = base
    tokens = tokenizer.window(WINDOWS[0])
    ours = network.encode([tokens], network.new_adapter()).states
    theirs = model(torch.tensor([tokens.ids]), output_hidden_states=True).hidden_states[FIRST_JOINT][0]
    assert torch.allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize(("is_quantised", "error"), [(False, 1e-4), (True, 0.02)])
def test_serving_gives_what_training_saw_in_any_order_of_windows(
    base, adapter, monkeypatch, is_quantised, error
):
    if not is_quantised:
        monkeypatch.setattr(int8, "is_faster_on", lambda _: False)
    _, network, tokenizer = base
    tokens = tokenizer.answer("When?", ANSWER)
    evidence = network.encode(list(map(tokenizer.window, WINDOWS)), adapter)
    own = [start < end for start, end in tokens.ranges]
    trained = network.classify(tokens, [evidence], adapter).softmax(-1)[own]
    checker = TrainedChecker(network, tokenizer, adapter, Threshold())
    for windows in (WINDOWS, WINDOWS[::-1]):
        served = torch.tensor([risk[2:] for risk in checker.read(windows, "When?", ANSWER)])
        assert torch.allclose(served, trained, atol=error)


@pytest.mark.skipif(not int8.is_faster_on(torch.device("cpu")), reason="This CPU has no VNNI.")
def test_in_8_bits_a_huge_token_or_input_costs_the_others_no_precision():
    torch.manual_seed(0)
    spread = torch.tensor([100.0, *[1.0] * 63])
    inputs, weight, bias = torch.randn(4, 64) * spread, torch.randn(32, 64) / spread, torch.randn(32)
    inputs[0] *= 1000
    inputs[1] = 0
    exact = torch.nn.functional.linear(inputs, weight, bias)
    errors = (int8.Int8Linear(weight, bias, spread)(inputs) - exact).norm(dim=1) / exact.norm(dim=1)
    assert errors.max() < 0.02


def test_a_window_is_encoded_once_for_each_owner(base, adapter, monkeypatch):
    checker, encoded, encode = TrainedChecker(*base[1:], adapter, Threshold()), [], CheckerNetwork.encode
    monkeypatch.setattr(CheckerNetwork, "encode", lambda *given: encoded.append(given[1]) or encode(*given))
    for owner in ("ann", "ann", "bob"):
        checker.read(WINDOWS, "When?", ANSWER, owner)
    assert len(encoded) == 2 * len(WINDOWS)


@given(
    st.lists(st.sampled_from(["The", " shop", "\n", "\n\n", "  ", "[SEP]", "é語😀", "\r\n", "."])).map(
        "".join
    )
)
def test_tokens_cover_an_answer_in_order_and_none_is_a_separator(base, text):
    tokens = base[2].answer("[CLS]", Stretch(text))
    ranges = [(start, end) for start, end in tokens.ranges if start < end]
    covered = {place for start, end in ranges for place in range(start, end)}
    assert ranges == sorted(ranges) and covered >= {i for i, each in enumerate(text) if not each.isspace()}
    assert (tokens.ids.count(1), tokens.ids.count(2)) == (1, 2)


def test_a_hint_reaches_its_own_tokens(base):
    tokens = base[2].answer("When?", ANSWER)
    hinted = [place for place, own in zip(tokens.ranges, tokens.features, strict=True) if own[1]]
    assert hinted == [(12, 15)] and FEATURES.index("run 0") in tokens.features[tokens.ranges.index((12, 15))]


def test_a_checker_is_named_by_its_weights_wherever_they_lie(tmp_path):
    for name, weights in (("one", b"1"), ("copy", b"1"), ("other", b"2")):
        (tmp_path / name).mkdir()
        (tmp_path / name / folder.ADAPTER).write_bytes(weights)
    one, copy, other = (folder.checker_name(str(tmp_path / name)) for name in ("one", "copy", "other"))
    assert one == copy != other != folder.checker_name(None)
    assert folder.checker_name(str(folder.ENGLISH)) == folder.checker_name(None)
