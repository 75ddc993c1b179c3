"""Chunks and citations in the prompts that RAG frameworks and APIs really build."""

import os

import pytest

from comeagain.engine.prompt import Message, Prompt
from comeagain.runtime.dialects.anthropic import Messages
from support.citations import BIKES, PASSAGES, QUESTION, Check, spans_of

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


def langchain_documents():
    from langchain_core.documents import Document

    return [Document(text, metadata={"source": name}) for name, text in PASSAGES.items()]


def langchain_retriever_tool():
    from langchain_core.prompts import PromptTemplate
    from langchain_core.runnables import RunnableLambda
    from langchain_core.tools import create_retriever_tool

    layout = PromptTemplate.from_template("Content: {page_content}\nSource: {source}")
    retriever = RunnableLambda(lambda query: langchain_documents())
    result = create_retriever_tool(retriever, "search", "Searches.", document_prompt=layout).invoke(QUESTION)
    return Prompt((Message("user", QUESTION), Message("tool", result)))


def langchain_chain():
    """A retriever that is piped straight into a prompt leaves Python's spelling of its documents there."""
    from langchain_core.prompts import ChatPromptTemplate

    template = ChatPromptTemplate.from_template(
        "Answer from this context:\n{context}\n\nQuestion: {question}"
    )
    (message,) = template.format_messages(context=langchain_documents(), question=QUESTION)
    return Prompt.of(message.text)


def llama_index(cites):
    from llama_index.core import Document, SummaryIndex
    from llama_index.core.llms import MockLLM
    from llama_index.core.query_engine import CitationQueryEngine

    index = SummaryIndex(
        [Document(text=text, metadata={"file_name": name}) for name, text in PASSAGES.items()]
    )
    # This model answers with its prompt.
    model = MockLLM()
    engine = CitationQueryEngine.from_args(index, llm=model) if cites else index.as_query_engine(llm=model)
    return Prompt.of(str(engine.query(QUESTION)))


def haystack(template):
    os.environ["HAYSTACK_TELEMETRY_ENABLED"] = "False"
    from haystack import Document
    from haystack.components.builders import PromptBuilder

    documents = [Document(content=text, meta={"name": name}) for name, text in PASSAGES.items()]
    builder = PromptBuilder(template, required_variables="*")
    return Prompt.of(builder.run(documents=documents, query=QUESTION)["prompt"])


HAYSTACK = """
    Documents:
    {% for doc in documents %}
        Document {{ loop.index }}:
        Document name: {{ doc.meta['name'] }}
        {{ doc.content }}
    {% endfor %}

    Question: {{ query }}
    Answer:
    """


def open_webui():
    """Its instructions have a tag that is never closed, and a file's chunks share one number."""
    chunks = [
        (1, "dogs.md", PASSAGES["dogs.md"]),
        (2, "bikes.md", "Racks are on deck two."),
        (2, "bikes.md", BIKES),
    ]
    sources = "\n".join(f'<source id="{n}" name="{name}">{text}</source>' for n, name, text in chunks)
    task = 'Cite as [id] if the <source> tag has one (e.g., <source id="1">), as in [1], [3].'
    return Prompt.of(
        f"### Task:\n{task}\n\n### Output:\nBe clear.\n\n<context>\n{sources}\n</context>\n\n{QUESTION}"
    )


def anthropic(block):
    blocks = [*(block(name, text) for name, text in PASSAGES.items()), {"type": "text", "text": QUESTION}]
    return Messages(
        {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": blocks}]}
    ).prompt(())


def search_result(name, text):
    content = [{"type": "text", "text": text}]
    return {
        "type": "search_result",
        "title": name,
        "source": f"https://ferry.test/{name}",
        "content": content,
    }


def document(name, text):
    return {
        "type": "document",
        "title": name,
        "source": {"type": "text", "media_type": "text/plain", "data": text},
    }


BY_FILE, BY_NUMBER = ("bikes.md", "dogs.md", "fares.md"), ("2", "1", "7")


@pytest.mark.parametrize(
    ("build", "source", "names"),
    [
        (langchain_retriever_tool, "bikes.md", BY_FILE),
        (langchain_chain, "bikes.md", BY_FILE),
        (lambda: llama_index(cites=False), "bikes.md", BY_FILE),
        (lambda: llama_index(cites=True), "[2] bikes.md", BY_NUMBER),
        (lambda: haystack(HAYSTACK), "[2] bikes.md", BY_NUMBER),
        (open_webui, "[2] bikes.md", ("2", "1", "3")),
        (lambda: anthropic(search_result), "bikes.md", BY_NUMBER),
        (lambda: anthropic(document), "bikes.md", BY_FILE),
    ],
    ids=[
        *("LangChain's retriever tool", "LangChain's chain", "LlamaIndex", "LlamaIndex with citations"),
        *("Haystack", "Open WebUI", "Anthropic's search results", "Anthropic's documents"),
    ],
)
async def test_quotes_name_their_chunk_and_wrong_citations_are_marked(build, source, names):
    prompt = build()
    right, *wrong = [await Check(prompt)(f"{BIKES[:-1]} [{name}].") for name in names]
    (sentence,) = right.report.sentences
    assert (right.spans, sentence.source, sentence.quote.removeprefix("Content: ")) == ([], source, BIKES)
    assert list(map(spans_of, wrong)) == [[("citation", f"[{name}]", source)] for name in names[1:]]
