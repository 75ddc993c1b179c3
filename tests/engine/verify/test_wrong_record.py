"""A tool call that picks the wrong one of two records, through the proxy and the shipped checker."""

import json

import pytest

from comeagain import Settings
from support.agents import in_turn
from support.backend import MODEL, scripted_backend
from support.proxy import serving

ORDERS = [{"order_id": "KT-20418", "item": "kettle"}, {"order_id": "KT-20977", "item": "toaster"}]
PEOPLE = [
    {"name": "Maya Okafor", "email": "okafor@example.org"},
    {"name": "Tom Lindqvist", "email": "lindqvist@example.org"},
]
CASES = {
    "order": ("Cancel my toaster order.", ORDERS, "cancel_order", "order_id", 1),
    "first order": ("Cancel my kettle order.", ORDERS, "cancel_order", "order_id", 0),
    "person": ("Send the invoice to Maya.", PEOPLE, "send_invoice", "email", 0),
}


@pytest.fixture(scope="module")
def served(models):
    with scripted_backend() as backend:
        given = {"evidence": "always", "evidence_deadline": 150, "model_service": models}
        with serving(Settings(upstream=backend.url, store="off", **given)) as proxy:
            yield backend, proxy


@pytest.mark.parametrize("picked", [0, 1])
@pytest.mark.parametrize("case", CASES)
def test_only_the_call_on_the_wrong_record_is_flagged(served, case, picked):
    backend, proxy = served
    request, records, tool, field, right = CASES[case]
    backend.script = in_turn(("search", {}), (tool, {field: records[picked][field]}))
    first = proxy.sdk.responses.create(model=MODEL, input=request)
    found = {
        "type": "function_call_output",
        "call_id": first.output[0].call_id,
        "output": json.dumps(records),
    }
    verdict = proxy.sdk.responses.create(
        model=MODEL, input=[found], previous_response_id=first.id
    ).hallucination
    assert not verdict["unchecked"]
    assert bool(verdict["flagged"]) == (picked != right)
    assert all(span["path"].startswith("tool_calls/0") for span in verdict["spans"])
