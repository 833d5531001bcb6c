from urllib.parse import unquote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgediag.monitor.config import read_config
from edgediag.monitor.names import escape_name
from tests.cli.runner import run_cli
from tests.monitor.harness import RAW_SETTINGS

PUMP = f'[machines.pump]\ncommand = "cat"\n{RAW_SETTINGS}'
PUMP_WITH_MQTT = f'{PUMP}[mqtt]\nhost = "localhost"\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "machines is missing"),
        ("[[machines]]", "as in [machines.pump7]"),
        (PUMP + "on_dealy = 1", "no key machines.pump.on_dealy. Did you mean on_delay?"),
        (PUMP + "[promethus]", "no key promethus. Did you mean prometheus?"),
        ("interval = 0\n" + PUMP, "defaults.interval = 0 is not valid"),
        (PUMP + "off_delay = nan", "machines.pump.off_delay = nan is not valid"),
        (PUMP + 'least_share = "10%"', "machines.pump.least_share = '10%' is not valid"),
        (PUMP + 'bundle = "nowhere"', "machines.pump.bundle: "),
        (PUMP + 'backend = "abacus"', "machines.pump.backend: "),
        (PUMP + "scale = { sound = 2 }", "machines.pump.scale: 'sound' is not one of vibration, acoustic"),
        (PUMP + 'units = { vibration = "1,5 g" }', "machines.pump.units: '1,5 g' is not a unit"),
        (PUMP + 'healthy = "fine"', "machines.pump.healthy: 'fine' is not one of"),
        (PUMP + "modality = { vibration = 0, acoustic = 5 }", "machines.pump: `channels` is 2"),
        (PUMP + "modality = { vibration = [0, 1] }", "machines.pump: The recordings have the channels"),
        (PUMP + "no_data_after = 0.01", "machines.pump.no_data_after: Give at least two windows"),
        (PUMP + "stdin = true", "machines.pump has command and stdin"),
        (PUMP.replace("8000", "1000"), "machines.pump.sample_rate: The source is sampled at 1000 Hz"),
        (PUMP.replace("float32", "S24"), "machines.pump.format: 's24' is not one of"),
        (PUMP.replace("channels = 2", ""), "machines.pump.channels is missing"),
        (
            PUMP.replace("cat", "no-such-recorder"),
            "machines.pump.command: 'no-such-recorder' is not an executable program",
        ),
        (PUMP.replace("cat", "cat | cat"), "machines.pump.command has a shell operator, but is run without a shell"),
        (PUMP.replace("cat", ""), "machines.pump.command is not valid: it is empty"),
        (PUMP.replace("cat", "cat 'x"), "machines.pump.command is not valid"),
        (PUMP.replace("command", "topic"), "machines.pump.topic needs a broker"),
        (PUMP + PUMP.replace("pump", "Pump"), "differ only in case"),
        ('[machines."a b"]\nfolder = "in"', 'machines."a b".folder: '),
        ('[machines.pump]\nfolder = "."', "state_folder is inside machines.pump.folder"),
        (PUMP_WITH_MQTT + 'password = "secret"', "mqtt.password does not belong in this file"),
        (PUMP_WITH_MQTT + 'password_env = "X"', "mqtt.username is missing"),
        (
            PUMP_WITH_MQTT + 'username = "u"\npassword_env = "NOT_SET_ANYWHERE"',
            "mqtt.password_env names NOT_SET_ANYWHERE",
        ),
        (PUMP_WITH_MQTT + 'username = "u"\npassword_file = "none"', "mqtt.password_file: Cannot read"),
        (PUMP_WITH_MQTT + 'ca_file = "monitor.toml"', "mqtt.ca_file cannot be used"),
        (PUMP_WITH_MQTT + 'prefix = "a/#"', "mqtt.prefix holds a wildcard"),
        (PUMP_WITH_MQTT.replace("localhost", "localhost:1883"), "give the port as mqtt.port"),
    ],
)
def test_invalid_config_error_names_key(write_config, text, message):
    directory = write_config(text, 'backend = "onnxruntime"')
    outcome = run_cli("monitor", directory / "monitor.toml", "--check")
    assert outcome.status == 2
    assert message in outcome.stderr
    assert "secret" not in outcome.stderr


def test_config_accepts_bom_crlf_and_key_spelling_variants(write_config):
    file = write_config(PUMP_WITH_MQTT + "[alarms]\nmax_megabytes = 5") / "monitor.toml"
    expected, text = read_config(file), file.read_text()
    text = text.replace("on_delay", "On-Delay").replace("[mqtt]", "[MQTT]").replace("float32", "Float32")
    text = text.replace('"cat"', '"cat\xa0"')
    file.write_bytes(text.replace("= 8000", '= "8000"').replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_config(file) == expected
    assert expected.machines["pump"].bundle == str(file.with_name("bundle"))


def test_defaults_use_tls_for_remote_broker_and_loopback_for_prometheus(write_config):
    config = read_config(
        write_config(PUMP_WITH_MQTT.replace("localhost", "broker.example") + "[prometheus]") / "monitor.toml"
    )
    assert config.mqtt.uses_tls
    assert config.prometheus.address == "127.0.0.1"


@given(st.text(min_size=1) | st.text("./+#%$\\\0 a", min_size=1))
def test_escaped_name_is_single_component_and_round_trips(name):
    level = escape_name(name)
    assert unquote(level) == name
    assert level.isprintable()
    assert not set(level) & set("/\\+#")
    assert level[0] not in ".$"
