"""A server on two hosts, which are network namespaces."""

import contextlib
import os
import sys

import psutil
import pytest

from mtnlg.errors import MtnlgError
from mtnlg_serve import LLM
from mtnlg_serve.executor.cpu_topology import HostInfo
from mtnlg_serve.executor.deployment import plan_deployment
from mtnlg_serve.settings import read_settings
from support import tiny
from support.namespaces import two_hosts
from support.servers import FOREVER, Server, events, is_gone, is_resting, wait_until

pytestmark = pytest.mark.slow
TOKENS = tiny.tokenizer().encode(tiny.TEXT[:400])
PROMPTS = [TOKENS[:1], TOKENS[:37], TOKENS[:33], TOKENS[50:66]]


@contextlib.contextmanager
def under_torchrun(hosts, model, *flags):
    with contextlib.ExitStack() as stack:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes", 2, "--master-addr", hosts.first.address]
        launchers = [
            host.command(*torchrun, "--node-rank", number, "--nproc-per-node", 2, "-m", "mtnlg_serve")
            for number, host in enumerate(hosts)
        ]
        yield [stack.enter_context(Server(model, *flags, wait=False, launcher=launcher)) for launcher in launchers]


@contextlib.contextmanager
def as_if_under_torchrun(hosts, *arguments):
    """With torchrun's variables but not its two processes, which take seconds to start. Each host has its arguments."""
    shared = {"TORCHELASTIC_RUN_ID": "none", "GROUP_WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    shared |= {"MASTER_ADDR": hosts.first.address, "MASTER_PORT": "29500"}
    with contextlib.ExitStack() as stack:
        servers = []
        for number, host in enumerate(hosts):
            launcher, env = host.command(sys.executable, "-m", "mtnlg_serve"), shared | {"GROUP_RANK": str(number)}
            server = Server(*arguments[number], wait=False, launcher=launcher, env=os.environ | env)
            servers.append(stack.enter_context(server))
        yield servers


def error_of(server):
    assert server.process.wait(60) == 1
    (line,) = [line for line in server.log().splitlines() if line.startswith("mtnlg-serve: error: ")]
    return line


def test_two_hosts_give_the_tokens_of_one_process_and_a_cut_link_ends_both(endless):
    options = {"max_tokens": 12, "n": 2, "seed": 3, "ignore_eos": True}
    with LLM(endless.folder, threads=1) as llm:
        expected = [reply.text for reply in llm.generate(PROMPTS, **options)]
    flags = ("--tp", 2, "--pp", 2, "--step-tokens", 24)
    with two_hosts() as hosts, under_torchrun(hosts, endless.folder, *flags) as (first, second), hosts.first.entered():
        first.connect()
        assert "4 ranks in 2 stages on 2 hosts" in first.banner
        assert [choice["text"] for choice in first.post(prompt=PROMPTS, **options).json()["choices"]] == expected
        everyone = [psutil.Process(pid) for host in hosts for pid in host.processes()]
        wait_until(lambda: is_resting(everyone))
        with first.stream(prompt="a", **FOREVER) as response:
            stream = events(response)
            next(stream)
            hosts.cut()
            assert "Host 1 (192.0.2.2) has not answered" in list(stream)[-1]["error"]["message"]
        assert "Host 1 (192.0.2.2) has not answered" in error_of(first)
        assert "Host 0 (192.0.2.1) has not answered" in error_of(second)
        wait_until(lambda: all(map(is_gone, everyone)))


@pytest.mark.parametrize(
    ("layout", "victim"), [("--pp", "the second host's worker"), ("--tp", "the first host's server")]
)
def test_a_killed_process_ends_every_host(endless, layout, victim):
    arguments = (endless.folder, layout, 2, "--backend", "torch")
    with two_hosts() as hosts, as_if_under_torchrun(hosts, arguments, arguments) as servers, hosts.first.entered():
        first, second = servers
        first.connect()
        workers = [*first.workers(), *second.workers()]
        text = first.post(prompt=TOKENS[:20], max_tokens=8, temperature=0).json()["choices"][0]["text"]
        assert text == tiny.tokenizer().decode(endless.greedy(TOKENS[:20], 8))
        with first.stream(prompt="a", **FOREVER) as response:
            stream = events(response)
            next(stream)
            if victim.endswith("worker"):
                workers[1].kill()
                assert "Host 1 (192.0.2.2): Rank 1 was ended by signal 9" in list(stream)[-1]["error"]["message"]
                assert all("Rank 1 was ended by signal 9" in error_of(server) for server in servers)
            else:
                first.process.kill()
                assert "Host 0 (192.0.2.1) has gone" in error_of(second)
        wait_until(lambda: all(map(is_gone, workers)), 5)
        assert "Traceback" not in first.log() + second.log()


def test_hosts_with_different_weights_refuse_to_serve(gpt2, tmp_path):
    tiny.save_hf_model(tmp_path, seed=1)
    with two_hosts() as hosts, as_if_under_torchrun(hosts, (gpt2.folder, "--pp", 2), (tmp_path, "--pp", 2)) as servers:
        assert all("Host 1 (192.0.2.2) has the model" in error_of(server) for server in servers)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tp": 3}, "do not divide among 2 hosts"),
        ({"tp": 4, "backend": "cpu"}, "Use --tp 2 --pp 2, or --backend torch"),
    ],
)
def test_a_layout_that_the_hosts_cannot_hold_is_refused(gpt2, options, words):
    with pytest.raises(MtnlgError, match=words):
        plan_deployment(gpt2.folder, read_settings(**options), HostInfo(host=0, hosts=2))
