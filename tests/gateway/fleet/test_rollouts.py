"""Revisions that share a name, and a list that changes while requests run."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import count
from threading import Event

import pytest

from chiasm.models.checkpoint.files import Checkpoint
from chiasm.runtime.errors import Unavailable
from tests.support.fleet import FleetGateway, entry
from tests.support.photos import noise, user
from tests.support.processes import wait_until
from tests.support.replies import CHAT, HELLO, error_of, events
from tests.support.scripted import ScriptedDecoder


class Rollout(FleetGateway):
    def decoder(self, name, **description):
        decoder = ScriptedDecoder(self.smol.model, weights_id=name, **description)
        decoder.says(name)
        decoder.name = name
        return decoder

    def entry(self, decoder, **more):
        own = {"id": decoder.name, "preprocessor_peers": self.smol.preprocessor.address}
        return entry(decoder, "chat", model_from_peers=True, **own | more)

    def weighs(self, **weights):
        self.lists(*(self.entry(getattr(self, name), weight=w) for name, w in weights.items()))

        def has_them():
            return {n: v["weight"] for n, v in self.variants().items() if v["ready"]} == weights

        wait_until(has_them, 60)

    def says(self, *messages):
        """Which decoder answers. The reply must name that one."""
        reply = self.chat(*messages, model="chat")
        answer = reply.choices[0].message.content
        assert reply.system_fingerprint.startswith(f"{answer}-")
        return answer


@pytest.fixture(scope="module")
def running_rollout(scripted, tmp_path_factory):
    smol = scripted("smolvlm")
    with ExitStack() as running:
        folder = tmp_path_factory.mktemp("rollout")
        gateway = running.enter_context(Rollout(folder, [entry(smol.decoder, "chat")]))
        gateway.smol = smol
        gateway.old, gateway.new = (
            running.enter_context(gateway.decoder(n)) for n in ("old", "new")
        )
        yield gateway


@pytest.fixture
def rollout(running_rollout):
    running_rollout.old.says("old")
    running_rollout.new.says("new")
    return running_rollout


@contextmanager
def steady_load(gateway):
    """Yields the count of answers so far. A failed request fails the block."""
    done, answers, numbers = Event(), Counter(), count()

    def ask():
        while not done.is_set():
            answers[gateway.says(user(noise((32, 32), 1), str(next(numbers)), detail="low"))] += 1
            done.wait(0.01)

    with ThreadPoolExecutor(2) as pool:
        clients = [pool.submit(ask) for _ in range(2)]
        try:
            yield answers
        finally:
            done.set()
            for client in clients:
                client.result()


def test_conversations_are_shared_by_weight_and_stay_where_they_began(rollout):
    def shared_out():
        return [rollout.says(user(f"Question {n}")) for n in range(120)]

    rollout.weighs(old=3, new=1)
    before = shared_out()
    assert 16 <= before.count("new") <= 44  # three standard deviations around 30
    later = [{"role": "assistant", "content": "So."}, user("And then?")]
    for n in range(20):
        system = {"role": "system", "content": f"The time is {n}."}
        assert (
            rollout.says(system, {"role": "user", "content": f"Question {n}"}, *later) == before[n]
        )
    pages = [user("Read this.", noise((32, 32), seed), detail="low") for seed in range(24)]
    assert set(map(rollout.says, pages)) == {"old", "new"}

    rollout.weighs(old=1, new=3)
    moves = set(zip(before, shared_out(), strict=True))
    assert moves == {("old", "old"), ("old", "new"), ("new", "new")}


def test_every_api_says_which_answered(rollout):
    rollout.weighs(old=0, new=1)
    known = {name: variant["system_fingerprint"] for name, variant in rollout.variants().items()}
    assert known["old"].partition("-")[2] != known["new"].partition("-")[2]
    bodies = {
        CHAT: {"messages": HELLO},
        "/v1/completions": {"prompt": "Hello"},
        "/v1/responses": {"input": "Hello"},
        "/v1/messages": {"messages": HELLO, "max_tokens": 9},
    }
    for path, body in bodies.items():
        assert rollout.http.post(path, json=body).json()["system_fingerprint"] == known["new"]
        first = events(rollout.http.post(path, json=body | {"stream": True}))[0]
        assert (
            first.get("response", first.get("message", first))["system_fingerprint"] == known["new"]
        )


def test_a_revision_comes_and_goes_with_no_failed_request(rollout):
    rollout.weighs(old=1)
    late = rollout.decoder("late")
    with steady_load(rollout) as answers:
        rollout.lists(rollout.entry(rollout.old, weight=0), rollout.entry(late))
        wait_until(lambda: "late" in rollout.variants())
        before = answers["old"]
        wait_until(lambda: answers["old"] > before + 5)  # it stands by while the other starts
        with late:
            wait_until(lambda: answers["late"] > 5)
        # Its decoder has gone before the list says so, as in a roll-back by Helm.
        before = answers["old"]
        wait_until(lambda: answers["old"] > before + 5)
        rollout.lists(rollout.entry(rollout.new))  # the old one serves until this is loaded
        wait_until(lambda: answers["new"] > 5)
    wait_until(lambda: {s.labels["variant"] for s in _peers(rollout)} == {"new"})


def _peers(gateway):
    return [sample for sample in gateway.metrics() if sample.name == "chiasm_peers"]


def test_entries_that_were_replaced_do_not_pile_up_while_preprocessors_are_down(rollout):
    for name in ("first", "second"):
        rollout.lists(entry(rollout.old, "lone", id=name, model_from_peers=True))
        rollout.wait_for(name)
    wait_until(lambda: {s.labels["variant"] for s in _peers(rollout)} == {"second"})


def test_a_stream_outlives_its_entry(rollout):
    rollout.weighs(old=1)
    rollout.old.says(" one" * 600)
    rollout.old.pause_s = 0.1  # until the list has changed, however long that takes
    try:
        with rollout.chat(*HELLO, model="chat", stream=True, max_tokens=999) as stream:
            next(stream)
            rollout.weighs(new=1)
            assert rollout.old.num_active == 1
            rollout.old.pause_s = 0
            assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == " one" * 600
    finally:
        rollout.old.pause_s = 0


def test_a_request_moves_to_the_other_revision_only_before_the_client_has_seen_a_token(rollout):
    rollout.weighs(old=0, new=1)
    rollout.new.says("half", then=Unavailable("It is going."))
    assert rollout.says(*HELLO) == "old"
    *_, last = events(rollout.http.post(CHAT, json={"messages": HELLO, "stream": True}))
    assert last["error"]["code"] == "stream_interrupted"
    assert len(rollout.old.starts) == 1


def test_a_list_that_cannot_be_read_changes_nothing(rollout):
    rollout.weighs(old=1)
    rollout.file.write_text("models:\n  - model: [")
    wait_until(lambda: rollout.metric("chiasm_reload_failed", flag="models"))
    assert rollout.says(*HELLO) == "old"
    assert error_of(rollout.http.post(CHAT, json={"model": "x", "messages": HELLO}), 404)


def test_decoders_that_move_to_another_commit_bring_its_template(rollout, tmp_path):
    first, second = (rollout.decoder("own", commit=commit) for commit in "ab")
    template = tmp_path / "chat_template.jinja"
    template.write_text("Changed: " + Checkpoint(first.model).chat_template())
    second._model_files = [*(f for f in second._model_files if "template" not in f.name), template]
    with first:
        rollout.lists(rollout.entry(first, decoder_peers=f"{first.address},{second.address}"))
        wait_until(lambda: {n: v["ready"] for n, v in rollout.variants().items()} == {"own": True})
        assert rollout.says(*HELLO) == "own"

    def sends_the_new_prompt():
        reply = rollout.http.post(CHAT, json={"messages": HELLO})
        return reply.is_success and "Changed: " in second.prompt

    with second:
        wait_until(sends_the_new_prompt)
