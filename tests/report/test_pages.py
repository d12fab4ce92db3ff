"""Opens each kind's report in headless Chromium, and reads it as a person would."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier
from typer.testing import CliRunner

import optworkers
from optworkers.cli.commands import app
from optworkers.counterfactual import save_model
from optworkers.errors import InputError
from optworkers.report import write_report
from optworkers.report.groups import add_comparisons
from optworkers.report.page import Page
from tests.released.make import FOLDER
from tests.report import jobs
from tests.report.jobs import IMAGE, SCRIPT


@pytest.fixture
def view(browser):
    page, complaints, requests = browser.new_page(), [], []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)
    page.on("request", lambda request: requests.append(request.url))

    def show(results, charts, by=None):
        address = Path(write_report(results, by=by)).as_uri()
        page.goto(address)
        assert (complaints, requests) == ([], [address])
        assert page.locator("script, img").count() == 0
        drawings = [each.bounding_box() for each in page.locator("figure svg:visible").all()]
        assert len(drawings) == charts
        assert all(box["width"] > 400 and box["height"] > 150 for box in drawings)
        assert not {"nan", "None", "nan%"} & set(page.inner_text("body").split())
        return page

    yield show
    page.close()


def table(page, title):
    card = page.locator("section", has=page.get_by_role("heading", name=title))
    return [
        [cell.strip() for cell in row.locator("td").all_inner_texts()]
        for row in card.locator("tbody tr").all()[:5]
    ]


def test_counterfactual(view, tmp_path):
    # The first team must come down from 0.75 to 0.25, and the second from 0.5.
    results = jobs.counterfactual(tmp_path, [0.75, 0.5] * 20 + [0.1, np.nan])
    page = view(results, charts=2, by="team")
    assert page.inner_text("h1") == (
        f"All 40 rows that miss the target can reach it, most often by lowering {SCRIPT}"
    )
    assert f"higher where team is {SCRIPT}: 0.6, against 0.35 for b." in page.inner_text("header")
    assert table(page, "What the answers change") == [[SCRIPT, "\u22120.375", "100%"]]
    assert table(page, "By team")[0][:4] == [SCRIPT, "21", "4.8%", "100%"]
    assert table(page, "Sample answers")[0][2:] == ["1.5 → 1", "0.35"]
    shown = float(table(page, "Sample answers")[0][1].removeprefix(f"{SCRIPT} 0.5 → "))
    assert shown == results.changes()["after"][1].as_py()
    assert "show RUN_FOLDER ID" in page.inner_text("footer")
    assert table(page, "Rows without an answer")[0][:2] == [f"{IMAGE}41", "invalid_input"]
    assert "This leaves out 1 of 42 rows: 1 invalid_input." in page.inner_text("header")
    assert "adds 0.1, plus the size of the change as a share" in page.inner_text("main")
    assert page.inner_text(".premise").endswith(
        "The rules: no change to second; numbers at least 0 and at most 1. "
        "To see one row's advice, run optworkers show RUN_FOLDER ID."
    )
    assert page.locator("header li").count() == 1
    track = page.locator("section", has_text="By team").locator(".track").first
    assert track.locator("i").bounding_box()["width"] < 0.06 * track.bounding_box()["width"]
    assert "This shows 6 of 40" in page.inner_text("main")
    assert "1 satisfied" in page.inner_text(".outcomes")


def test_several_models_and_a_broken_relation(view, tmp_path):
    """Both models put out about `used`. Each answer raises it to 1,234.5, past `limit`."""
    for name, slope in (("a", 1.0), ("b", 2.0)):
        np.savez(tmp_path / f"{name}.npz", W0=np.eye(2), W1=[[slope, 0]])
    limit = np.append(np.arange(100.0, 1100, 10), [2000, 3000])
    settings = """
        kind = "counterfactual"
        model = ["a.npz", "b.npz"]
        target = { at_least = 1234.49 }
        features.order = ["used", "limit"]
        features.ranges_from = "rows.parquet"
        features.keep_relations = false
        feature.used.step = 0.5
        feature.limit.immutable = true
    """
    results = jobs.run(tmp_path, settings, {"used": limit - 5, "limit": limit})
    page = view(results, charts=2)
    findings = page.locator("header li").all_inner_texts()
    assert "each of 2 models (a.npz, b.npz) is at least 1234.49." in page.inner_text(".premise")
    assert findings[0].startswith("100 of 100 answers (100%) break a relation")
    assert "used <= limit. To keep them, set keep_relations = true" in findings[0]
    assert table(page, "Sample answers")[0][1].endswith("→ 1234.5")
    assert "It breaks used <= limit" in results.show(row=0)


def test_a_class_is_named_as_the_target(view, tmp_path):
    rows = pd.DataFrame({"hours": np.arange(40.0), "job": ["cook", "vet"] * 20})
    encoder = make_column_transformer((OneHotEncoder(), ["job"]), (SimpleImputer(), ["hours"]))
    pipeline = make_pipeline(encoder, DecisionTreeClassifier())
    save_model(pipeline.fit(rows, np.where(rows.job == "vet", SCRIPT, "no")), tmp_path / "m.onnx")
    settings = f"""
        kind = "counterfactual"
        model = "m.onnx"
        target.class = "{SCRIPT}"
        features.ranges_from = "rows.parquet"
    """
    columns = {"hours": pa.array([None, *range(39)], pa.float64()), "job": list(rows.job)}
    page = view(jobs.run(tmp_path, settings, columns), charts=2)
    assert f"m.onnx predicts the class \u201c{SCRIPT}\u201d" in page.inner_text("header")
    assert table(page, "Sample answers")[0][1:3] == ["job cook → vet", "0 → 1"]


def test_unproved_answers_show_their_gaps(view, tmp_path):
    results = jobs.with_unproved_rows(jobs.counterfactual(tmp_path, [0.75] * 3))
    page = view(results, charts=3)
    assert "3 rows ended without a proof" in page.inner_text("header")
    assert "median 25" in page.locator("figure").last.text_content()


def test_the_usual_change_is_the_median(view, tmp_path):
    page = view(jobs.counterfactual(tmp_path, [0.3, 0.35, 1]), charts=2)
    assert table(page, "What the answers change")[0][1] == "\u22120.1"


def test_one_row_gets_no_histogram(view, tmp_path):
    page = view(jobs.counterfactual(tmp_path, [0.75]), charts=0)
    assert "1\nchange per answer" in page.inner_text(".figures")
    page.set_viewport_size({"width": 390, "height": 800})
    label = "cell => getComputedStyle(cell, '::before').content"
    assert page.locator("main td").first.evaluate(label) == '"Feature"'


@pytest.mark.parametrize(
    ("step", "kind", "title", "first"),
    [
        ("D", pa.date32(), "month", ["2025-01", "31"]),
        ("D", pa.string(), "month", ["2025-01", "31"]),
        ("h", pa.timestamp("ns", "UTC"), "day", ["2025-01-01", "24"]),
        ("W", pa.date64(), "quarter", ["2025 Q1", "13"]),
    ],
)
def test_many_dates_are_compared_by_period(view, tmp_path, step, kind, title, first):
    times = pa.array(pd.date_range("2025-01-01", periods=200, freq=step))
    dates = times.cast(kind) if step == "h" else times.cast(pa.date32()).cast(kind)
    page = view(jobs.projection(tmp_path, [9] * 200, day=dates), charts=2, by="day")
    assert table(page, f"By {title} of day")[0][:2] == first


def test_all_infeasible(view, tmp_path):
    page = view(jobs.counterfactual(tmp_path, [0.5] * 4, at_most=0.1), charts=0, by="team")
    assert page.inner_text("h1") == "No allowed change helps the 4 rows that miss the target"
    assert "reachable" in table(page, re.compile("^Rows without an answer"))[0][2]
    assert page.locator(".outcomes div i").bounding_box()["width"] > 400


def test_empty_run(view, tmp_path):
    page = view(jobs.counterfactual(tmp_path, []), charts=0)
    assert page.inner_text("h1") == "The input has no rows"


def test_run_with_nothing_finished(view, tmp_path):
    results = jobs.projection(tmp_path, [4])
    Path(results.dataset().files[0]).unlink()
    (tmp_path / "run" / "run.json").write_text(json.dumps(results.record | {"state": "stopped"}))
    page = view(optworkers.open_results(tmp_path / "run"), charts=0)
    assert "This run is stopped. The report covers what is finished: 0 of 1 row" in page.inner_text(
        "header"
    )


def test_projection(view, tmp_path):
    page = view(jobs.projection(tmp_path, [9, 4, 8, 1, 7]), charts=2, by="team")
    assert page.inner_text("h1") == (
        f"80% of the 5 proposals had to move; {SCRIPT} ends at its maximum in 75% of them"
    )
    assert table(page, "bounds of leaves") == [[SCRIPT, "2", "6", "4.8", "20%", "60%"]]
    assert table(page, "By team")[0] == [SCRIPT, "3", "4 ± 5\ntoo few to compare"]


def test_projection_with_no_feasible_row(view, tmp_path):
    page = view(jobs.projection(tmp_path, [4, 5], total=100), charts=0)
    assert page.inner_text("h1") == "No row could be projected onto the tree"


@pytest.mark.parametrize(
    ("settings", "charts"), [('optimizer = "both"', 2), ('label = "label"', 3)]
)
def test_anomaly(view, tmp_path, settings, charts):
    page = view(jobs.anomaly(tmp_path, settings), charts, by="team")
    assert page.inner_text("h1").endswith(
        f"of 399 scored rows are flagged, most often for {SCRIPT}"
    )
    assert table(page, "Top alerts")[0][:2] == [f"{IMAGE}0", "inf"]
    assert {name for name, _ in table(page, "Weights")[:3]} == {SCRIPT, "second", "third"}
    assert ("recall on unseen rows" in page.inner_text("header")) == ("label" in settings)
    objective = "average precision" if "label" in settings else "fitness"
    assert objective in page.locator("li", has_text="maximized").inner_text()


def test_anomaly_with_an_earlier_detector(view, tmp_path):
    jobs.anomaly(tmp_path)
    (tmp_path / "next").mkdir()
    results = jobs.anomaly(tmp_path / "next", 'detector = "../run/detector.json"')
    assert "of those it was tuned on" in view(results, charts=1).inner_text("header")


def test_headlines_say_which_rows_they_leave_out(view, tmp_path):
    page = view(jobs.projection(tmp_path, [4] * 30, total=[10] * 3 + [100] * 27), charts=2)
    assert page.inner_text("h1") == "The 3 proposals that could be projected were already feasible"
    assert page.inner_text(".warning") == "This leaves out 27 of 30 rows: 27 infeasible."


def test_a_single_usable_row(view, tmp_path):
    page = view(jobs.counterfactual(tmp_path, [0.1] + [np.nan] * 29), charts=0)
    assert page.inner_text("h1") == "The only usable row is already on target"
    assert page.inner_text(".warning") == "This leaves out 29 of 30 rows: 29 invalid_input."


def test_several_columns_of_the_input_are_compared(view, tmp_path):
    """Only branch 7 is far out, and a range of branches would hide which one it is."""
    branch = np.arange(600) % 30
    results = jobs.projection(tmp_path, np.where(branch == 7, 9, 6.5), branch=branch)
    page = view(results, charts=2, by=["team", "branch", "second"])
    titles = [title for title in page.locator("h2").all_inner_texts() if title.startswith("By")]
    assert titles == ["By team", "By ranges of branch", "By branch", "By second"]
    assert "higher where branch is 7: 6, against 1 for the other rows" in page.inner_text("header")
    assert [row[:2] for row in table(page, "By ranges")[::4]] == [
        ["under 6", "120"],
        ["24 and over", "120"],
    ]


def test_the_command_takes_by_twice_and_counts_a_row_with_alternatives_once(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "released/0.1.0/people", tmp_path / "job")
    manifest = folder / "run/run.json"
    manifest.write_text(manifest.read_text().replace(FOLDER, str(folder)))
    ended = CliRunner().invoke(app, ["report", str(folder / "run"), "--by=job", "--by=debt"])
    assert ended.exit_code == 0, ended.exception
    page = (folder / "run/report.html").read_text()
    assert re.findall(r'data-label="Rows">(\d+)', page) == ["1", "2", "2", *"11111"]


def test_a_column_that_the_input_lacks_is_refused(tmp_path):
    with pytest.raises(InputError, match="Did you mean 'team'"):
        write_report(jobs.projection(tmp_path, [4]), by="taem")
    assert not (tmp_path / "run" / "report.html").exists()


DAYS = pd.date_range("2024-09-01", periods=199)


@pytest.mark.parametrize(
    ("cells", "first"),
    [
        (pd.date_range("2024-09-01", periods=200, freq="h", tz="America/Santiago"), "2024-09-01"),
        (pd.date_range("2024-10-27", periods=200, freq="2min", tz="Europe/Berlin"), "00:00"),
        ([*DAYS.strftime("%m/%d/%Y"), ""], "2024-09"),
        ([*DAYS.strftime("%d.%m.%Y"), "31.12.9999"], "2024-09"),
        (pd.date_range("2024-09-01", periods=200, freq="h").strftime("%FT%T+09:00"), "2024-09-01"),
        ([f"{code:04}" for code in range(20)] * 10, "0000"),
        ([f"{1000 + code}-01" for code in range(20)] * 10, "1000-01"),
        ([f"1.10.{10 + patch}" for patch in range(20)] * 10, "1.10.10"),
    ],
)
def test_dates_are_grouped_by_their_own_clock_however_spelt(tmp_path, cells, first):
    results = jobs.projection(tmp_path, [9] * 200, day=pa.array(cells))
    add_comparisons(page := Page(""), results, ["day"])
    names = [row[0] for row in page.cards[0].rows]
    assert names[0].endswith(first)
    assert page.cards[0].total_rows <= 20
