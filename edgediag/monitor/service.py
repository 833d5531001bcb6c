"""The monitor's main loop. It starts the sources and outputs, and diagnoses all machines in turn on one thread."""

import contextlib
import os
import queue
import shutil
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

from edgediag.monitor.clips import ClipStore
from edgediag.monitor.config import Config, format_machine_key
from edgediag.monitor.events import Event, LatestEvents, Notice, StateChange
from edgediag.monitor.folder import FolderSource
from edgediag.monitor.journal import Journal
from edgediag.monitor.json_lines import JsonLinesOutput
from edgediag.monitor.machine import Machine
from edgediag.monitor.mqtt import MQTT_OUTPUT, MqttConnection, make_client
from edgediag.monitor.prometheus import PrometheusExporter
from edgediag.monitor.sample_queue import SampleQueue
from edgediag.monitor.setup import MachineSetup, SetupFactory
from edgediag.monitor.sources import CommandSource, StdinSource, StopSignal, TopicSource
from edgediag.spec.errors import InputError
from edgediag.spec.text import escape_control_characters

POLL_SECONDS = 0.25  # samples accumulate for up to this long, so that windows are diagnosed in batches
_DUPLICATE_NOTICE_SECONDS = 60  # an identical notice is suppressed for this long


class Monitor:
    """The monitoring service. `stop` and `reload` are safe to call from signal handlers."""

    def __init__(self, config: Config, working_directory: Path) -> None:
        """Validate `config` and open its bundles, without starting anything. Commands run in `working_directory`."""
        self._config, self._working_directory = config, working_directory
        # In a command, `python` resolves to this interpreter. Commands do not inherit the broker's password.
        password_variable = config.mqtt and config.mqtt.password_env
        self._environment = {key: value for key, value in os.environ.items() if key != password_variable}
        self._environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
        self._notice_queue: queue.SimpleQueue[Notice | None] = queue.SimpleQueue()  # None wakes the loop
        self._notice_times: dict[tuple[str | None, str], float] = {}
        self._is_stopping = self._is_reload_requested = self._is_woken = False
        self._reload_future: Future[list[MachineSetup | InputError]] | None = None
        self._source_error: BaseException | None = None
        self._sources: list[CommandSource | FolderSource | StdinSource | TopicSource] = []
        self._check_sources()
        self._client = config.mqtt and make_client(config.mqtt, config.state_folder)
        factory = SetupFactory()
        self._setups = [factory.create_setup(name, machine) for name, machine in config.machines.items()]

    def stop(self) -> None:
        self._is_stopping = True
        self._wake()

    def reload(self) -> None:
        """Request that every bundle is reopened in the background."""
        self._is_reload_requested = True
        self._wake()

    def notify(self, machine: str | None, message: object) -> None:
        """Queue a notice about `machine`, or about the monitor if that is None. Thread-safe."""
        self._notice_queue.put(Notice(machine=machine, message=escape_control_characters(message)))

    def run(
        self, to_stdout: bool, on_notice: Callable[[Notice], None], on_poll: Callable[[LatestEvents], None]
    ) -> None:
        """Run until `stop` is called, or until stdin ends if it is the only source.

        `to_stdout` prints the events as JSON lines. `on_notice` is called for each notice, and `on_poll` after each
        pass over the machines.
        """
        with contextlib.ExitStack() as stack:
            self._on_notice = on_notice
            self._open_outputs(stack, to_stdout)
            clips = ClipStore(Path(self._config.state_folder), self._config.alarms)
            stack.callback(self._flush)
            stack.callback(clips.close)
            self._machines = [self._create_machine(setup, clips) for setup in self._setups]
            del self._setups  # so that a replaced bundle can be freed
            self._loader = stack.enter_context(ThreadPoolExecutor(1))
            with contextlib.ExitStack() as source_stack:
                self._start_sources(source_stack)
                while not self._is_stopping:
                    start_time, self._is_woken = time.monotonic(), False
                    self._swap_bundles()
                    for machine in self._machines:
                        machine.process_queue()
                    self._flush()
                    on_poll(self._latest)
                    self._wait(start_time + POLL_SECONDS)
            for machine in self._machines:
                machine.finish()
            on_poll(self._latest)
        if self._source_error:
            raise self._source_error

    def _wake(self) -> None:
        self._is_woken = True
        self._notice_queue.put(None)

    def _wait(self, deadline: float) -> None:
        """Emit notices as they arrive, until the monotonic time `deadline` or a call of `_wake`."""
        with contextlib.suppress(queue.Empty):
            while not self._is_woken:
                self._emit_notice(self._notice_queue.get(timeout=max(deadline - time.monotonic(), 0)))

    def _check_sources(self) -> None:
        for name, machine in self._config.machines.items():
            if machine.stdin and (sys.stdin is None or sys.stdin.isatty()):
                raise InputError(
                    f"{format_machine_key(name)}.stdin is true, but stdin is a terminal. Pipe the samples in."
                )
            if machine.command:
                program = machine.command[0]
                if not shutil.which(
                    self._working_directory / program if "/" in program else program, path=self._environment["PATH"]
                ):
                    raise InputError(f"{format_machine_key(name)}.command: {program!r} is not an executable program.")
                if {"|", "<", ">", "&&"} & set(machine.command):
                    raise InputError(
                        f"{format_machine_key(name)}.command has a shell operator, but is run without a shell. "
                        'Write ["sh", "-c", "COMMAND"].'
                    )

    def _open_outputs(self, stack: contextlib.ExitStack, to_stdout: bool) -> None:
        config, notify = self._config, partial(self.notify, None)
        files: dict[str, Path | None] = {"stdout": None} if to_stdout else {}
        files |= {"json_lines": Path(config.json_lines)} if config.json_lines else {}
        self._journal = Journal(Path(config.state_folder), [*files, *[MQTT_OUTPUT] * bool(config.mqtt)], notify)
        stack.callback(self._journal.close)
        self._latest = LatestEvents(list(config.machines), self._journal.states)
        self._outputs: list[JsonLinesOutput | MqttConnection] = [
            JsonLinesOutput(*name_and_path, self._journal, notify) for name_and_path in files.items()
        ]
        self._mqtt = connection = None
        if config.mqtt and self._client:
            self._mqtt = connection = MqttConnection(config.mqtt, self._client, self._journal, self._latest, notify)
            self._outputs.append(connection)
            stack.callback(connection.close)
        if config.prometheus:
            exporter = PrometheusExporter(
                config.prometheus, self._latest, lambda: connection.is_connected if connection else None
            )
            stack.callback(exporter.close)

    def _create_machine(self, setup: MachineSetup, clips: ClipStore) -> Machine:
        sample_queue, last_change = SampleQueue(self._wake), self._journal.states.get(setup.name)
        return Machine(setup, sample_queue, clips, last_change, self._emit, partial(self.notify, setup.name))

    def _start_sources(self, stack: contextlib.ExitStack) -> None:
        stop = StopSignal()
        stack.callback(stop.close)
        for machine in self._machines:
            config = machine.setup.config
            source_arguments = machine.setup, machine.sample_queue, partial(self.notify, machine.setup.name), stop
            if config.command:
                self._sources.append(CommandSource(*source_arguments, self._working_directory, self._environment))
            elif config.folder:
                self._sources.append(FolderSource(*source_arguments, self._journal))
            else:
                self._sources.append(TopicSource(*source_arguments) if config.topic else StdinSource(*source_arguments))
        if self._mqtt:
            self._mqtt.start([source for source in self._sources if isinstance(source, TopicSource)])
        for run in (source.run for source in self._sources if not isinstance(source, TopicSource)):
            thread = threading.Thread(target=self._run_source, args=[run], daemon=True)
            thread.start()
            stack.callback(thread.join, 5)
        stack.callback(stop.set)
        for machine in self._machines:
            stack.callback(machine.sample_queue.close)

    def _run_source(self, run: Callable[[], None]) -> None:
        try:
            run()
        except Exception as error:  # a bug: exit, since a service manager can restart a process but not a thread
            self._source_error = error
        if self._source_error or len(self._machines) == 1:
            self.stop()

    def _swap_bundles(self) -> None:
        """Switch to the bundles of a completed reload, and start a reload if one was requested."""
        if self._reload_future and self._reload_future.done():
            for machine, source, setup in zip(self._machines, self._sources, self._reload_future.result(), strict=True):
                try:
                    if isinstance(setup, InputError):
                        raise setup
                    machine.replace_bundle(setup)
                    source.setup = setup
                    message = f"The bundle {setup.diagnoser.bundle.fingerprint[:12]} is loaded."
                except InputError as error:
                    message = f"The new bundle is refused, and the old one keeps running. {error}"
                self._emit(Notice(machine=machine.setup.name, message=escape_control_characters(message)))
            self._reload_future = None
        if self._is_reload_requested and not self._reload_future:
            self._is_reload_requested, self._reload_future = False, self._loader.submit(self._load_bundles)

    def _load_bundles(self) -> list[MachineSetup | InputError]:
        factory, setups = SetupFactory(), list[MachineSetup | InputError]()
        for name, machine in self._config.machines.items():
            try:
                setups.append(factory.create_setup(name, machine))
            except Exception as error:  # no error in a new bundle may stop the running one
                setups.append(InputError(str(error)))
        return setups

    def _emit(self, event: Event) -> None:
        if isinstance(event, StateChange):
            self._journal.append(event)
        elif isinstance(event, Notice):
            self._on_notice(event)
        for output in (self._latest, *self._outputs):
            output.send(event)

    def _emit_notice(self, notice: Notice | None) -> None:
        """Emit `notice`, unless an identical one was emitted recently."""
        if notice:
            now = time.monotonic()
            self._notice_times = {
                key: sent_time
                for key, sent_time in self._notice_times.items()
                if now - sent_time < _DUPLICATE_NOTICE_SECONDS
            }
            if self._notice_times.setdefault((notice.machine, notice.message), now) is now:
                self._emit(notice)

    def _flush(self) -> None:
        for _ in range(self._notice_queue.qsize()):
            self._emit_notice(self._notice_queue.get())
        for output in self._outputs:
            output.flush()
