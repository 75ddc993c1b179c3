"""Turns a question and a short answer into the sentence that a chat model would write.

Such a sentence repeats the question, so it is wrong if the question misreads its passage. The grammar is
rough, but equally so for right and wrong answers.
"""

import re

_BE = r"(?P<be>is|was|are|were)"
_DO = r"(?:did|does|do)"
_WHEN = r"(?:When|Where|(?:In )?(?:what|which) (?:year|century|decade|country|city))"
_VERB = r"(?!does\b|is\b|was\b)(?:has|had|can|could|led|made|won|wrote|gave|took|became|\w{3,}ed)"
_NO_DO = rf"(?!.*\b{_DO}\b)"
_LOOSE_END = r"(?:(?:known|referred to) as|called|named|\w{3,}ed(?: (?:for|by|to|on|in|of|with|as|from))?)"
_FORMS = {
    rf"{_WHEN} {_BE} (?P<a>.+) (?P<b>\w+ed|built|held|born|made)": "{a} {be} {b} in {answer}",
    rf"{_WHEN} {_BE} (?P<a>.+)": "{a} {be} in {answer}",
    rf"{_WHEN} {_DO} (?P<a>.+)": "{a} in {answer}",
    rf"Why {_DO} (?P<a>.+)": "{a} because of {answer}",
    rf"(?:What|Who) {_BE} (?P<a>.+?) (?P<b>{_LOOSE_END})": "{a} {be} {b} {answer}",
    rf"(?:What|Who) {_BE} (?P<a>(?:the|an?|one|another|some|\w+'s) .+)": "{a} {be} {answer}",
    rf"(?:What|Who) {_DO} (?P<a>.+)": "{a} {answer}",
    rf"(?:What|Who) (?P<a>(?:{_VERB}|{_BE}) .+)": "{answer} {a}",
    rf"(?:What|Which) {_NO_DO}(?:\w+ ){{1,3}}?(?P<a>(?:{_VERB}|{_BE}) .+)": "{answer} {a}",
    rf"How many {_NO_DO}(?P<a>.+)": "{answer} {a}",
    rf"How many (?P<b>\w+) {_DO} (?P<a>.+)": "{a} {answer} {b}",
    r"(?P<a>.+) (?:what|whom|who)(?: \w+)?": "{a} {answer}",
}


def statement(question: str, answer: str) -> str | None:
    """Return the answer as a whole sentence, or None if the question has no form that is known here."""
    for form, template in _FORMS.items():
        if match := re.fullmatch(form, question.strip(" ?"), re.IGNORECASE):
            sentence = template.format(answer=answer.strip(" .,"), **match.groupdict())
            sentence = re.sub(
                r"\b(?:in|because of) (?=(?:in|on|at|by|after|because|to|from|during) )", "", sentence
            )
            return f"{sentence[0].upper()}{sentence[1:]}."
    return None
