"""The real Codex CLI and Claude Code, set up as docs/agents.md says, over a scripted decoder."""

import os
import socket
import subprocess
from pathlib import Path

import pytest

from chiasm.runtime.errors import Overloaded
from tests.support import manual
from tests.support.photos import noise
from tests.support.replies import qwen_call
from tests.support.scripted import scripted_stack

pytestmark = pytest.mark.clients

ROOT = Path(__file__).parents[2]
MODULES = ROOT / ".tools/clients/node_modules"
TASK = "Mend the typing mistake in notes.txt."
PATCH = "*** Begin Patch\n*** Update File: notes.txt\n@@\n-teh cat\n+the cat\n*** End Patch\n"


@pytest.fixture(scope="module")
def stack(tiny):
    assert [name for _, name in socket.if_nameindex() if is_up(name)] == ["lo"], (
        "use make test-clients"
    )
    options = {"served_model_name": "chat,gpt-5.5", "api_key": "KEY"}
    with scripted_stack(
        tiny("qwen3-vl"), log_level="info", gateway=options, max_model_len=262144
    ) as own:
        yield own


def is_up(interface):
    return bool(subprocess.check_output(["ip", "link", "show", "up", "dev", interface]))


@pytest.fixture
def work(tmp_path):
    (folder := tmp_path / "work").mkdir()
    (folder / "notes.txt").write_text("teh cat\n")
    noise((128, 96)).save(folder / "photo.png")
    return folder


def from_the_manual(stack, language, word):
    return manual.block(language, "agents.md", word).replace(manual.URL, stack.url)


def finish(stack, work, calls, command, **variables):
    """The model is overloaded once, then makes these calls in turn, and then says so."""
    refusals = [Overloaded("Full.")]

    def reply_to(prompt):
        if "<tools>" not in prompt and calls[0][0] not in prompt:  # such as for a title
            return "A title"
        if refusals:
            raise refusals.pop()
        step = prompt.partition(TASK)[2].count("<tool_response>")
        return qwen_call(*calls[step]) if step < len(calls) else "All done."

    stack.decoder.replies(reply_to)
    variables |= {"PATH": os.environ["PATH"], "HOME": str(work.parent)}
    options = {"cwd": work, "env": variables, "stdin": subprocess.DEVNULL, "timeout": 120}
    done = subprocess.run(["sh", "-c", command], capture_output=True, text=True, **options)
    print(done.stdout, done.stderr)
    assert (done.returncode, done.stdout.strip()) == (0, "All done.")
    assert (work / "notes.txt").read_text() == "the cat\n"
    last = max(stack.decoder.starts, key=lambda start: len(start.token_ids))
    assert len(last.spans) == 1
    assert "4242" in stack.decoder.tokenizer.decode(last.token_ids)


@pytest.mark.parametrize("model", ["chat", "gpt-5.5"])
def test_codex_runs_a_command_looks_and_edits(stack, work, model):
    """For a model that it knows, Codex offers apply_patch as a custom tool."""
    (home := work.parent / ".codex").mkdir()
    settings = from_the_manual(stack, "toml", "model_provider")
    (home / "config.toml").write_text(settings.replace('"chat"', f'"{model}"'))
    calls = [("exec_command", {"cmd": "echo $((42 * 101))"}), ("view_image", {"path": "photo.png"})]
    if model == "chat":
        calls.append(("exec_command", {"cmd": f"apply_patch <<'END'\n{PATCH}END"}))
    else:
        calls.append(("apply_patch", {"input": PATCH}))
    command = f"{MODULES}/.bin/codex exec --skip-git-repo-check -s danger-full-access '{TASK}'"
    finish(stack, work, calls, command, CHIASM_API_KEY="KEY")


def test_claude_code_runs_a_command_looks_and_edits(stack, work):
    notes = {"file_path": str(work / "notes.txt")}
    calls = [
        ("Bash", {"command": "expr 4200 + 42"}),
        ("Read", {"file_path": str(work / "photo.png")}),
        ("Read", notes),
        ("Edit", notes | {"old_string": "teh", "new_string": "the"}),
    ]
    (program,) = MODULES.glob("@anthropic-ai/claude-code-linux-*/claude")
    command = f"{program} -p '{TASK}' --allowedTools Bash Read Edit"
    finish(stack, work, calls, from_the_manual(stack, "sh", "ANTHROPIC_BASE_URL") + command)
