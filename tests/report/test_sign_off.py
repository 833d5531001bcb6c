"""Tests of the report's headline and of its "Before you sign off" list, and of the same facts in the terminal."""

import pytest
from msgspec import structs

from edgediag.cli.summary import print_bundle
from edgediag.report.guard_text import format_data_amount
from edgediag.report.page import render_page
from edgediag.storage.details import ComparedScores, MachineSplit, NoveltyDetails
from tests.report.parsing import Page
from tests.report.synthetic_bundle import write_synthetic_bundle
from tests.tiny_bundle import make_tiny_bundle_parts

MARKUP = "[bold]<img src=x>\x1b"
ESCAPED_MARKUP = "[bold]<img src=x>\\x1b"


def make_scores(accuracy, teacher_accuracy):
    recall, teacher_recall = ({"ok": 1.0, "crack": 2 * rate - 1} for rate in (accuracy, teacher_accuracy))
    return ComparedScores(400, teacher_accuracy, accuracy, ("crack", recall["crack"]), recall, teacher_recall)


def extract_concerns(page):
    return page.text.partition("Before you sign off")[2].partition("Teacher beside student")[0]


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    """A bundle whose student scores 98.5% on the held-out windows, and much less on the others."""
    return write_synthetic_bundle(
        tmp_path_factory.mktemp("report") / "edge",
        ["ok", "crack"],
        sample_rate=12_000,
        machine_split=MachineSplit(["easy"], [MARKUP], ["crack"]),
        calibration=make_scores(0.84, 0.849),
        machines={"easy": make_scores(0.985, 0.985), MARKUP: make_scores(0.53, 0.54)},
        novelty=NoveltyDetails({"ok": 0.0}, {"ok": 0.02}, {"white noise": 0.1, "knocking": 0.6}),
    )


@pytest.fixture(scope="module")
def page(bundle):
    return Page(render_page(bundle, "edge"))


@pytest.mark.parametrize(
    "expected",
    [
        "Accuracy 84.0% teacher 84.9%, on the whole calibration set; held out 98.5%",
        "Rare-class recall 68.0% teacher 69.8%, on the whole calibration set; held out 100.0%",
        "Machines held out whole: easy.",
        "Whole calibration set part 400 84.9% 84.0% crack 68.0% easy all 400",
        f"{ESCAPED_MARKUP} part 400 54.0% 53.0% crack 6.0%",
        "60 +13 s",
    ],
)
def test_page_shows_whole_calibration_set_and_machines(page, expected):
    assert expected in page.text


@pytest.mark.parametrize(
    "expected",
    [
        "scores 98.5% on them, but 84.0% on the whole calibration set",
        f"scores 53.0% on {ESCAPED_MARKUP} (teacher 54.0%).",
        "No whole machine was held out for crack,",
        "White noise mostly gets a label, and is not reported as unfamiliar: 90.0% of such windows",
        "13 s of crack, 36 s of ok",
    ],
)
def test_concern_is_listed_before_sign_off(page, expected):
    assert expected in extract_concerns(page)


def test_mostly_unfamiliar_disturbance_is_no_concern(page):
    assert "Knocking" not in extract_concerns(page)


def test_machine_name_is_not_markup(page):
    assert "img" not in page.tags


def test_headline_is_held_out_accuracy_if_that_is_lower(tmp_path):
    bundle = write_synthetic_bundle(tmp_path / "edge", ["ok", "crack"], calibration=make_scores(1.0, 1.0))
    page = Page(render_page(bundle, "edge"))
    assert "Accuracy 98.5% teacher 98.5%, held out; whole calibration set 100.0%" in page.text
    assert "easier" not in extract_concerns(page)


def test_bundle_without_calibration_scores_says_so(tmp_path):
    page = Page(render_page(write_synthetic_bundle(tmp_path / "edge", ["ok", "crack"]), "edge"))
    assert "scores on the held-out part only" in extract_concerns(page)


@pytest.mark.parametrize(
    "expected",
    [
        "whole calibration set 84.9% 84.0% crack 68.0%",
        f"{ESCAPED_MARKUP} part 54.0% 53.0% crack 6.0%",
        "Machines held out whole: easy.",
        "No whole machine was held out for crack,",
        "More held-out data would settle it: 13 s of crack, 36 s of ok, 26 s of any class.",
    ],
)
def test_terminal_summary_shows_same_facts(bundle, capsys, expected):
    print_bundle(bundle, as_json=False)
    assert expected in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("window_count", "sample_rate", "expected"),
    [
        (1, 48_000, "0.1 s"),
        (12, 12_000, "2.1 s"),
        (1_000_000, 2048, "over 100,000 s"),
        (1, None, "1 window"),
        (1_000_000, None, "over 100,000 windows"),
    ],
)
def test_data_amount_is_in_seconds_if_rate_is_known(window_count, sample_rate, expected):
    manifest = structs.replace(make_tiny_bundle_parts()[0], window=2048, sample_rate=sample_rate)
    assert format_data_amount(window_count, manifest) == expected
