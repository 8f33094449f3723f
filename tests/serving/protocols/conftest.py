import pytest

from support.scripted_model import save_scripted_model
from support.servers import Server


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    with Server(
        save_scripted_model(tmp_path_factory.mktemp("scripted")), "--threads", 1, "--api-key", "none"
    ) as running:
        running.http.headers["authorization"] = "Bearer none"
        yield running
        assert not running.complaints()


@pytest.fixture
def chat_tokens(scripted):
    """The length of the prompt that the chat route builds from the same conversation."""

    def count(messages, **fields):
        response = scripted.http.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 1, **fields})
        return response.raise_for_status().json()["usage"]["prompt_tokens"]

    return count
