"""The benchmark's own measuring and reporting, on made-up results and processes."""

import sys
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from benchmark import REPOSITORY, chart, process, report, results
from benchmark.results import Calibration, Conversion, Part

OURS = Conversion("Net", "Keras", "quantize", seconds=2, peak_bytes=10**8, file_bytes=5000, sqnr=30, latency=0.001)
CONVERTER = replace(OURS, tool="TFLiteConverter", seconds=16, peak_bytes=10**9, sqnr=27)
QUANTIZER = replace(CONVERTER, tool="ai-edge-quantizer", seconds=12, last_step_seconds=3)
BROKEN = replace(QUANTIZER, seconds=1, sqnr=None, latency=None, failure="aborts")


def python(code):
    return [sys.executable, "-c", code]


def test_peak_memory_is_the_childs_own():
    ballast = b"x" * 200_000_000
    assert process.run(python("pass")).peak_bytes < len(ballast) / 4
    assert process.run(python("b'x' * 200_000_000")).peak_bytes > len(ballast)


@pytest.mark.parametrize(
    ("code", "reason"),
    [("raise KeyError(1)", "KeyError: 1"), ("import os; os.kill(os.getpid(), 9)", "SIGKILL"), ("exit(3)", "status 3")],
)
def test_a_failed_process_gives_its_reason(code, reason):
    with pytest.raises(process.Failure, match=reason):
        process.run(python(code))


def test_losses_are_to_the_best_peer_on_each_measure():
    assert report.losses([OURS, CONVERTER, QUANTIZER]) == []
    assert report.losses([OURS, replace(CONVERTER, sqnr=31), replace(QUANTIZER, latency=0.0005)]) == [
        "- Net, `quantize`: SQNR 30.0 dB against TFLiteConverter's 31.0 dB; "
        "latency 1.00 ms against ai-edge-quantizer's 0.500 ms."
    ]


def test_a_failure_is_a_loss_for_us_and_no_win_for_a_peer():
    assert report.losses([OURS, CONVERTER, BROKEN]) == []
    assert report.losses([replace(BROKEN, tool="quantize"), CONVERTER]) == ["- Net, `quantize`: aborts."]


def test_a_ruined_model_is_a_loss_even_if_the_peers_do_worse():
    rows = [replace(OURS, sqnr=2), replace(CONVERTER, sqnr=1)]
    assert report.losses(rows) == ["- Net, `quantize`: at 2.0 dB, the model is of no use."]


def test_the_summary_takes_geometric_means_where_both_work():
    second = [replace(OURS, model="B", seconds=8, sqnr=26), replace(CONVERTER, model="B")]
    third = [replace(OURS, model="C"), replace(BROKEN, model="C", tool="TFLiteConverter")]
    summary = report.summary([OURS, CONVERTER, *second, *third])
    assert summary.endswith("| `quantize` | 2 | 4.0 (2.0 to 8.0) | 10% (10 to 10) | +1.0 dB (-1.0 to +3.0) |")


def test_saved_results_replace_only_the_figures_of_the_page(tmp_path):
    results.save(tmp_path, "conversion", Part("bench", "a machine", conversions=[OURS, CONVERTER, BROKEN]))
    results.save(tmp_path, "calibration", Part("bench", "another", calibrations=[Calibration("Net", 2, 0.003, 0.002)]))
    page = (REPOSITORY / "docs/benchmarks.md").read_text()
    written = report.with_figures(page, report.figures(results.load(tmp_path)))
    assert "| Net, Keras | `quantize` | 2.00 s | 100 MB | 30.0 dB | 5.00 kB | 1.00 ms |" in written
    assert "- Net: ai-edge-quantizer aborts" in written
    assert "| Net | 2 | 3.00 ms | 2.00 ms | 1.50 |\n\nWe are slower than XNNPACK on Net." in written
    assert report.with_figures(written, "") == report.with_figures(page, "")


def test_bars_are_in_proportion_and_a_failure_has_none():
    picture = ElementTree.fromstring(chart.draw([OURS, CONVERTER, BROKEN]))
    bars = [float(box.get("width")) for box in picture.findall("{*}rect[@y]") if float(box.get("y")) >= chart.TOP]
    our_time, our_sqnr, their_time, their_sqnr = bars
    assert (our_time / their_time, our_sqnr / their_sqnr) == pytest.approx((2 / 16, 30 / 27), rel=0.01)
    assert "ai-edge-quantizer fails" in picture.itertext()
