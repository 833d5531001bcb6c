"""How ClientManager waits for replies, against a Grid that follows a script."""

from dataclasses import dataclass

import pytest

pytest.importorskip("flwr", reason="the flower extra is not installed")

from flwr.app import Message

from edgediag.federation.flower import client_manager, envelope
from edgediag.progress import Reporter
from tests.federation.flower_sites import set_task_identity

NORTH, SOUTH = 11, 12
SOUTH_OFFLINE = "A site (node 12) is left out. It is offline.\n"


@dataclass(frozen=True)
class LinkState:
    online: tuple[int, ...]
    replied: tuple[int, ...] = ()


class ScriptedGrid:
    """Each read of the node list or of the replies consumes one of `states`. A read after the last one fails."""

    def __init__(self, states):
        self.states, self._messages = list(states), {}

    def _pop_state(self):
        assert self.states, "ClientManager kept polling after the last scripted state."
        return self.states.pop(0)

    def get_node_ids(self):
        return self._pop_state().online

    def push_messages(self, messages):
        for message in messages:
            message_id = message.metadata.__dict__["_message_id"] = str(message.metadata.dst_node_id)
            self._messages[message_id] = message
        return list(self._messages)

    def pull_messages(self, message_ids):
        replied = [str(node_id) for node_id in self._pop_state().replied if str(node_id) in message_ids]
        return [Message(envelope.wrap_payload(b"reply"), reply_to=self._messages[message_id]) for message_id in replied]


def build_poll(online, replied=()):
    """Return the states of one poll during which nothing changes."""
    return [LinkState(online, replied)] * 2


@pytest.fixture
def query_sites(monkeypatch):
    """Return a function that queries NORTH and SOUTH, and returns the node IDs whose replies were read."""
    set_task_identity(monkeypatch)
    monkeypatch.setattr(client_manager, "POLL_SECONDS", 0)

    def query(states, timeout=1800):
        clients = client_manager.ClientManager(ScriptedGrid(states), timeout, Reporter(True))
        return set(clients.send_request(envelope.UPDATE, b"", [NORTH, SOUTH], lambda _, data: data))

    return query


def test_request_ends_at_poll_that_finds_last_pending_site_offline(query_sites, capsys):
    assert query_sites(build_poll((NORTH, SOUTH), (NORTH,)) + build_poll((NORTH,))) == {NORTH}
    assert capsys.readouterr().err == SOUTH_OFFLINE


def test_online_site_is_awaited_after_another_goes_offline(query_sites):
    assert query_sites(build_poll((NORTH,)) * 3 + build_poll((NORTH,), (NORTH,))) == {NORTH}


def test_request_ends_when_every_site_is_offline(query_sites):
    assert query_sites(build_poll(())) == set()


def test_reply_sent_just_before_disconnection_is_read(query_sites, capsys):
    # SOUTH replies and disconnects between the two reads of the first poll.
    states = [LinkState((NORTH, SOUTH), (NORTH,)), LinkState((NORTH,), (NORTH, SOUTH))]
    assert query_sites(states) == {NORTH, SOUTH}
    assert capsys.readouterr().err == ""


def test_stored_reply_of_offline_site_is_read(query_sites):
    assert query_sites(build_poll((NORTH,), (NORTH, SOUTH))) == {NORTH, SOUTH}


def test_reconnected_site_can_reply_while_another_is_pending(query_sites, capsys):
    states = build_poll((NORTH,)) + build_poll((NORTH, SOUTH), (SOUTH,)) + build_poll((NORTH, SOUTH), (NORTH,))
    assert query_sites(states) == {NORTH, SOUTH}
    assert capsys.readouterr().err == ""


def test_restarted_site_is_not_awaited(query_sites, capsys):
    assert query_sites(build_poll((NORTH,)) + build_poll((NORTH, SOUTH), (NORTH,))) == {NORTH}
    assert capsys.readouterr().err == SOUTH_OFFLINE


def test_timeout_reports_slow_and_offline_sites_differently(query_sites, capsys):
    query_sites(build_poll((NORTH,)), timeout=1e-12)
    north_timeout = "A site (node 11) is left out. It gave no answer within the timeout of 1e-12 s.\n"
    assert capsys.readouterr().err == north_timeout + SOUTH_OFFLINE
