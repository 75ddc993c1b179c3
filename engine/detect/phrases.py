"""The phrases by which `clauses` knows each kind of request. They read lower-case English."""

import re

from .words import word_set


def _any(*lines: str) -> str:
    """Alternatives are separated by commas or line ends, and each may be a pattern."""
    return (
        "(?:"
        + "|".join(item.strip() for line in lines for item in re.split(r",\s|\n", line) if item.strip())
        + ")"
    )


def _search(*lines: str) -> re.Pattern[str]:
    return re.compile(rf"(?<!\w){_any(*lines)}(?!\w)")


ASKING = word_set("who what which when where whose whom why how explain describe define list name")
NOT_PLAIN = word_set(
    """i my we our you your yourself u should would could might good best way ways some fun nice cool wrong up going life
    everything someone beginner python javascript things goes ideas tips advice imaginary fictional fantasy haunted magical flowery poet funny silly"""
)
"""A question without any of these words is neither advice, small talk nor fiction."""

_GREETING = _any(
    r"""hi+, hiya, hello+, hey+, heya, yo, howdy, sup, greetings, (?:good )?(?:morning|afternoon|evening|night)(?=\W*$|,)
    good (?:morning|afternoon|evening|night|day), thanks?(?: you)?(?: (?:so|very) much| a lot| again)?, thx, cheers
    ok(?:ay)?, alright, cool, great, awesome, nice(?!\s), perfect(?!\s), wow, lol, ha(?:ha)+, hmm+, oh, ugh, oops, yay, sorry
    (?:good)?bye, no worries, never mind, help(?=!)"""
)
PREAMBLE = re.compile(
    rf"""^\W*(?:(?:{_GREETING}(?: (?:there|again|all|everyone|friend|buddy|mate|partner))?|please|pls|now|then"""
    r"""|also|and|so|but|just|actually|kindly|(?:can|could|would|will) (?:you|u)(?! rather| like| be| ever| do if))(?!\w)\W*)*"""
)

SMALL_TALK = re.compile(
    _any(
        r"""how(?:'s| is| are| was| were| have| has| r) (?:you|u|your|it going|things|life|everything|the day)\b.*
        how do you (?:do|feel).*, how goes it, what'?s (?:up|new|good|happening|going on)(?: \w+){0,2}
        (?:who|what|where|how old) are you(?: \w+){0,3}, who (?:made|created|built|trained) you, tell me about yourself
        what(?:'s| is| are) your (?:name|favou?rite|opinion|take|purpose|thoughts|hobb|plans|dream|day).*
        what (?:can|do|would) you (?:do|help|like|enjoy|love|want|dream|think (?:of|about))\b.*
        are you (?!sure|certain|aware|familiar|able)(?:\w+ ?){1,5}, have you ever .*, would you rather .*
        do you (?:ever|like|love|enjoy|want|feel|dream|sleep|get|miss|mind|prefer|have (?:a|any|feelings|time)\b(?! idea| info)).*
        (?:nice|pleased|good|great|glad|lovely) to (?:meet|see|make|talk|chat|hear|be).*, see (?:you|ya).*, long time.*
        (?:happy|merry) \w+(?: \w+)?, have an? (?:\w+ ){1,2}(?:day|night|weekend|one|evening), take (?:care|your).*
        (?:talk|speak|catch you) (?:soon|later).*, sleep well, for now, (?:that|this|it)(?:'s| is| was| makes| helps| sounds)(?:,? \w+){1,5}
        is any(?:one|body) (?:there|home|here), (?:can|shall) we (?:just )?(?:chat|talk|be|start|play)\b(?! about \w).*
        what (?:shall|should) we .*, what an? [^?]*, guess what.*, got a (?:minute|sec|second|moment), ready to .*, test(?:ing)?\b.*
        forget it, got it, sounds \w+, hope .*, say (?:hi|hello|something).*, (?:keep|wish|compliment|help) me(?: \w+){0,2}"""
    )
)

_ATTRIBUTE = _any(
    """capital, population, birthplace, birthday, height, atomic (?:number|mass|weight), (?:boiling|melting) point
    currency, speed of, author, inventor, founder, president, chemical (?:symbol|formula), distance"""
)
WANTS_TRUTH = _search(
    rf"""the {_ATTRIBUTE}(?: of| and| for| from|(?<= of)), the (?:exact )?(?:year|date) (?:that|in which|when|of|the)
    (?:the|its|their) (?:real|true|correct|actual|exact) (?:\w+ )?(?:answer|date|name|year|story|history|number|figure|value|planets)
    (?:its|their) (?:\w+ )?(?:years?|dates?|authors?), (?<!fake )(?<!up )facts?(?! that), factual(?:ly)?, trivia, accurate(?:ly)?
    the name of the (?:first|last|\w+est), the (?:story|history) of how, and (?:its|the) answers?, true or false
    (?:stat(?:es|ing)|tells?(?: me| us)?|telling(?: me)?|says|saying|explain(?:s|ing)|reveals|revealing|naming|answers|answering|mentions|includes?|including|prints?) (?:who|when|which year|what year|where|how many)
    about when \w+(?: \w+){{0,3}} (?:was|were|died|began|ended), sum (?:it |this )?up, is it (?:safe|legal|true), are you (?:sure|certain), (?:ibuprofen|aspirin|paracetamol|acetaminophen|medications?)
    (?:what|who) (?:was|were) the, (?:what|which) year, (?:birth|release|launch) (?:year|date), date of birth, the history of, and answer, if it(?:'s| is) (?:wrong|false)
    (?:about|learns?|asks?|asked|suggest) who (?:\w+ have )?(?:won|wrote|written|invented|discovered|founded|painted|the first), when did (?!you)\w+, answer (?:it|this|the question)
    summar(?:y|i[sz]e|i[sz]ing), tl;?dr, the gist, biography, encyclop\w+, wikipedia, dos(?:e|age)"""
)

_THIS = r"(?:this|these|that|it|the following|the (?:\w+ )?(?:text|sentences?|paragraph|passage|email|message)|my|…)"
REWORDING = _search(
    rf"""re-?(?:write|phrase|word|state|format|work|arrange), paraphrase, proofread, copy-?edit, translate, revise, polish
    simplify(?!.*\d), shorten, condense, tidy, reorder, capitali[sz]e, punctuate, spell-?check, edit
    (?:fix|correct|check|improve)(?: \w+){{0,2}} (?:grammar|spelling|typos?|punctuation|wording|writing|tone|flow|style)
    (?:make|turn|put|change|convert|say|tone|spice|expand|combine|improve|fix|correct|clean|soften|give|write|format|split|lengthen|tighten|reply to|respond to|jazz|dress)(?: up| down)? {_THIS}
    in (?:simpler|other|plain) (?:terms|words|english), .*(?:active|passive) voice(?=\W*$), is this grammatical, express this, formali[sz]e
    (?:add|remove|replace|insert|swap) (?:the |some |all |a )?\w+, (?:give me )?(?:an?other|a (?:better|nicer|different)) ways? (?:to|of) (?:say|put|phras|word)\w*
    how (?:would|can|could|do|should) (?:you|i) (?:say|phrase|word|put) .*(?:more \w+|\w+ly), does {_THIS} (?:sound|read|look)"""
)

_LOOKED_UP = (
    r"(?!.*\b(?:visa|legal(?:ly)?|currency|temperature|voltage|side of|calculate|mg|spell|pronounce)\b)"
)
_PRESENT = r"^(?!who|when|why)(?!.*\b(?:did|was|were)\b).*\b"
ADVICE = _search(
    rf"""^{_LOOKED_UP}(?!how (?:long|much|many)|at what|when did).*\b(?:should|shall) (?:i|we), (?:i|we) should
    how (?:do|can|could|might|would|should) (?:i|we){_LOOKED_UP}, how (?:can|could|should|might) (?:someone|one|you|a person|people)
    ^how to{_LOOKED_UP}, what (?:can|could|do|might) (?:i|we) (?:do|say|make|cook|get|give|try|write|wear|bring|use|tell)
    how (?:do|would) you (?:stay|deal|handle|cope|keep|get|stop|manage|approach|prioriti[sz]e|make friends|motivate|overcome)
    what would you (?:do|choose|pick|suggest|recommend|say to), if you (?:could|had an?|won) .*would you
    {_PRESENT}(?:advice|advise|tips|(?:a|any|one) tip|suggestions?|recommendations?|ideas|an idea for|pep talk|routine|itinerary|an agenda|resolutions)
    ^suggest, ^recommend, ^thoughts, where (?:do|can) (?:i|we) (?:start|begin), why (?:do|am|can't|don't) i, am i, what to (?:do|say|wear|cook|get|buy)
    what (?:would|might|should) an? .*(?:say|like|do|think|wear|include), ^what if, ^which (?:one )?(?:is|would be) better
    (?:good|best|nice|easy|polite|fun|great|better|creative|effective|healthy|simple|quick|some|few|\d+|three|five|ten) ways? (?:to|of|for|i|we)
    what(?:'s| is| are| would be)(?: an?| some)?(?: few)? (?:good|fun|nice|great|cool|cute|thoughtful) (?!conductor|source|example)\w+
    (?:is it|would it be) (?:a good idea|a bad idea|rude|weird|worth|ok|okay|wise|wrong|selfish|too late|better|bad) (?:to|if|for|\w+ing)
    help (?:me|us) (?!remember|recall|understand|identify|find out|answer|with my homework)\w+, need (?:some )?help, ^(?:motivate|encourage|cheer|convince|inspire)
    ^(?:plan|organi[sz]e|schedule), (?:packing|to-?do|shopping|bucket|grocery) list, (?:meal|study|workout|training) plan"""
)

_TECHNOLOGY = _any(
    r"""python, java(?:script)?, typescript, js, c\+\+, c#, rust, golang, in (?:go|c|r), ruby, php, kotlin, swift, haskell, scala, perl
    lua, matlab, bash, shell, powershell, \w*sql\w*, html, css, react, vue, node, express, django, flask, pandas, numpy, matplotlib
    pytorch, jquery, docker\w*, kubernetes, terraform, nginx, git, excel, yaml, regexp?, cron, linux"""
)
_ARTEFACT = _any(
    """function, method, class, script, program, code, pseudocode, snippet, query, regular expression, algorithm, unit tests?
    loop, component, endpoint, api, schema, makefile, docstring, command, struct, lambda, app, website, web ?page, array
    type hints, decorator, one-liner, recursive, bug, config, macro"""
)
_MAKE = _any(
    """write, create, make, generate, build, give, show, need, i need, i want, i'd (?:like|love), draft, compose, craft, produce
    design, develop, add, complete, finish, fix, convert, turn, port, review, sketch, parse, plot, automate, provide, construct"""
)
CODING = _search(
    rf"""^{_MAKE}\b.*\b(?:{_TECHNOLOGY}|{_ARTEFACT})(?! of\b)(?!.*\bhistory), ^(?:implement|refactor|debug|code|program|optimi[sz]e|script to|one-liner)
    ^(?!wh|is |does |in ).*\b(?:in|with|using) {_TECHNOLOGY}\W*$, my (?:\w+ )?{_ARTEFACT}, what'?s wrong with (?:this|my)"""
)
SOURCE_CODE = re.compile(r"```|\bdef \w+\(|\bfunction \w*\(|\) ?\{|=>|#include|\bSELECT .* FROM\b|\w+Error:")

_WORK = _any(
    """poems?, poetry, haikus?, sonnets?, limericks?, verses?, odes?, ballads?, couplets?, acrostics?, rhymes?, lullaby, raps?, songs?
    lyrics, jingles?, stor(?:y|ies), tales?, yarn, fables?, myth, fiction, fanfic, novel, screenplay, scene, skit, dialog(?:ue)?
    monologue, conversation, plot, backstory, characters?, quest, jokes?, puns?, riddles?, tongue twisters?, parody, pick-?up lines?
    toast, speech, eulogy, prayer, vows, letter, note, e-?mail, messages?, text, reply, response, card, invitation, apology, complaint
    reminder, announcement, tweet, post, caption, hashtags?, slogans?, taglines?, motto, headlines?, titles? for, ad, advert\\w*
    product description, mission statement, bio, diary, journal entry, review, menu, metaphors?, similes?, analogy, prompts?, excuses
    names? for, (?:band|team|user|pet|brand|company) ?names?, compliments?, greeting, affirmations?, pitch, children's book, game
    something (?:\\w+ )?(?:funny|sad|nice|sweet|scary|silly|romantic|creative|happy|inspiring|kind), superhero, villain"""
)
_IMAGINED = _any(
    """imaginary, fictional, fictitious, fantasy, made-up, make-believe, fake, magical, haunted, silly, funny, whimsical, catchy
    creative, flowery, poetic\\w*, as a poet, point of view of, perspective of, your (?:perfect|ideal|dream), for my (?:novel|story|game|book)"""
)
_EXPOSITION = _any(
    """essay, report, article, paragraph, entry, overview, introduction, explanation, definition, description of, history, timeline
    table, list, chart, comparison, analysis, profile, brief, guide, lesson, notes, quiz, flashcards?, abstract, sentences?, words
    lines, account, answer, formula, equation, guess, estimate, citations?, references, bibliography, json, explaining, describing"""
)
FICTION = _search(
    rf"""^(?!tell me wh)(?:{_MAKE}|tell|pen|spin|sing|do|share|recite|outline|continue|start|begin|think of|whip up|know any|got any|(?:could|can|may) i (?:have|get)|how about)\b(?:(?!\b(?:about|on|of the)\b).)*?\b{_WORK}
    ^(?:an? |another |one more )?(?:[\w-]+ )?{_WORK}(?= about| for| please|\W*$), ^(?:{_MAKE}|describe|name|list|tell|explain)\b(?! the (?!smell|sound|feel|taste)).*\b{_IMAGINED}
    ^(?:write|compose|draft|craft|create|make|generate|produce) (?:me |us )?(?:an?|some|something|\d+|two|three|five)\b(?!.*\b{_EXPOSITION}\b)
    ^(?!.*\b(?:which|whom)\b.*\?)(?:invent|imagine|suppose|pretend|brainstorm|narrate|roast|dream up|make up|think up|come up with|design|role-?play|act (?:as|like)|(?:speak|talk) (?:like|as|to)|you are an?|you're an?|let's(?! talk about)|once upon a time|make me (?:laugh|smile)|entertain|surprise me|describe your)"""
)

QUESTION = _search(
    """who, what, whats, wat, which, when, where, why, whose, whom, how, is, are, was, were, did, does, do(?! an?\\b), has, have, can
    (?:in|on|at|from|to|for|by|of|with|during|under|approximately|about|roughly) (?:which|what|whom|how)"""
)
LATE_QUESTION = _search("who, what, which, when, where, why, whose, whom, how")
FACT_REQUEST = _search(
    """tell (?:me|us), let's talk about, give (?:me )?an example, explain, describe, define, list, name, state, identify, compare, cite, quote, calculate, solve, give (?:me )?the
    remind me, teach me, walk me, brief me, show me the, look up, find, verify, confirm, check, estimate, extract, spell, discuss
    .*\\b(?:i|we|my)\\b.*\\b(?:know|wonder|wondering|curious|forgot|remember|asked(?: me)?|arguing|need|heard|read|says|said|told me)(?: about)? (?:who|what(?! to)|which|when|where|why|whether|how(?! to)|the|that)
    .*\\btell me (?:who|what|which|when|where|why|how|the), help me (?:remember|recall|understand|identify), (?:any idea|no clue)
    .*\\byou name, .*\\b(?:of|in|by|as) (?:which|what)(?! to| i), if you\\b.*(?:\\b(?:what|which|where|how)\\b.*|\\?)"""
)

_YEAR = r"(?:1\d|20)\d\d\b"
ASSERTION = re.compile(
    rf"""\b(?:(?:was|were) (?:\w+ )?(?:born|founded|built|invented|discovered|signed|published|released|established|completed|painted|written|elected)\b[^.]{{0,60}}?(?:\b{_YEAR}|\bby [A-Z])"""
    rf"""|(?:died|won|invented|discovered|founded|sank|ended|began|opened)\b[^.]{{0,50}}?\bin {_YEAR}"""
    r"""|(?:is|was) the capital of [A-Z]|capital of [A-Z][\w ]{1,30} is|population of (?:\w+ )?\d|\d ?(?:mg|milligrams)\b)"""
)
