import openai
from local import CHAT, MODEL, QUESTION, SHORT, Place, check_loop, get_weather

client = openai.OpenAI(base_url=f"{CHAT}/v1", api_key="none")
tools = [openai.pydantic_function_tool(Place, name="get_weather")]


def streamed_chat(**options):
    with client.chat.completions.stream(**options) as stream:
        return stream.get_final_completion()


for ask in (client.chat.completions.parse, streamed_chat):
    messages = [{"role": "user", "content": QUESTION}]
    assert ask(model=MODEL, messages=messages, response_format=Place, **SHORT).choices[0].message.parsed.city
    options = {"model": MODEL, "tools": tools, "temperature": 0}
    message = ask(messages=messages, tool_choice="required", parallel_tool_calls=False, **options).choices[0].message
    (call,) = message.tool_calls
    result = get_weather(call.function.parsed_arguments.city)
    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": result}]
    # These helpers raise if a reply is cut short, and a small model may ramble.
    check_loop(ask(messages=messages, stop=".", **options).choices[0].message.content)

options = {"model": MODEL, "temperature": 0, "max_output_tokens": 48}
assert client.responses.parse(input=QUESTION, text_format=Place, **options).output_parsed.city
items = [{"role": "user", "content": QUESTION}]
with client.responses.stream(
    input=items, tools=tools, tool_choice={"type": "function", "name": "get_weather"}, **options
) as stream:
    (call,) = stream.get_final_response().output
items += [
    call,
    {"type": "function_call_output", "call_id": call.call_id, "output": get_weather(call.parsed_arguments.city)},
]
check_loop(client.responses.parse(input=items, tools=tools, **options).output_text)
