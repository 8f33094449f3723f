import functools
import operator

from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from local import CHAT, EMBEDDER, MODEL, QUESTION, SHORT, Place, check_loop, get_weather

weather = tool(get_weather)


def invoke(model, messages):
    return model.invoke(messages)


def stream(model, messages):
    return functools.reduce(operator.add, model.stream(messages))


for use_responses_api in (False, True):
    model = ChatOpenAI(base_url=f"{CHAT}/v1", api_key="none", model=MODEL, use_responses_api=use_responses_api, **SHORT)
    for ask in (invoke, stream):
        messages = [HumanMessage(QUESTION)]
        reply = ask(model.bind_tools([weather], tool_choice="get_weather"), messages)
        messages += [reply, *map(weather.invoke, reply.tool_calls)]
        check_loop(ask(model.bind_tools([weather]), messages).text)
    for method in ("json_schema", "function_calling"):
        assert model.with_structured_output(Place, method=method).invoke(QUESTION).city

# By default it would send tiktoken's ids, which are not this model's.
embeddings = OpenAIEmbeddings(base_url=f"{EMBEDDER}/v1", api_key="none", model=MODEL, check_embedding_ctx_length=False)
first, second = embeddings.embed_documents(["a cat", "the weather"])
assert max(abs(x - y) for x, y in zip(embeddings.embed_query("a cat"), first, strict=True)) < 1e-4
assert first != second
