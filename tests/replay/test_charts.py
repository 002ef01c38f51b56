import math
import re
from xml.etree import ElementTree

from hypothesis import given
from hypothesis import strategies as st

from guard.text.charts import Chart, Marker, Series, render_svg


def lines_of(svg):
    return [element for element in ElementTree.fromstring(svg).iter() if element.get("fill") == "none"]


def test_thinning_keeps_a_lone_spike_and_a_lone_dip():
    values = [1.0] * 100_000
    values[31_415], values[77_777] = 9.0, 0.0
    svg = render_svg(Chart("loss", [Series(range(len(values)), values)]))
    assert len(set(re.findall(r" ([\d.]+)", lines_of(svg)[0].get("d")))) == 3
    assert len(svg) < 40_000


def test_a_line_breaks_at_a_nan():
    svg = render_svg(Chart("loss", [Series(range(5), [1, 2, math.nan, 2, 1])]))
    assert lines_of(svg)[0].get("d").count("M") == 2


def test_a_muted_branch_is_drawn_behind():
    svg = render_svg(Chart("loss", [Series([0, 1], [1, 2]), Series([0], [3], muted=True)]))
    assert ["L" in line.get("d") for line in lines_of(svg)] == [False, True]


def test_the_log_scale_is_for_wide_ranges_of_positive_values():
    def is_log(values):
        return "log scale" in render_svg(Chart("loss", [Series([0, 1], values)], log_scale=None))

    assert [is_log(values) for values in ([1, 1e4], [1, 2], [-1, 1e4])] == [True, False, False]


def test_text_stays_text():
    text = '<script>"&'
    svg = render_svg(Chart(text + "\0", [], [Marker(1, text, text)], x_label=text))
    assert "<script" not in svg
    assert "".join(ElementTree.fromstring(svg).itertext()).count(text) == 4


@given(st.lists(st.floats(), max_size=6), st.sampled_from([None, False, True]))
def test_any_values_give_finite_coordinates(values, log_scale):
    svg = render_svg(Chart("loss", [Series(range(len(values)), values)], log_scale=log_scale))
    assert re.fullmatch(r"[MLh\d. ]*", lines_of(svg)[0].get("d"))
