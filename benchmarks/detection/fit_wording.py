"""Fits the word weights by which the detector tells factual requests from the rest.

A sentence encoder lends its word vectors, so that words outside the training prompts get weights too.
"""

import argparse
import json
import random
import re
import tomllib
from pathlib import Path

import numpy as np
import torch
from questions import PROMPTS, lines, rows, with_gold
from scipy import sparse
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegression
from transformers import AutoModel, AutoTokenizer

from comeagain.engine.detect import wording

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
OUTPUT = Path(wording.__file__).parent / "weights" / "wording.json"
DIMENSIONS, VECTOR_SCALE, SMALLEST_WEIGHT = 160, 1.5, 0.25
Labelled = list[tuple[str, bool, float]]
"""A prompt, whether it is factual, and its weight."""


def written() -> Labelled:
    return [
        (text.replace("\\n", "\n"), factual, 1.0)
        for name, factual in (("factual_fit", True), ("not_factual_fit", False))
        for text in lines(name)
    ]


def multiplied(size: int = 2500) -> Labelled:
    templates = tomllib.loads((PROMPTS / "templates.toml").read_text(encoding="utf-8"))
    chance = random.Random(0)

    def fill(template: str) -> str:
        return re.sub(r"{(\w+)}", lambda slot: fill(chance.choice(templates["slots"][slot[1]])), template)

    return [
        (fill(chance.choice(templates[kind])), kind == "factual", 0.25)
        for kind in ("factual", "not_factual")
        for _ in range(size)
    ]


def public(data: Path) -> Labelled:
    squad = rows(data, "squad_v2_dev_half")
    titles = sorted({row["title"] for row in squad})[:10]
    questions = [row["question"] for row in rows(data, "triviaqa")[:1900]]
    questions += [row["question"] for row in squad if row["title"] in titles][::3]
    questions += [text for i, (text, _) in enumerate(with_gold("easy")) if i % 4]
    return [(question, True, 0.25) for question in questions]


def word_vectors() -> dict[str, np.ndarray]:
    tokenizer, model = AutoTokenizer.from_pretrained(ENCODER), AutoModel.from_pretrained(ENCODER)
    words = sorted(word for word in tokenizer.get_vocab() if word.isascii() and word.isalpha())
    with torch.inference_mode():
        batches = tokenizer(words, return_tensors="pt")["input_ids"].split(1024)
        vectors = torch.cat([model(batch).last_hidden_state.mean(1) for batch in batches])
    return reduced(words, torch.nn.functional.normalize(vectors).numpy())


def reduced(words: list[str], vectors: np.ndarray) -> dict[str, np.ndarray]:
    centred = vectors - vectors.mean(axis=0)
    short = centred @ np.linalg.svd(centred[::4], full_matrices=False)[2][:DIMENSIONS].T
    return dict(zip(words, VECTOR_SCALE * short / np.linalg.norm(short, axis=1, keepdims=True), strict=True))


def fit(prompts: Labelled, vectors: dict[str, np.ndarray]) -> dict[str, float]:
    """Each word's weight is its own plus what its vector implies."""
    values = []
    for text, _, _ in prompts:
        terms, factor, marks = wording.features(text)
        values.append({term: terms.count(term) * factor for term in terms} | dict.fromkeys(marks, 1))
    vectoriser = DictVectorizer()
    counts = vectoriser.fit_transform(values)
    names = vectoriser.feature_names_
    meanings = counts @ np.array([vectors.get(name, np.zeros(DIMENSIONS)) for name in names])
    model = LogisticRegression(C=4, max_iter=500, fit_intercept=False)
    model.fit(sparse.hstack([counts, meanings]), [p[1] for p in prompts], [p[2] for p in prompts])
    own, shared = np.split(model.coef_[0], [len(names)])
    weights = {word: float(vector @ shared) for word, vector in vectors.items()}
    for name, weight in zip(names, own, strict=True):
        weights[name] = weights.get(name, 0.0) + float(weight)
    return {
        name: round(weight, 1) for name, weight in sorted(weights.items()) if abs(weight) >= SMALLEST_WEIGHT
    }


def save(weights: dict[str, float]) -> None:
    made = {
        "command": "benchmarks/detection/fit_wording.py",
        "labels": "model-labelled",
        "word vectors": ENCODER,
    }
    OUTPUT.write_text(
        json.dumps({"format": 1, "made": made, "weights": weights}, separators=(",", ":")) + "\n"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder with the public data sets")
    save(fit(written() + multiplied() + public(parser.parse_args().data), word_vectors()))
