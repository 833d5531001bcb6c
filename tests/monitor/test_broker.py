"""Tests of the MQTT output and source against a Mosquitto broker on loopback."""

import json
import os
import shutil
import subprocess

import pytest

from tests.monitor.harness import (
    MOSQUITTO,
    RAW_SETTINGS,
    FrameWriter,
    MonitorProcess,
    Mosquitto,
    get_state_name,
    make_frames,
    parse_state_changes,
    wait_until,
)

pytestmark = pytest.mark.skipif(not MOSQUITTO, reason="mosquitto is not installed")


def test_state_changes_survive_broker_and_monitor_kills(write_config, tmp_path):
    with Mosquitto(tmp_path) as broker:
        mqtt = f'[mqtt]\nhost = "127.0.0.1"\nport = {broker.port}\nprefix = "plant"'
        directory = write_config(f'[machines."pump/#7"]\nstdin = true\nno_data_after = 1.5\n{RAW_SETTINGS}{mqtt}')
        _, messages = broker.subscribe("plant/#")

        def get_received_states() -> list[str]:
            return [get_state_name(change) for change in parse_state_changes(messages)]

        with MonitorProcess(directory) as monitor:
            writer = FrameWriter(monitor.process.stdin, "healthy")
            wait_until(lambda: get_received_states() == ["healthy"])
            broker.kill()
            writer.condition = "bearing"
            wait_until(lambda: "bearing" in monitor.read_states())
            broker.start()
            wait_until(lambda: "bearing" in get_received_states())
            broker.kill()
            writer.condition = "dead microphone"
            wait_until(lambda: "sensor fault" in monitor.read_states())
            monitor.process.kill()  # the last change is in the journal, but has not reached the broker
        broker.start()
        with MonitorProcess(directory) as monitor:
            wait_until(lambda: "no data" in get_received_states())
            FrameWriter(monitor.process.stdin, "healthy")
            wait_until(lambda: len(get_received_states()) == 5)
            _, retained = broker.subscribe("plant/#")
            wait_until(lambda: len(retained) >= 2)
            monitor.process.kill()
        wait_until(lambda: retained[-1].payload == b"offline")  # the last will

    assert get_received_states() == ["healthy", "bearing", "sensor fault", "no data", "healthy"]
    changes, onsets = parse_state_changes(messages), writer.onsets
    expected_seconds = 0.32, onsets["bearing"] + 0.32, onsets["dead microphone"] + 0.64, 0, 0.32
    assert [change["signal_seconds"] for change in changes] == pytest.approx(expected_seconds, abs=0.001)
    retained_payloads = {message.topic: message.payload for message in retained if message.retain}
    assert retained_payloads.pop("plant/status") == b"online"
    assert json.loads(retained_payloads.pop("plant/pump%2F%237/state")) == changes[-1]
    assert not retained_payloads
    assert monitor.has_notice("is back")


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
def test_topic_source_receives_samples_with_tls_and_password(write_config, tmp_path):
    def run_command(*command):
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)

    for name in ("broker", "untrusted"):
        options = "-x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -addext subjectAltName=IP:127.0.0.1"
        run_command(
            "openssl", "req", *options.split(), "-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.pem"
        )
    run_command("mosquitto_passwd", "-c", "-b", "passwords", "edge", "s3cret")
    settings = f"certfile {tmp_path}/broker.pem\nkeyfile {tmp_path}/broker.key\npassword_file {tmp_path}/passwords"

    def configure_credentials(client):
        client.tls_set(str(tmp_path / "broker.pem"))
        client.username_pw_set("edge", "s3cret")

    with Mosquitto(tmp_path, settings) as broker:

        def start_monitor(authority: str, password: str) -> MonitorProcess:
            directory = write_config(
                f'[machines.pump]\ntopic = "raw/pump"\ninterval = 0.64\nno_data_after = 600\n{RAW_SETTINGS}'
                f'[machines.other]\ncommand = ["sh", "-c", "env > seen; sleep 60"]\nno_data_after = 600\n{RAW_SETTINGS}'
                f'[mqtt]\nhost = "127.0.0.1"\nport = {broker.port}\nprefix = "plant"\nca_file = "{authority}.pem"\n'
                'username = "edge"\npassword_env = "BROKER_PASSWORD"'
            )
            return MonitorProcess(directory, env=os.environ | {"BROKER_PASSWORD": password})

        client, messages = broker.subscribe("plant/#", configure_credentials)
        with start_monitor("untrusted", "s3cret") as monitor:
            wait_until(lambda: monitor.has_notice("certificate verify failed"))
        with start_monitor("broker", "wrong") as monitor:
            wait_until(lambda: monitor.has_notice("refuses the connection (Not authorized)"))
        assert not messages
        client.publish("raw/pump", make_frames("bearing", 1).tobytes(), qos=1, retain=True).wait_for_publish(30)
        with start_monitor("broker", "s3cret") as monitor:
            wait_until(lambda: messages)
            for payload in (b"odd", make_frames("rotor", 0.64).tobytes()):
                client.publish("raw/pump", payload, qos=1)
            wait_until(
                lambda: (
                    {f"plant/pump/{kind}" for kind in ("state", "summary", "notice")}
                    <= {message.topic for message in messages}
                )
            )
        wait_until(lambda: messages[-1].payload == b"offline")
    assert monitor.process.returncode == 0
    assert monitor.has_notice("whole frames of 8 bytes")
    assert [get_state_name(change) for change in parse_state_changes(messages)] == [
        "rotor"
    ]  # retained samples are ignored
    assert "s3cret" not in (tmp_path / "seen").read_text() + (tmp_path / "events.jsonl").read_text()
