"""The two papers as written: examples/papers.toml, the real command, and vLLM serving a tuned checkpoint."""

from pathlib import Path

import httpx
import pytest

from support.proxy import serve_process

pytestmark = pytest.mark.server

QUESTIONS = [
    "Which individuals possessed the ships that were associated with the Boston Tea Party?",
    "By whom was the novel about a captain in pursuit of a white whale written?",
    "In which city of Italy can the tower that leans to one side be found?",
    "What is the name of the river that flows through the city of Cairo?",
    "Which ocean lies to the east of Africa?",
    "Who painted the ceiling of a chapel in Rome?",
    "Which planet is known for the rings around it?",
    "Which country won the final of the tournament in 1998?",
    "Who wrote a play about a prince of Denmark?",
    "Which gas do plants take from the air?",
]
"""Most of a small model's paraphrases fail the gates, so there are enough for some to pass."""
PAPERS = Path(__file__).parents[1] / "examples" / "papers.toml"


def test_a_prompt_is_paraphrased_and_paused_and_its_answer_scored(vllm_url):
    def tokens(text):
        reply = httpx.post(f"{vllm_url}/tokenize", json={"prompt": text, "return_token_strs": True})
        return reply.json()["token_strs"]

    model = httpx.get(f"{vllm_url}/v1/models").json()["data"][0]["id"]
    with serve_process("--config", PAPERS, "--upstream", vllm_url) as proxy:
        for asked, question in enumerate(QUESTIONS, 1):
            messages = [{"role": "user", "content": question}]
            completion = proxy.sdk.chat.completions.create(
                model=model, messages=messages, temperature=0, max_tokens=24
            )
            verdict, report = completion.hallucination, completion.hallucination["reprompt"]
            assert tokens(report["prompt"]).count("[PAUSE]") == report["pauses"] > 0
            assert "PAUSE" not in completion.choices[0].message.content
            assert proxy.metric("verdicts_total", model=model) == asked
            if verdict["score"] is not None and report["methods"]:
                break
        else:
            pytest.fail("No question was paraphrased.")
    assert verdict["detector"] == "four-feature" and 0 < verdict["features"]["mtp"] <= 1
    [chosen] = [candidate for candidate in report["candidates"] if candidate["chosen"]]
    assert report["prompt"].replace(" [PAUSE]", "") == chosen["text"]
    assert chosen["comprehension"] == max(
        candidate["comprehension"] or 0 for candidate in report["candidates"]
    )
