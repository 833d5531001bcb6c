"""The ServerApp and the ClientApp in one process, with a stand-in Grid between them."""

import copy
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

pytest.importorskip("flwr", reason="the flower extra is not installed")

from flwr.app import ConfigRecord, Context, Message, RecordDict

from edgediag import InputError
from edgediag.federation.flower import client_manager, envelope, server, site, wire
from edgediag.federation.flower.config import FEDERATIONS, SiteConfig
from edgediag.federation.knowledge import Knowledge
from edgediag.importers.network import read_network
from edgediag.spec.settings import read_toml
from tests import tones
from tests.federation.flower_sites import (
    BOTH_SENSORS,
    StandInGrid,
    compute_accuracy,
    set_task_identity,
    write_site,
    write_sites,
)
from tests.speedups import patch_max_varied_windows

pytestmark = pytest.mark.usefixtures("each_model_captured_once")
ROOT = Path(__file__).parents[2]
APP_CONFIG = read_toml(ROOT / "examples/flower/pyproject.toml")["tool"]["flwr"]["app"]["config"]
IDLE_MB = 500.0
ANSWER_CACHE = {}
SMALL_CONFIG = {"window": tones.WINDOW, "width": 8, "timeout": 0.05}
PER_CHANNEL = "global:mean=0,std=0.008/0.009"
BLOCKWISE = {"federation": "blockwise", "sweeps": 2, "local-steps": 3, "batch-size": 16}


@pytest.fixture(autouse=True)
def single_process_environment(monkeypatch):
    set_task_identity(monkeypatch)
    monkeypatch.setattr(client_manager, "POLL_SECONDS", 0.001)
    # The test's process holds whatever earlier tests left in it.
    monkeypatch.setattr(site, "measure_idle_mb", lambda: IDLE_MB)
    monkeypatch.setattr(site, "get_peak_mb", lambda: IDLE_MB)
    monkeypatch.setattr(site, "release_freed_memory", lambda: None)


@pytest.fixture(scope="module")
def node_configs(tmp_path_factory):
    return write_sites(tmp_path_factory.mktemp("sites"))


@pytest.fixture
def sites(node_configs):
    return copy.deepcopy(node_configs)


@pytest.fixture
def cached_site_answers(monkeypatch):
    """Cache the sites' answers, for tests that send the same request to the same site many times."""
    answer = site.handle_request

    def get_cached_answer(message_type, request, node_config):
        if (key := (message_type, request, repr(node_config))) not in ANSWER_CACHE:
            ANSWER_CACHE[key] = answer(message_type, request, node_config)
        return ANSWER_CACHE[key]

    monkeypatch.setattr(site, "handle_request", get_cached_answer)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "teacher.safetensors"


@pytest.fixture
def relation(sites, monkeypatch):
    patch_max_varied_windows(monkeypatch)
    return {"calibration": sites["north"]["calibration"], "modality": BOTH_SENSORS, "steps": 30, "batch-size": 16}


@pytest.fixture
def run(out, capsys):
    """Return a function that runs the ServerApp on a grid and a run config, and returns the server's log."""

    def run_server(grid, config):
        capsys.readouterr()
        server.app(grid, Context(1, 0, {}, RecordDict(), APP_CONFIG | SMALL_CONFIG | {"out": str(out)} | config))
        return capsys.readouterr().err

    return run_server


def parse_exclusions(log):
    """Return the reason in `log` for each excluded site, keyed by name."""
    return dict(re.findall(r"^(\S+) \(node \d+\) is left out\. (.*)", log, re.MULTILINE))


def parse_round_sites(log):
    """Return the names of the sites that contributed to each round in `log`."""
    return [re.findall(r"(\S+) \(node", names) for names in re.findall(r"Round \d+ is saved, from (.*)", log)]


def build_reply(data, message):
    return Message(envelope.wrap_payload(data), reply_to=message)


def is_training(message):
    return message.metadata.message_type.startswith("train")


def drop_replies_after(reply_count):
    senders = []

    def intercept(name, message, reply):
        senders.extend([name] * is_training(message))
        return reply if len(senders) <= reply_count else None

    return intercept


def test_relation_learns_single_site_class_and_round_two_starts_from_teacher(run, sites, relation, out, monkeypatch):
    sites["west"] |= {"architecture": "resnet", "width": 4}
    starts, new_network = [], site.build_network

    def record_start(spec, settings, start_network):
        starts.append((settings.architecture, settings.width) if start_network is None else start_network.spec.classes)
        return new_network(spec, settings, start_network=start_network)

    monkeypatch.setattr(site, "build_network", record_start)
    log = run(StandInGrid(sites), relation | {"rounds": 2, "steps": 60, "unlabelled": True})
    assert parse_round_sites(log) == [list(sites)] * 2
    assert starts == [("branches", 8), ("branches", 8), ("resnet", 4), *[tones.CLASSES] * 3]
    assert compute_accuracy(out) > 0.95
    assert not Path(f"{out}.round").exists()


def test_blocks_fit_eligible_site_with_least_memory(run, sites, out):
    config = BLOCKWISE | {"batch-size": 128, "sweeps": 1, "local-steps": 1}
    sites["west"]["memory-budget"] = IDLE_MB + 1
    log = run(StandInGrid(sites), config)
    assert parse_round_sites(log) == [["north", "south"]]

    min_budget = int(re.search(r"The smallest that can is (\d+) MB", parse_exclusions(log)["west"])[1])
    sites["west"]["memory-budget"] = min_budget
    assert not parse_exclusions(run(StandInGrid(sites), config | {"force": True}))
    sites["west"]["memory-budget"] = min_budget - 5  # within the allowance for drift
    log = run(StandInGrid(sites), config | {"force": True, "sweeps": 4, "local-steps": 8})
    assert len(parse_round_sites(log)) >= 8
    assert all(names == list(sites) for names in parse_round_sites(log))
    assert compute_accuracy(out) > 0.7


def test_late_site_must_fit_blocks_and_budget_overrun_is_reported(run, sites):
    def intercept(name, message, reply):
        if is_training(message):
            grid.nodes[13] = sites["west"]
        if name == "south" and is_training(message):
            return build_reply(
                wire.pack_update(wire.unpack_update(envelope.unwrap_payload(reply))[0], IDLE_MB + 200), message
            )
        return reply

    sites["south"]["memory-budget"] = IDLE_MB + 100
    sites["west"]["memory-budget"] = IDLE_MB + 13
    grid = StandInGrid(sites, intercept)
    del grid.nodes[13]
    log = run(grid, BLOCKWISE | {"batch-size": 128})
    assert parse_round_sites(log) == [["north", "south"]] * 2
    assert "cannot be met" in parse_exclusions(log)["west"]
    assert "south (node 12) took 700 MB, over its budget of 600." in log


def test_relation_site_reports_minimum_budget(run, sites, relation, monkeypatch):
    monkeypatch.setattr("edgediag.training.blockwise.footprint.release_freed_memory", lambda: None)
    sites["west"]["memory-budget"] = 1
    assert re.search(r"The smallest that can is \d+ MB", parse_exclusions(run(StandInGrid(sites), relation))["west"])


def test_share_setting_rotates_sites_across_rounds(run, sites):
    log = run(StandInGrid(sites), BLOCKWISE | {"sweeps": 3, "share": 0.3})
    assert sorted(parse_round_sites(log)) == [["north"], ["south"], ["west"]]
    assert "has not learned" not in log


def test_run_continues_from_teacher_file(run, sites, out, tmp_path):
    run(StandInGrid(sites), BLOCKWISE | {"architecture": "resnet", "sweeps": 4, "local-steps": 15})
    start = out.rename(tmp_path / "start.safetensors")
    run(StandInGrid(sites), BLOCKWISE | {"start": str(start), "width": "", "window": "", "local-steps": 1})
    assert read_network(out).spec == read_network(start).spec
    assert compute_accuracy(out) > 0.9


@pytest.mark.parametrize("federation", ["relation", "blockwise"])
@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (lambda message, reply: None, "no answer within the timeout"),
        (lambda message, reply: build_reply(b"hello", message), "is damaged"),
        (lambda message, reply: build_reply(envelope.unwrap_payload(reply)[:-1] + b"?", message), "is damaged"),
        (
            lambda message, reply: Message(RecordDict({"edgediag": ConfigRecord()}), reply_to=message),
            "has no edgediag payload",
        ),
    ],
    ids=["timeout", "garbage", "corrupted", "no_payload"],
)
@pytest.mark.usefixtures("cached_site_answers")
def test_invalid_reply_excludes_site_from_that_round_only(run, sites, relation, federation, answer, reason):
    corrupted_messages = []

    def intercept(name, message, reply):
        if name != "south" or not is_training(message) or corrupted_messages:
            return reply
        corrupted_messages.append(message)
        return answer(message, reply)

    log = run(StandInGrid(sites, intercept), BLOCKWISE if federation == "blockwise" else relation | {"rounds": 2})
    assert parse_round_sites(log) == [["north", "west"], list(sites)]
    assert reason in parse_exclusions(log)["south"]
    assert "south (node 12) is left out" in log


def test_implausible_update_is_excluded_and_untrained_class_is_reported(run, sites):
    def intercept(name, message, reply):
        if name != "north" or not is_training(message):
            return reply
        update, peak = wire.unpack_update(envelope.unwrap_payload(reply))
        tensors = {key: tensor + 100 for key, tensor in update.tensors.items()}
        return build_reply(wire.pack_update(replace(update, tensors=tensors), peak), message)

    log = run(StandInGrid(sites, intercept), BLOCKWISE)
    assert "moved further" in parse_exclusions(log)["north"]
    assert "No round had a site that holds bar" in log


def test_inconsistent_knowledge_is_excluded(run, sites, relation, tmp_path):
    sites["south"]["calibration"] = str(tones.write_dataset(tmp_path / "other", seed=5))
    sites["north_copy"] = sites["north"] | {"name": "north_copy"}
    sites["misspelled"] = sites["west"] | {
        "name": "misspelled",
        "data": write_site(tmp_path / "misspelled", ["Inner", "outer"], [0], 7),
    }
    for unlabelled, spelling in ((False, "no recording of its Inner"), (True, "Spell it one way")):
        log = run(StandInGrid(sites), relation | {"unlabelled": unlabelled, "force": True, "steps": 40})
        reasons = parse_exclusions(log)
        assert parse_round_sites(log) == [["north", "west"]]
        assert spelling in reasons["misspelled"]
        assert "another calibration set" in reasons["south"]
        assert "the same recordings as north" in reasons["north_copy"]


def test_incompatible_site_is_excluded_from_plan(run, sites, tmp_path, out):
    incompatible = {
        "fast": ({"data": write_site(tmp_path / "fast", ["inner"], [0], 7, 2 * tones.RATE)}, "Its rate is 16000"),
        "wide": ({"data": sites["north"]["data"], "modality": "vibration=0,1"}, "It has the channels"),
        "spelled": ({"data": write_site(tmp_path / "spelled", ["Inner"], [0], 8)}, "Spell it one way"),
    }
    sites |= {name: sites["west"] | {"name": name} | config for name, (config, _) in incompatible.items()}
    log = run(StandInGrid(sites), BLOCKWISE)
    assert parse_round_sites(log) == [["north", "south", "west"]] * 2
    assert read_network(out).spec.classes == tones.CLASSES
    assert all(reason in parse_exclusions(log)[name] for name, (_, reason) in incompatible.items())
    assert (
        "fast" in parse_round_sites(run(StandInGrid(sites), BLOCKWISE | {"sample-rate": tones.RATE, "force": True}))[0]
    )


def test_sites_leave_and_join_between_rounds(run, sites):
    def intercept(name, message, reply):
        if name == "south" and is_training(message):
            grid.nodes = {11: sites["north"], 13: sites["west"]}
        return reply

    grid = StandInGrid(sites, intercept)
    del grid.nodes[13]
    log = run(grid, BLOCKWISE)
    assert parse_round_sites(log) == [["north", "south"], ["north", "west"]]
    assert parse_exclusions(log) == {"south": "It is offline."}


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"data": "/secret/nowhere"}, "cannot use its recordings"),
        ({"calibration": "/secret/nowhere"}, "cannot use its calibration set"),
        ({"calibration": ""}, "needs calibration"),
        ({"width": "/secret"}, "node config is not valid"),
        ({"modality": "current=0"}, "none of the sensors"),
        ({"device": "secret"}, "It failed"),
    ],
)
@pytest.mark.usefixtures("cached_site_answers")
def test_site_error_reply_omits_private_details(run, sites, relation, config, reason):
    sites["west"] |= config
    grid = StandInGrid(sites)
    assert reason in parse_exclusions(run(grid, relation))["west"]
    (error,) = (reply.error for reply in grid.replies if reply.has_error())
    assert "secret" not in error.reason


@pytest.mark.parametrize(
    ("may_send", "kind", "refused"),
    [
        ("", envelope.UPDATE, "weights"),
        ("", envelope.RESOURCES, "weights"),
        ("Knowledge", envelope.UPDATE, "weights"),
        ("weights", envelope.KNOWLEDGE, "knowledge"),
    ],
)
def test_site_enforces_may_send_and_refuses_weights_by_default(may_send, kind, refused):
    with pytest.raises(envelope.RefusalError, match=f"may not send {refused}"):
        site.handle_request(kind, b"", {"name": "north", "data": "unread", "may-send": may_send})


def test_site_that_refuses_weights_is_reported_and_gets_no_update_request(run, sites):
    del sites["west"]["may-send"]
    log = run(grid := StandInGrid(sites), BLOCKWISE | {"sweeps": 1, "normalize": PER_CHANNEL})
    assert parse_round_sites(log) == [["north", "south"]]
    assert 'may-send="weights"' in parse_exclusions(log)["west"]
    assert ("west", envelope.UPDATE) not in grid.requests


def test_site_selects_per_channel_normalization_of_its_sensors(run, sites, relation):
    normalizations = {}

    def record_normalization(name, message, reply):
        if is_training(message):
            normalizations[name] = Knowledge.from_bytes(envelope.unwrap_payload(reply), name).card.spec.normalize
        return reply

    del sites["north"], sites["west"]["may-send"]
    run(
        StandInGrid(sites, record_normalization),
        relation | {"normalize": PER_CHANNEL, "classes": "healthy,inner,outer"},
    )
    assert normalizations == {"south": "global:mean=0,std=0.009/0.008", "west": "global:mean=0,std=0.008"}


def test_site_name_is_escaped_truncated_and_required(run, sites):
    sites["south"]["name"] = "\x1b[2J" + "x" * 1000
    del sites["west"]["name"]
    log = run(StandInGrid(sites), BLOCKWISE)
    assert "\x1b" not in log
    assert "\\x1b[2Jxx" in log
    assert "x" * 100 not in log
    assert "A site (node 13) is left out. Its node config has no name" in log


@pytest.mark.parametrize("federation", ["relation", "blockwise"])
@pytest.mark.usefixtures("cached_site_answers")
def test_run_stops_without_replies_and_resumes_to_identical_teacher(run, sites, relation, out, federation):
    sites["west"]["memory-budget"] = IDLE_MB + 13 if federation == "blockwise" else ""
    config = BLOCKWISE | {"batch-size": 128} if federation == "blockwise" else relation | {"rounds": 2}
    expected_rounds = parse_round_sites(run(StandInGrid(sites), config))
    expected_teacher = out.read_bytes()
    round_path = Path(f"{out}.round")
    out.unlink()
    ANSWER_CACHE.clear()  # so that the sites must compute the same answers again

    for reply_count in (0, 3):
        with pytest.raises(InputError, match=f"Round {reply_count // 3 + 1} of .*no usable answer"):
            run(StandInGrid(sites, drop_replies_after(reply_count)), config)
        assert not out.exists()
        assert round_path.exists() == bool(reply_count)
    with pytest.raises(InputError, match="a run with seed 0, and this one has 1"):
        run(StandInGrid(sites), config | {"seed": 1, "force": True})
    log = run(StandInGrid(sites), config | {"timeout": 0.06})
    assert parse_round_sites(log) == expected_rounds[1:]
    assert out.read_bytes() == expected_teacher
    assert not round_path.exists()
    assert len(expected_rounds) > 2 or federation == "relation"  # several blocks


def test_stored_round_loads_and_resumes(run, sites, out):
    """The stored file was saved by an earlier release, and is never regenerated."""
    shutil.copy(ROOT / "tests/stored/flower-1.round", f"{out}.round")
    config = {"architecture": "wide-kernel", "width": 4, "normalize": "zscore", "seed": 0, "share": 1.0}
    log = run(StandInGrid(sites), BLOCKWISE | config | {"sweeps": 6, "local-steps": 10, "batch-size": 64})
    assert "Resuming after round 9" in log
    assert len(parse_round_sites(log)) == 3
    assert compute_accuracy(out) > 0.7


@pytest.mark.parametrize("suffix", ["", ".round"])
def test_unrelated_file_is_never_replaced(run, sites, out, suffix):
    (user_file := Path(f"{out}{suffix}")).write_text("notes")
    with pytest.raises(InputError, match="never replaced"):
        run(grid := StandInGrid(sites), BLOCKWISE | {"force": True})
    assert user_file.read_text() == "notes"
    assert not grid.requests


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"federation": "fedavg"}, "Choose relation or blockwise"),
        ({"federation": "relation"}, "takes no local-steps"),
        ({"rounds": 3}, "takes no rounds"),
        ({"out": ""}, "needs out"),
        ({"out": "teacher.safetensors"}, "absolute path"),
        ({"share": 2}, "^share=2 is not valid"),
        ({"modality": "vibration=0 acoustic=1"}, "semicolon"),
        ({"sites": 4}, "Only 3 of 4 sites"),
        ({"classes": "inner,ball"}, "held by a site"),
    ],
)
def test_invalid_run_config_is_rejected_before_training(run, sites, config, message):
    with pytest.raises(InputError, match=message):
        run(grid := StandInGrid(sites), BLOCKWISE | config)
    assert not any(message_type.startswith("train") for _, message_type in grid.requests)


def test_app_config_and_manual_list_every_key():
    keys = {
        key
        for options_type, training_keys in FEDERATIONS.values()
        for key in (*options_type.__struct_fields__, *training_keys)
    }
    assert set(APP_CONFIG) == {key.replace("_", "-") for key in keys} | {"federation"}
    documented = set(re.findall(r"`([a-z-]+)[`=]", (ROOT / "docs/flower.md").read_text()))
    assert documented >= {*APP_CONFIG, *(key.replace("_", "-") for key in SiteConfig.__struct_fields__)}
