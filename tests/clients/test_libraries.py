"""Each program in programs/ does its library's usual job against real servers, and may reach nothing else."""

import subprocess
from pathlib import Path

import pytest

from support import tiny
from support.berts import Bert
from support.servers import Server

pytestmark = [pytest.mark.clients, pytest.mark.hub, pytest.mark.slow]
PROGRAMS = Path(__file__).with_name("programs")
QUIET = {"LITELLM_OFFLINE_MODE": "True", "OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false"}


@pytest.fixture(scope="module")
def servers(clients_bin, tmp_path_factory):
    embedder, reranker = Bert(tmp_path_factory.mktemp("embedder")).folder, tmp_path_factory.mktemp("reranker")
    tiny.save_hf_bert(reranker, "ForSequenceClassification", num_labels=1)
    with Server("HuggingFaceTB/SmolLM2-135M-Instruct") as chat, Server(embedder) as first, Server(reranker) as second:
        yield chat, first, second
        assert not chat.complaints() + first.complaints() + second.complaints()


def run(clients_bin, program, servers, home):
    # Nothing is inherited: a proxy's address, a key or a tracing flag would send the library elsewhere.
    environment = QUIET | {"HOME": str(home), "SERVERS": " ".join(server.url for server in servers)}
    command = [clients_bin / "python", PROGRAMS / "run_guarded.py", program]
    return subprocess.run(command, env=environment, cwd=home, capture_output=True, text=True)


@pytest.mark.parametrize("program", sorted(PROGRAMS.glob("with_*.py")), ids=lambda path: path.stem)
def test_a_library_does_its_usual_job(clients_bin, servers, program, tmp_path):
    result = run(clients_bin, program, servers, tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_program_is_ended_before_it_reaches_a_server_that_it_was_not_given(clients_bin, servers, tmp_path):
    program = tmp_path / "stray.py"
    program.write_text(f"import urllib.request\nurllib.request.urlopen('{servers[0].url}/health')")
    assert run(clients_bin, program, servers, tmp_path).returncode == 0
    assert "none of the test's servers" in run(clients_bin, program, servers[1:], tmp_path).stderr
