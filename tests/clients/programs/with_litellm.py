import json

import litellm
from local import CHAT, EMBEDDER, MODEL, QUESTION, SHORT, TOO_LONG, Place, check_loop, get_weather

FUNCTION = {"name": "get_weather", "description": get_weather.__doc__, "parameters": Place.model_json_schema()}
TOOLS = [{"type": "function", "function": FUNCTION}]
CHOICE = {"type": "function", "function": {"name": "get_weather"}}
ROUTES = {"openai": f"{CHAT}/v1", "hosted_vllm": f"{CHAT}/v1", "openai/responses": f"{CHAT}/v1", "anthropic": CHAT}


def streamed(**options):
    return litellm.stream_chunk_builder(list(litellm.completion(stream=True, **options)))


for provider, base in ROUTES.items():
    print(provider)
    options = {"model": f"{provider}/{MODEL}", "api_base": base, "api_key": "none", **SHORT}
    for ask in (litellm.completion, streamed):
        messages = [{"role": "user", "content": QUESTION}]
        message = ask(messages=messages, tools=TOOLS, tool_choice=CHOICE, **options).choices[0].message
        messages.append(message)
        for call in message.tool_calls:
            result = get_weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "name": call.function.name, "content": result})
        check_loop(ask(messages=messages, tools=TOOLS, **options).choices[0].message.content)
    reply = litellm.completion(messages=messages[:1], response_format=Place, **options)
    Place.model_validate_json(reply.choices[0].message.content)
    try:
        litellm.completion(messages=[{"role": "user", "content": TOO_LONG}], **options)
    except litellm.ContextWindowExceededError:
        continue
    raise AssertionError("a prompt beyond the context was accepted")

options = {"model": f"openai/{MODEL}", "api_base": f"{CHAT}/v1", "api_key": "none", "max_output_tokens": 8}
events = list(litellm.responses(input=QUESTION, stream=True, **options))
text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
assert text == events[-1].response.output_text

vectors = litellm.embedding(f"openai/{MODEL}", ["a cat", "a dog"], api_base=f"{EMBEDDER}/v1", api_key="none")
assert len(vectors.data) == 2
