"""Records as an HTML table, for Jupyter. All text is escaped."""

from collections.abc import Mapping, Sequence
from typing import Any

from markupsafe import Markup

from optworkers._util.wording import number, printable
from optworkers.counterfactual.analysis.findings import change_in_words, miss_in_words

HEADER = ["Changes", "Before", "After", "Cost", "Status"]
# Without these classes, a notebook takes what stands between two dollar signs for a formula.
TABLE = Markup(
    '<div class="tex2jax_ignore mathjax_ignore"><p><b>{title}</b></p><table>'
    "<thead><tr>{header}</tr></thead><tbody>{rows}</tbody></table>{notes}</div>"
)
ROW = Markup(
    '<tr><th>{}</th><td style="text-align: left">{}</td><td>{}</td><td>{}</td><td>{}</td>'
    '<td style="text-align: left">{}</td></tr>'
)


def html_table(
    title: str,
    key: str,
    labels: Sequence[object],
    records: Sequence[Mapping[str, Any]],
    notes: Sequence[str],
) -> str:
    """`key` heads the column of `labels`, of which each record has one."""
    rows = Markup().join(map(_row, labels, records))
    header, paragraphs = _each_in("<th>{}</th>", [key, *HEADER]), _each_in("<p>{}</p>", notes)
    return str(TABLE.format(title=title, header=header, rows=rows, notes=paragraphs))


def _row(label: object, record: Mapping[str, Any]) -> Markup:
    label = f"{label}, alternative {record['rank']}" if record["rank"] else str(label)
    changes = [change_in_words(each, "\u2192") for each in record["changes"] or ()]
    text = _each_in("<div>{}</div>", changes)
    remarks = filter(None, [record["message"], *miss_in_words(record, whole=False)])
    text += _each_in("<div><i>{}</i></div>", list(remarks))
    before, after, cost = record["prediction"], record["achieved"], record["cost"]
    figures = (
        "" if before is None else number(before, after),
        "" if after is None else number(after, before),
        "" if cost is None else number(cost),
    )
    return ROW.format(printable(label), text, *figures, record["status"])


def _each_in(element: str, texts: Sequence[str]) -> Markup:
    return Markup().join(Markup(element).format(printable(text)) for text in texts)
