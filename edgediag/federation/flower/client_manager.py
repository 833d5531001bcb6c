"""Tracks the connected sites for the server, and exchanges messages with them. A `site` is a Flower node ID."""

import time
from collections.abc import Callable, Iterable, Iterator
from itertools import zip_longest
from typing import TypeVar

from flwr.app import Message
from flwr.serverapp import Grid

from edgediag.federation.flower import envelope
from edgediag.progress import Reporter
from edgediag.spec.errors import InputError

Answer = TypeVar("Answer")
POLL_SECONDS = 0.5
_MAX_ATTEMPTS = 3
_OFFLINE_REASON = "It is offline."
_MAX_NAME_LENGTH, _MAX_REASON_LENGTH = 60, 500  # limits on text that a site supplies


class ClientManager:
    def __init__(self, grid: Grid, timeout: float, reporter: Reporter) -> None:
        self._grid = grid
        self._timeout = timeout
        self.reporter = reporter
        self._names: dict[int, str] = {}

    def format_label(self, site: int) -> str:
        return f"{self._names.get(site, 'A site')} (node {site})"

    def report_exclusion(self, site: int, reason: object) -> None:
        self.reporter.print_message(f"{self.format_label(site)} is left out. {str(reason)[:_MAX_REASON_LENGTH]}")

    def wait_for_sites(self, count: int) -> None:
        """Wait until `count` sites are online, or raise InputError after the timeout."""
        self.reporter.print_message(f"Waiting for {count} site{'s' * (count > 1)}.")
        for _ in self._iter_polls():
            if (online := len(list(self._grid.get_node_ids()))) >= count:
                return
        raise InputError(
            f"Only {online} of {count} sites connected in {self._timeout:g} s. Start the others, or lower sites."
        )

    def list_online_sites(self) -> list[int]:
        """Return the node IDs of the online sites that have sent their names, sorted by name."""
        online = set(self._grid.get_node_ids())
        for site in self._names.keys() - online:
            self.report_exclusion(site, _OFFLINE_REASON)
            del self._names[site]
        new_sites = online - self._names.keys()
        self._names |= self.send_request(
            envelope.NAME, b"", new_sites, lambda _, data: data.decode()[:_MAX_NAME_LENGTH]
        )
        return sorted(self._names, key=self.format_label)

    def send_request(
        self,
        message_type: str,
        request: bytes | Callable[[int], bytes],
        sites: Iterable[int],
        parse_reply: Callable[[int, bytes], Answer],
    ) -> dict[int, Answer]:
        """Send `request` to `sites`, and return the result of `parse_reply` for each valid reply, keyed by node ID.

        `request` is the payload, or a function from node ID to payload. `parse_reply` gets each node ID and reply as it
        arrives, and raises to reject the reply. A site without a valid reply is reported and omitted.
        """
        answers = {}
        for site, reply in self._exchange_messages(
            message_type, request if callable(request) else lambda _: request, list(sites)
        ):
            try:
                if reply.has_error():
                    raise InputError(reply.error.reason)
                answers[site] = parse_reply(site, envelope.unwrap_payload(reply))
            except InputError as error:
                self.report_exclusion(site, error)
            except Exception as error:  # a malformed reply can raise any exception
                self.report_exclusion(site, f"Its answer cannot be read: {type(error).__name__}: {error}")
        return answers

    def _exchange_messages(
        self, message_type: str, request: Callable[[int], bytes], sites: list[int]
    ) -> Iterator[tuple[int, Message]]:
        if not sites:
            return
        # A message expires with its round, so that a slow site does not spend time on outdated messages.
        messages = [
            Message(envelope.wrap_payload(request(site)), site, message_type, ttl=self._timeout) for site in sites
        ]
        message_ids = self._grid.push_messages(messages)
        pending = dict[str, int]()
        for site, message_id in zip_longest(sites, message_ids):
            if message_id:
                pending[message_id] = site
            else:
                self.report_exclusion(site, "The SuperLink did not take the message for it.")
        yield from self._pull_replies(pending)

    def _pull_replies(self, pending: dict[str, int]) -> Iterator[tuple[int, Message]]:
        """Poll until each site in `pending`, keyed by message ID, has replied, disconnected or timed out.

        The SuperLink sends no error reply for an offline node, so only the node list shows a disconnection. A site that
        reconnects stays in `disconnected`, since a restarted SuperNode has lost its message. Its reply is still
        accepted while another site is pending.
        """
        disconnected: set[int] = set()
        for _ in self._iter_polls() if pending else ():
            # Read the node list before the replies, so that a reply sent just before a disconnection is pulled.
            disconnected |= set(pending.values()).difference(self._grid.get_node_ids())
            for reply in self._grid.pull_messages(list(pending)):
                if (message_id := reply.metadata.reply_to_message_id) in pending:
                    yield pending.pop(message_id), reply
            if disconnected.issuperset(pending.values()):
                break
        timeout_reason = f"It gave no answer within the timeout of {self._timeout:g} s."
        for site in pending.values():
            self.report_exclusion(site, _OFFLINE_REASON if site in disconnected else timeout_reason)

    def _iter_polls(self) -> Iterator[None]:
        """Yield at once, and then every `POLL_SECONDS` until the timeout."""
        deadline = time.monotonic() + self._timeout
        yield
        while time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            yield

    def run_with_retries(self, description: str, attempt: Callable[[], Answer | None]) -> Answer:
        """Return the first result of `attempt` that is not None, which means that no site gave a usable reply.

        Raise InputError after `_MAX_ATTEMPTS` attempts. `description` names the step in the log.
        """
        for failures in range(_MAX_ATTEMPTS):
            if failures:
                self.wait_for_sites(1)
            self.reporter.print_message(f"{description}.")
            if (result := attempt()) is not None:
                return result
            self.reporter.print_message("No site gave a usable answer.")
        raise InputError(
            f"{description}: no usable answer in {_MAX_ATTEMPTS} attempts. Fix the sites that are named above, and "
            "start the same run again. Any finished round is saved."
        )
