import re

import pytest

from edgediag.report.axes import make_recall_axis, make_speed_axis
from edgediag.report.page import render_page
from tests.report.parsing import Page
from tests.report.synthetic_bundle import write_synthetic_bundle


@pytest.fixture
def render(tmp_path):
    return lambda *arguments, **options: Page(
        render_page(write_synthetic_bundle(tmp_path / "edge", *arguments, **options), "edge")
    )


def test_page_shows_verdict_and_values_in_order(render):
    text = render(["ok", "crack"], ["left", "right"], left_out=["right"]).text
    expected = [
        "Passed on thin evidence",
        "ok recall rests on 60 independent windows, and could have dropped by up to 4.3 points",
        "Speed, timed 4.0× 2.00 ms, from 8.00 ms",
        "73 windows of crack, 208 windows of ok",
        "left+ right FP32 thin evidence 98.5% 98.5% 100.0% 100.0% 2.00 ms 8.00 ms 4,000 12,000 900,000 2,700,000",
        "right , because its best student scored 41%",
        "No device has been profiled",
        "crack rare 100.0% 100.0% 95.7–100.0 +2.0 60 +73",
        "Student 1 2 ok 1 97 3 crack 2 100 3 × ok taken for crack",
        "1 fails on crack recall 90,000 MACs 16.0× 500 µs 30.0× 73.5% 50.0%",
        "2 Chosen: passes with room 900,000 MACs 4.0× 2.00 ms 3.0×",
        "conv 16 of 128",
        "Sensitivities: student",
    ]
    indices = [text.index(fragment) for fragment in expected]
    assert indices == sorted(indices)


def test_untimed_bundle_shows_estimates_and_no_latency(render):
    text = render(["ok", "crack"], timed=False).text
    assert "Estimated speed" in text
    assert "Nothing has been timed on the target, some-board" in text
    assert not re.search(r"\d [µm]s|Timed", text)


def test_page_escapes_names_and_has_no_external_resources(render):
    markup = "\"><script>alert('{{ 7*7 }}')</script><img src=x>"
    page = render(
        [f"ok{markup}", "worn\u202e", f"crack{markup}"], [f"a{markup}", f"b{markup}"], [markup], left_out=[f"b{markup}"]
    )
    assert not {"script", "img", "link", "iframe"} & set(page.tags)
    assert all(value.startswith("#") for key, value in page.attributes if key in ("href", "src"))
    assert f"crack{markup} rare" in page.text
    assert f"{markup} 16 of 128" in page.text
    assert "worn\\u202e" in page.text
    assert "\u202e" not in page.text


def test_page_shows_forty_classes_in_every_mode(render):
    page = render([f"class{index}." for index in range(40)], ["a", "b"])
    assert all(page.text.count(f"class{index}. ") >= 3 for index in range(40))
    assert page.attributes.count(("class", "matrix dense")) == 3 * 6


@pytest.mark.parametrize("speeds", [[1], [1, 0.8], [1, 3, 700], [0.01, 1e5]])
def test_speed_axis_spans_values_with_at_most_seven_ticks(speeds):
    ticks = make_speed_axis(speeds).ticks
    assert ticks[0] <= min(speeds)
    assert max(speeds) <= ticks[-1]
    assert 2 <= len(ticks) <= 7


def test_axes_map_values_to_percentages():
    assert [make_speed_axis([16]).to_percent(speed) for speed in (1, 4, 16)] == [0, 50, 100]
    assert [make_recall_axis([0.5, 1 + 2e-16]).to_percent(recall) for recall in (0.5, 0.9, 1)] == [0, 80, 100]


@pytest.mark.parametrize(("left_out", "is_undiagnosable"), [("right", True), ("left+right", False)])
def test_verdict_names_a_missing_mode_only_if_no_smaller_mode_replaces_it(render, left_out, is_undiagnosable):
    text = render(["ok", "crack"], ["left", "right"], left_out=[left_out]).text
    assert ("the bundle gives no diagnosis" in text) == is_undiagnosable
