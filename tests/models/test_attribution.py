from dataclasses import replace

import pytest
import torch
import transformers
from captum.attr import IntegratedGradients

from comeagain.engine.errors import ComeAgainError
from comeagain.models.attribution import (
    ANCHORS,
    NEIGHBOURS,
    PLANS,
    Anchors,
    Attributor,
    CaptumAttributor,
    Path,
    PathPoints,
    integrated_gradients,
    load_attributor,
    sequential_gradients,
    word_weights,
)
from comeagain.models.packing import EmbeddedQuestion, FirstTokenModel
from support.tuning import write_model

TEXTS = ["Who wrote the play?", "Name the writer of the play."]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("attribution")
    write_model(path, pad_token_id=None)
    return str(path)


@pytest.fixture(scope="module")
def model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(
        False
    )


@pytest.fixture(scope="module")
def reader(folder, model):
    return FirstTokenModel(model, transformers.AutoTokenizer.from_pretrained(folder))


@pytest.fixture(scope="module")
def wordings(reader):
    return reader.read(TEXTS)


@pytest.fixture(scope="module")
def plain_score(reader):
    return lambda wording: lambda batch: reader.plain_logprobs(batch)[:, wording.target]


def blank(reader, wording):
    return reader.embed([reader.baseline_id] * len(wording.ids))


def test_the_target_is_the_models_own_first_token_under_its_chat_template(folder, model, reader, wordings):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for text, wording in zip(TEXTS, wordings, strict=True):
        chat = tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True, tokenize=False
        )
        logprobs = model(tokenizer(chat, return_tensors="pt").input_ids).logits[0, -1].log_softmax(-1)
        assert (wording.target, wording.score) == (
            int(logprobs.argmax()),
            pytest.approx(float(logprobs.max()), abs=1e-4),
        )


def test_ig_agrees_with_captum(reader, wordings, plain_score):
    shares = integrated_gradients(reader, wordings, Path.straight(reader), 20)
    for wording, share in zip(wordings, shares, strict=True):
        expected = IntegratedGradients(plain_score(wording)).attribute(
            wording.embeddings[None], blank(reader, wording)[None], n_steps=20, method="riemann_middle"
        )
        torch.testing.assert_close(share, expected[0].sum(-1).float(), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("focused", [False, True])
@pytest.mark.parametrize("method", ["ig", "dig"])
def test_shares_sum_to_the_change_in_output(reader, wordings, plain_score, method, focused):
    path = Path.straight(reader) if method == "ig" else Path(Anchors(reader).corners)
    if focused:
        path = replace(path, density=(0.1, 0.2, 0.5, 0.2))
    wording = wordings[0]
    change = wording.score - plain_score(wording)(blank(reader, wording)[None]).item()
    (share,) = integrated_gradients(reader, [wording], path, 200)
    assert abs(change) > 0.3
    assert share.sum().item() == pytest.approx(change, rel=0.02)


def test_sig_is_captums_integral_for_one_token_with_the_others_left_alone(reader, wordings, plain_score):
    for wording, share in zip(wordings, sequential_gradients(reader, wordings), strict=True):
        for index in (0, 2, len(wording.ids) - 1):
            baseline = wording.embeddings.clone()
            baseline[index] = blank(reader, wording)[index]
            expected = IntegratedGradients(plain_score(wording)).attribute(
                wording.embeddings[None], baseline[None]
            )
            assert share[index].item() == pytest.approx(expected.sum().item(), abs=2e-3)


def test_dig_paths_run_monotonically_from_the_baseline_to_the_token(reader, wordings):
    wording = wordings[0]
    corners = Anchors(reader).corners(wording.ids)
    assert torch.equal(corners[:, 0], blank(reader, wording))
    assert torch.equal(corners[:, -1], wording.embeddings)
    direction = (corners[:, -1] - corners[:, 0]).sign()[:, None]
    assert (corners.diff(dim=1) * direction >= 0).all()


def test_digs_first_anchor_is_the_neighbour_that_needs_least_bending(reader, wordings):
    token, table = wordings[0].ids[0], reader.table
    word, baseline = table[token], table[reader.baseline_id]
    by_distance = [i for i in (table - word).norm(dim=1).argsort().tolist() if i != reader.baseline_id]
    neighbours = table[by_distance[1:NEIGHBOURS]]
    inside = (torch.minimum(word, baseline) <= neighbours) & (neighbours <= torch.maximum(word, baseline))
    bent = torch.where(inside, neighbours, word + (baseline - word) / ANCHORS)
    expected = bent[(bent - neighbours).norm(dim=1).argmin()]
    torch.testing.assert_close(Anchors(reader).corners([token])[0, -2], expected)


def test_points_gather_where_the_density_is(reader):
    nodes, _ = replace(Path.straight(reader), density=(0.05, 0.05, 0.85, 0.05)).grid(4)
    assert ((nodes > 0.5) & (nodes < 0.75)).all()


def test_a_words_weight_is_the_size_of_its_tokens_sum_with_each_method_normalised():
    wording = EmbeddedQuestion([1, 2, 3, 4], [(0, 3), (3, 6), (6, 9), (9, 10)], torch.empty(0))
    shares = [torch.tensor([1.0, -5.0, 2.0, 9.0]), torch.tensor([300.0, 50.0, 50.0, 0.0])]
    weights = word_weights("Who wrote?", wording, shares)
    assert [(w.start, w.end, w.weight) for w in weights] == [(0, 3, 0.5), (4, 9, 0.5)]


def test_the_plan_grows_with_the_budget(reader, wordings):
    attributor = Attributor(reader)
    plans = [attributor.plan(wordings, passes) for passes in (0, 3, 1000)]
    assert plans == [PathPoints(0, 0, False), PathPoints(0, 1, False), PLANS[0]]


@pytest.mark.parametrize(("seconds", "methods"), [(1e6, ["ig", "dig", "sig"]), (1e-9, [])])
def test_it_reports_the_methods_that_fitted(folder, seconds, methods):
    attribution = load_attributor(folder)(TEXTS, seconds)
    assert attribution.methods == methods
    assert [sum(word.weight for word in words) for words in attribution.words] == pytest.approx(
        [1, 1], abs=1e-3
    )


def test_the_packed_methods_give_captums_word_weights(reader, wordings):
    attributor = Attributor(reader)
    attributor.straight, attributor.anchored = Path.straight(reader), Path(attributor.anchored.corners)
    packed, plain = (
        attributor.weigh(TEXTS, wordings, PathPoints(48, 48, True)),
        CaptumAttributor(reader, 48)(TEXTS, 0),
    )
    assert packed.methods == plain.methods == ["ig", "dig", "sig"]
    for ours, captums in zip(packed.words, plain.words, strict=True):
        assert [word.weight for word in ours] == pytest.approx([word.weight for word in captums], abs=0.01)


def test_captum_reads_a_model_with_recurrent_layers(tmp_path):
    name = write_model(tmp_path, "lfm2", layer_types=["conv", "full_attention"])
    for words in load_attributor(name, steps=2)(TEXTS, 0).words:
        weights = [word.weight for word in words]
        assert sum(weights) == pytest.approx(1, abs=1e-3) and len(set(weights)) > 1


def test_a_model_that_ignores_the_mask_is_refused(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight * 10)
    model.model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"attention_mask": None, "position_ids": None}),
        with_kwargs=True,
    )
    with pytest.raises(ComeAgainError, match="attention mask"):
        FirstTokenModel(model, transformers.AutoTokenizer.from_pretrained(folder)).check()
