"""What the result of `explain` shows, and the labels that it keeps."""

import pickle
import re
from xml.etree import ElementTree

import pandas as pd
import pytest

import optworkers
from optworkers.report import write_report
from tests.counterfactual import loans
from tests.counterfactual.loans import ask

MARKUP = "<img src=x> $a$ & b"


def applicants():
    return pd.DataFrame(loans.ROWS, index=pd.Index([40, 10, 30, 20], name="case"))


def cells(found):
    rows = ElementTree.fromstring(found._repr_html_()).iter("tr")
    return [["|".join(cell.itertext()) for cell in row] for row in rows]


def test_a_table_has_each_rows_changes_predictions_and_status():
    rows = applicants().set_axis([MARKUP, "b", "c", "d"]).assign(debt=[6, 1, None, 5])
    header, first, second, third, _ = cells(found := ask(rows, job={"immutable": True}))
    assert header == ["row", "Changes", "Before", "After", "Cost", "Status"]
    after = found[0]["changes"][0]["after"]
    assert first[:3] + first[-1:] == [MARKUP, f"debt 6 \u2192 {after}", "0.2", "optimal"]
    assert second == ["b", "", "-1.2", "-1.2", "0", "satisfied"]
    assert third == ["c", "debt is empty", "", "", "", "invalid_input"]
    assert "mathjax_ignore" in found._repr_html_()


def test_a_long_table_is_cut_short():
    found = ask(pd.concat([applicants()] * 10))
    assert len(cells(found)) == 31
    assert "10 more records" in found._repr_html_()


def test_the_index_labels_each_record():
    rows = applicants()
    found = ask(rows, solver={"alternatives": 2})
    rows.index = [0, 1, 2, 3]
    frame = pickle.loads(pickle.dumps(found)).to_pandas()
    assert frame.index.name == "case"
    assert frame.index.tolist() == [[40, 10, 30, 20][row] for row in frame["row"]]
    assert frame.columns.tolist() == found.table().column_names
    assert "\n  case 40: " in repr(found)
    assert "\n  case 40, alternative 1: " in repr(found)
    assert "\n  row 30: " in repr(ask(applicants().loc[30]))


def test_an_id_comes_before_the_index_and_may_be_it():
    assert "\n  name ann: " in repr(ask(applicants(), id="name"))
    frame = ask(applicants(), id="case").to_pandas()
    assert frame.groupby("case").size().index.tolist() == sorted(frame.index)


def test_several_levels_of_index_are_kept():
    rows = applicants().set_index("name", append=True)
    assert ask(rows).to_pandas().index.equals(rows.index)


def test_the_report_is_that_of_a_run(tmp_path):
    def body(path):
        return re.search("(?s)<h1>.*?</h1>", text := path.read_text())[0], re.search(
            "(?s)<main>.*</main>", text
        )[0]

    rows = applicants().assign(region=["n", "s", "n", "s"])
    results = optworkers.run(loans.write_job(tmp_path, rows.to_dict("list")), tmp_path / "run")
    write_report(results, tmp_path / "run.html", by=["region", "debt"])
    ask(rows, id="name").report(tmp_path / "results" / "call.html", by=["region", "debt"])
    assert body(tmp_path / "results" / "call.html") == body(tmp_path / "run.html")
    assert "RUN_FOLDER" not in (tmp_path / "results" / "call.html").read_text()
    with pytest.raises(optworkers.InputError, match="Did you mean 'region'"):
        ask(rows).report(tmp_path / "other.html", by="regoin")


def test_the_report_states_a_price_list(tmp_path):
    ask(loans.ROWS, debt={"fixed_cost": 25}).report(tmp_path / "page.html")
    assert "debt: 25 for any change" in (tmp_path / "page.html").read_text()
