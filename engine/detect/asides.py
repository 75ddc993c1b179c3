"""The parts of an answer that speak about the answering: refusals and pleasantries."""

import re
from typing import NamedTuple

from .words import word_set

CUES = word_set(
    """i ai let me my you your no not don doesn isn wasn can couldn cannot sorry unable unknown unclear
    insufficient unanswerable please hope here great good hello hi hey thanks thank happy glad"""
)
"""Every aside has one of these words, so other sentences need no search."""

ABOUT_ANSWERING = word_set(
    """ability able access accurate advisable ai anthropic anything ask asking assist assistance assistant
    available best bing chatbot chatgpt check checking claude consult contain current currently data databases
    designed determine determined details developed idea insufficient cannot doesn don else exact face feel find gemini general give glad good google gpt great
    guide happy hello help helpful hey hi hmm hmmm honest hope hugging information internet know knowledge
    language latest let limited looking maps mean mention model need no not official online openai please
    possible real recommend reliable research resources search seems smollm something sorry source sources
    specific specify state tell thank thanks time topic unanswerable unclear unknown trained training try want website wikipedia without"""
)
"""Beside an aside or after a refusal, these claim nothing."""

_NOT = r"(?:n['’]t|[ ]?not)"
_REFUSAL = rf"""
    I(?:[ ](?:really|honestly|simply|just|still|currently|actually))?
      [ ](?:do|did|could|can|ca|wo|will|would){_NOT}(?:[ ]\w+ly)?
      [ ](?:know|have|recall|remember|find|say|tell|answer|help|assist|provide|give|determine|confirm|verify
        |access|browse|comply|share|discuss|do|fulfil+|offer|be|see|understand|recogni[sz]e|predict|locate)
  | I(?:['’]m|[ ]am|[ ]was)(?:n['’]t|[ ]not)(?:[ ]\w+ly|[ ]quite)?
      [ ](?:sure|certain|able|aware|familiar|allowed|permitted|capable|equipped|going[ ]to)
  | I(?:['’]m|[ ]am|[ ]was)[ ](?:unable|unsure|uncertain|unaware|unfamiliar)
  | I(?:[ ]have|['’]ve)[ ](?:no|never[ ]heard) | I[ ](?:must|have[ ]to)[ ]decline
  | ^\W*(?:no[ ]idea|not[ ]sure|don['’]t[ ]know|(?:unknown|unanswerable|unclear)\W*$)
  | (?:no|not[ ]enough|insufficient)(?:[ ]\w+){{0,2}}[ ](?:information|mention|details|context)
  | (?:text|passage|context|document|article|source|information|question|prompt)s?(?:[ ]provided|[ ]given)?
      [ ]do(?:es)?{_NOT}(?:[ ]\w+ly)?[ ](?:say|mention|specify|state|provide|contain|include|give)
  | not(?:[ ]\w+ly)?[ ](?:mentioned|specified|stated|provided|given)(?=[ ]in[ ]the|\W*$)
  | (?:can{_NOT}[ ]be|not[ ]possible[ ]to)[ ](?:determine|answer|say|know)d?(?:ed)?
"""
_EXCUSE = r"""
    (?:I['’]m[ ]|I[ ]am[ ])?(?:sorry|afraid) | I[ ]apologi[sz]e | as[ ]an?[ ](?:[\w-]+[ ]){0,2}(?:AI|model|assistant|chatbot)
  | I(?:['’]m|[ ]am)[ ](?:an?|just|only|designed|trained) | my[ ](?:\w+[ ])?(?:capabilities|purpose|abilities|role)
"""
_PLEASANTRY = r"""
    I(?:['’]m|[ ]am)[ ]here
  | (?:I[ ])?hope[ ](?:this|that|it|you) | let[ ]me | (?:happy|glad)[ ]to | (?:great|good)[ ]question
  | ^\W*(?:hello|hi|hey|thanks|thank[ ]you) | please | feel[ ]free | here(?:['’]s|[ ]is|[ ]are)(?=.*:\W*$)
  | (?:can|could|may|would|do)[ ](?:I|you)(?=.*\?) | is[ ]there[ ]anything
  | if[ ]you(?:['’]d|['’]re)?[ ](?:have|need|want|like|would|could|can|provide|are|looking|interested)
  | I(?:['’]d|[ ]would)?[ ](?:recommend|suggest) | I[ ]can[ ](?:help|assist|try|only)
  | you[ ](?:may|might|could|can|should)(?:[ ]want[ ]to)?[ ](?:check|consult|try|search|contact|ask|refer|look)
"""
_CUTOFF = r"my[ ](?:\w+[ ]){0,2}(?:knowledge|training|update|cut-?off)"
_RESUMES = rf"[:;—]|{_CUTOFF}|\b(?:but|however|though|although|maybe|perhaps|probably|that[ ]said|I[ ](?:think|believe))\b"
_ASIDE = re.compile(
    rf"(?<!\w)(?:(?P<refusal>{_REFUSAL}|{_EXCUSE})|(?P<cutoff>{_CUTOFF})|{_PLEASANTRY})(?!\w).*?(?={_RESUMES}|$)",
    re.IGNORECASE | re.VERBOSE,
)
_DECLINES = re.compile(rf"(?<!\w)(?:{_REFUSAL})(?!\w)", re.IGNORECASE | re.VERBOSE)
_PERSONAL = re.compile(r"\b(?:I|[Mm]y|[Yy]our?)\b")
_SPEAKER = re.compile(r"\b(?:I[ '’](?:am|m|will|ll|would|d|can)|[Ll]et(?:['’]s| us| me))\b")
_GUESS = re.compile(
    r"\b(?:think|believe|guess|probably|maybe|perhaps|likely|answer is|it(?:['’]s| is) an?)\b"
)
_LONGEST = 400
_OPENING = 80


class Aside(NamedTuple):
    start: int
    end: int
    refuses: bool
    hides_names: bool
    """Not even its names and numbers are claims, as with the date of the model's own training."""


def find_asides(text: str, start: int, end: int) -> list[Aside]:
    """Each runs to the end of the sentence, or to a word such as "but" where an answer may resume."""
    return [
        Aside(start + match.start(), start + match.end(), match.lastgroup is not None, bool(match["cutoff"]))
        for match in _ASIDE.finditer(text[start : min(end, start + _LONGEST)])
    ]


def opens_with_refusal(text: str) -> bool:
    return _DECLINES.search(text, 0, _OPENING) is not None


def is_about_speaker(sentence: str) -> bool:
    """As in "Let's take a look!". The caller keeps such a sentence if it has a name or a number."""
    return bool(_SPEAKER.search(sentence)) and not _GUESS.search(sentence)


def is_chatter(text: str, start: int, end: int) -> bool:
    """Whether a sentence after a refusal is about the speaker or the user, and ventures no guess."""
    return bool(_PERSONAL.search(text, start, end)) and not _GUESS.search(text, start, end)
