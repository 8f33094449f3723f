import anthropic
from local import CHAT, MODEL, QUESTION, Place, check_loop, get_weather

client = anthropic.Anthropic(base_url=CHAT, api_key="none")
options = {"model": MODEL, "max_tokens": 48, "messages": [{"role": "user", "content": QUESTION}]}
options["extra_body"] = {"temperature": 0}

assert client.messages.parse(output_format=Place, **options).parsed_output.city
for stream in (False, True):
    tools, first_turn = [anthropic.beta_tool(get_weather)], {"type": "tool", "name": "get_weather"}
    runner = client.beta.messages.tool_runner(
        tools=tools, tool_choice=first_turn, stream=stream, max_iterations=3, **options
    )
    for _ in runner:
        runner.set_messages_params(lambda params: {**params, "tool_choice": {"type": "auto"}})
    check_loop(runner.until_done().content[0].text)
