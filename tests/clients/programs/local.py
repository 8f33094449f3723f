"""What the programs share: the servers' addresses, and a question for a tool."""

import os
from typing import Literal

from pydantic import BaseModel

CHAT, EMBEDDER, RERANKER = os.environ["SERVERS"].split()
MODEL = "tiny"
QUESTION = "What is the weather in Paris?"
TOO_LONG = "word " * 9000
SHORT = {"temperature": 0, "max_tokens": 48}

City = Literal["Paris", "Rome"]
calls = []


class Place(BaseModel):
    """The city that the user asks about."""

    city: City


def get_weather(city: City) -> str:
    """Gives the weather in a city."""
    calls.append(city)
    return f"It is sunny in {city}, at 21 degrees."


def check_loop(answer):
    """The tool has run since the last check, and the model has then answered."""
    assert calls, "the tool never ran"
    assert isinstance(answer, str)
    assert answer.strip()
    calls.clear()
