import asyncio

from local import CHAT, MODEL, QUESTION, SHORT, Place, check_loop, get_weather
from pydantic_ai import Agent, NativeOutput
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider


def call_first(context):
    return SHORT | {"tool_choice": "required" if context.run_step == 1 else "auto", "parallel_tool_calls": False}


async def main():
    provider = OpenAIProvider(base_url=f"{CHAT}/v1", api_key="none")
    chat, responses = OpenAIChatModel(MODEL, provider=provider), OpenAIResponsesModel(MODEL, provider=provider)
    messages = AnthropicModel(MODEL, provider=AnthropicProvider(base_url=CHAT, api_key="none"))
    for model in (chat, responses, messages):
        agent = Agent(model, instructions="Be brief.", tools=[get_weather], model_settings=call_first)
        first = await agent.run(QUESTION)
        check_loop(first.output)
        async with agent.run_stream(QUESTION) as stream:
            check_loop(await stream.get_output())
        reader = Agent(model, output_type=Place, model_settings={"parallel_tool_calls": False})
        assert (await reader.run("Which city was that?", message_history=first.all_messages())).output.city
    for model in (chat, responses):
        assert (await Agent(model, output_type=NativeOutput(Place)).run(QUESTION)).output.city


asyncio.run(main())
