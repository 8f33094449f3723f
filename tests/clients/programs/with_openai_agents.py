import asyncio

import agents
import openai
from local import CHAT, MODEL, QUESTION, SHORT, Place, check_loop, get_weather


async def main():
    client = openai.AsyncOpenAI(base_url=f"{CHAT}/v1", api_key="none")
    agents.set_default_openai_client(client, use_for_tracing=False)
    # A plain name goes through the Responses API. The agent asks for a call only on its first turn.
    for model in (MODEL, agents.OpenAIChatCompletionsModel(MODEL, client)):
        settings = agents.ModelSettings(tool_choice="get_weather", **SHORT)
        tools = [agents.function_tool(get_weather)]
        agent = agents.Agent("Forecaster", instructions="Be brief.", model=model, tools=tools, model_settings=settings)
        check_loop((await agents.Runner.run(agent, QUESTION)).final_output)

        run = agents.Runner.run_streamed(agent, QUESTION)
        events = [event.data async for event in run.stream_events() if event.type == "raw_response_event"]
        assert "".join(x.delta for x in events if x.type == "response.output_text.delta") == run.final_output
        check_loop(run.final_output)

        reader = agents.Agent("Reader", model=model, output_type=Place)
        history = [*run.to_input_list(), {"role": "user", "content": "Which city was that?"}]
        assert (await agents.Runner.run(reader, history)).final_output.city


asyncio.run(main())
