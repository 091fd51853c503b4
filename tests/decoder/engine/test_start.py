"""What a decoder does before vLLM starts."""

import asyncio
import os
import signal
import socket
import subprocess
import sys

import pytest

from chiasm.decoder.cluster.nodes import num_local_ranks, takes_requests
from chiasm.decoder.cluster.ranks import Ranks
from chiasm.decoder.cluster.rendezvous import HERE, meet
from chiasm.decoder.engine import arguments, cpu_arguments
from chiasm.decoder.engine.folder import engine_folder
from chiasm.decoder.settings import LASTING_TMPDIR, DecoderSettings
from chiasm.models.checkpoint.files import Checkpoint
from chiasm.runtime.errors import StartupError
from chiasm.runtime.host.machine import free_port
from tests.support.engine_args import engine_args
from tests.support.processes import wait_until

KILLED_WITH_ITS_FOLDER = """
import os, sys
from chiasm.decoder.engine.folder import engine_folder
from chiasm.models.checkpoint.files import Checkpoint
with engine_folder(Checkpoint(sys.argv[1])) as folder:
    (folder / "leftover").touch()
    os.kill(os.getpid(), 9)
"""


def test_the_engines_folder_keeps_its_path_and_is_never_shared(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv(LASTING_TMPDIR, str(tmp_path))
    model = Checkpoint(str(tiny("aria")))
    killed = subprocess.run([sys.executable, "-c", KILLED_WITH_ITS_FOLDER, tiny("aria")])
    assert killed.returncode == -signal.SIGKILL
    (left,) = tmp_path.iterdir()
    with engine_folder(model) as first, engine_folder(model) as second:
        assert (first, list(first.iterdir())) == (left, [])
        assert second != first
    assert list(tmp_path.iterdir()) == []

    (elsewhere := tmp_path / "elsewhere").mkdir(0o700)
    first.symlink_to(elsewhere)
    second.mkdir(0o755)
    with engine_folder(model) as third:
        assert third not in (first, second)


async def test_nodes_go_on_only_when_all_are_there():
    port = free_port()

    def arrive(rank):
        return asyncio.create_task(meet(rank, 3, "127.0.0.1", port))

    nodes = [arrive(1), arrive(0)]
    await asyncio.to_thread(
        wait_until, lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0
    )
    for greeting in (HERE, b"GET / HTTP/1.1\r\n"):  # a node that died, and a stranger
        _, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(greeting)
        writer.close()
    done, _ = await asyncio.wait(nodes, timeout=1.5)
    assert not done
    await asyncio.wait_for(asyncio.gather(*nodes, arrive(2)), 10)
    (await asyncio.start_server(print, port=port)).close()  # it is free for vLLM


@pytest.fixture
def node(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))

    def role(family, flags, **options):
        options = DecoderSettings(engine_args=flags, **options)
        args = engine_args(tiny(family), tmp_path, options)
        return takes_requests(args) and num_local_ranks(args), args

    return role


@pytest.mark.parametrize(
    ("sizes", "ranks_by_node"),
    [
        ({"data_parallel_size": 8}, [8]),
        ({"data_parallel_size": 16}, [8, 8]),
        ({"data_parallel_size": 2, "tensor_parallel_size": 16}, [1, 0, 1, 0]),
        ({"pipeline_parallel_size": 2}, [1, 0]),
    ],
)
def test_which_nodes_take_requests_and_for_how_many_ranks(node, sizes, ranks_by_node):
    for rank, expected in enumerate(ranks_by_node):
        flags = f"--nnodes {len(ranks_by_node)} --node-rank {rank}"
        assert node("kimi-vl", flags, **sizes)[0] == expected


def test_the_engines_own_sizes_win(node):
    _, args = node("kimi-vl", "-dp 8 --tensor-parallel-size 1", tensor_parallel_size=8)
    assert (args.data_parallel_size, args.tensor_parallel_size) == (8, 1)


@pytest.mark.parametrize(
    ("flags", "options", "share"),
    [
        ("", {}, 0.92),
        ("", {"gpu_memory_utilization": 0.5}, 0.5),
        ("--gpu-memory-utilization 0.7", {"gpu_memory_utilization": 0.5}, 0.7),
    ],
)
def test_an_engine_never_takes_all_of_a_gpu_unasked(node, monkeypatch, flags, options, share):
    monkeypatch.setattr(arguments.current_platform, "is_cpu", lambda: False)
    _, args = node("smolvlm", flags, dtype="bfloat16", **options)
    assert args.gpu_memory_utilization == share


@pytest.mark.parametrize(
    ("family", "options", "complaint"),
    [
        ("aria", {"enable_expert_parallel": True}, "neither expert nor data"),
        ("qwen3.5", {"dtype": "float32"}, "needs --dtype bfloat16"),
    ],
)
def test_what_vllms_cpu_build_gets_wrong_is_refused(node, monkeypatch, family, options, complaint):
    node(family, "", **options)
    monkeypatch.setattr(cpu_arguments, "vllm_is_built_for_cpu", lambda: True)
    with pytest.raises(StartupError, match=complaint):
        node(family, "", **options)


@pytest.mark.parametrize(
    ("family", "flags", "complaint"),
    [
        ("smolvlm", "-dp 2 --nnodes 2", "without experts"),
        ("aria", "-dp 3 --nnodes 2", "cannot be spread"),
        ("aria", "-dp 2 --data-parallel-backend ray", "must be mp"),
    ],
)
def test_layouts_that_would_hang_are_refused(node, family, flags, complaint):
    with pytest.raises(StartupError, match=complaint):
        node(family, flags)


def test_a_conversation_leaves_its_rank_only_while_that_is_crowded():
    ranks, key = Ranks(4), b"conversation"
    with ranks.taking(key, 2) as home, ranks.taking(key, 20) as again:
        assert again == home
        with ranks.taking(key, 1) as spilled, ranks.taking(b"", 1) as keyless:
            assert len({home, spilled, keyless}) == 3
    with ranks.taking(key, 1) as later:
        assert later == home
