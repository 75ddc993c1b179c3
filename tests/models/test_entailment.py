from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from comeagain.engine.errors import ComeAgainError
from comeagain.models.deberta import PackedDeberta, supports
from comeagain.models.entailment import load_entailment

NAME = "cross-encoder/nli-deberta-v3-small"
PREMISE = "A man is cooking soup in a kitchen."


@pytest.mark.parametrize(("int8", "tolerance"), [(False, 1e-4), (True, 0.05)])
def test_the_packed_pass_gives_the_logits_of_transformers(int8, tolerance):
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "pooler_hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 3}
    config = transformers.AutoConfig.from_pretrained(NAME, vocab_size=99, initializer_range=0.15, **sizes)
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval().requires_grad_(False)
    sequences = [torch.randint(1, 99, (length,)).tolist() for length in (3, 300, 40)]
    expected = torch.cat([model(torch.tensor([sequence])).logits for sequence in sequences])
    assert supports(config)
    torch.testing.assert_close(PackedDeberta(model, 512, int8)(sequences), expected, atol=tolerance, rtol=0)


def test_pairs_are_judged_in_order_from_any_thread():
    pairs = [
        (PREMISE, text) for text in ("The man is cooking for his old aunt.", "Nobody cooks.", "A man cooks.")
    ]
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(load_entailment(NAME), [pairs, pairs])
    assert first == second
    assert [row._fields[row.index(max(row))] for row in first] == ["neutral", "contradiction", "entailment"]


def test_another_architecture_runs_through_transformers(tmp_path):
    labels = dict(enumerate(["ENTAILMENT", "NEUTRAL", "CONTRADICTION"]))
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 8}
    model = transformers.BertForSequenceClassification(
        transformers.BertConfig(vocab_size=128_100, id2label=labels, **sizes)
    )
    model.classifier.bias.data = torch.tensor([9.0, 0.0, 0.0])
    model.save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(NAME).save_pretrained(tmp_path)
    assert load_entailment(str(tmp_path))([(PREMISE, "A man cooks.")])[0].entailment > 0.99


def test_a_model_with_other_labels_is_refused(tmp_path):
    transformers.BertConfig().save_pretrained(tmp_path)
    with pytest.raises(ComeAgainError, match="not an entailment model"):
        load_entailment(str(tmp_path))
