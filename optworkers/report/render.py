"""Puts a kind's page between the parts that all reports share, and writes it."""

import json
from collections.abc import Sequence
from os import PathLike, fspath
from pathlib import PurePath
from typing import Any

import jinja2

import optworkers
from optworkers._util.wording import counted, duration_in_words
from optworkers.io.storage import file_name, is_uri
from optworkers.jobs.kinds import kind_module
from optworkers.report import page as parts
from optworkers.report.charts import to_svgs
from optworkers.report.groups import add_comparisons
from optworkers.report.page import Card, Page, isolated, to_html
from optworkers.report.statuses import left_out, outcomes, show_command, unanswered_card
from optworkers.runs.publishing import publishing
from optworkers.runs.results import Results

DEFAULT_NAME = "report.html"


def write_report(
    results: Results,
    to: str | PathLike[str] | None = None,
    by: str | Sequence[str] | None = None,
) -> str:
    """Write the report, by default into the run folder, and return where it went.

    `by` names one or more input columns whose groups to compare.
    """
    by = [by] if isinstance(by, str) else list(dict.fromkeys(by or ()))
    to = _in_run_folder(results.location) if to is None else fspath(to)
    with publishing(results, to) as draft:
        draft.write_text(_render(results, by), encoding="utf-8")
    return to


def _in_run_folder(location: str) -> str:
    if not is_uri(location):
        return str(PurePath(location, DEFAULT_NAME))
    folder, mark, options = location.partition("?")
    return f"{folder.rstrip('/')}/{DEFAULT_NAME}{mark}{options}"


def _render(results: Results, by: Sequence[str]) -> str:
    record, progress = results.record, results.progress()
    page = _page(results, progress, by)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    for cell in (parts.Bar, parts.Number, parts.Plot, parts.Sentence, parts.Tags):
        templates.tests[cell.__name__.lower()] = cell.__instancecheck__
    templates.filters.update(prose=to_html, isolated=isolated)
    return templates.get_template("template.html").render(
        page=page,
        cards=_in_full_rows([card for card in page.cards if card.chart or card.rows]),
        progress=progress,
        outcomes=outcomes(progress["statuses"]),
        to_svgs=to_svgs,
        left_out=left_out(progress["statuses"], page.left_out),
        source=file_name(results.job["input"]),
        show_command=show_command(results),
        n_leading=parts.MOST_LEADING_FINDINGS,
        size=counted(record["rows"], "row"),
        duration=duration_in_words(record["seconds"]),
        day=record["created"][:10],
        version=optworkers.__version__,
        settings={
            key: json.dumps(value, ensure_ascii=False)
            for key, value in record["settings"].items()
            if value not in (None, [], {})
        },
    )


def _page(results: Results, progress: dict[str, Any], by: Sequence[str]) -> Page:
    if not progress["rows"]:
        return Page("The input has no rows", ["The job ran, and had nothing to answer."])
    if not progress["rows_done"]:
        return Page("No row is finished yet")
    statuses = progress["statuses"]
    page: Page = kind_module(progress["kind"], "report").build_page(results, statuses)
    if by:
        add_comparisons(page, results, by)
    page.cards.append(unanswered_card(results, statuses))
    return page


def _in_full_rows(cards: list[Card]) -> list[Card]:
    """The cards two abreast. A narrow one waits for the next narrow one, or else is widened."""
    placed: list[Card] = []
    unpaired = None
    for card in cards:
        if card.wide or unpaired is None:
            placed.append(card)
            unpaired = unpaired if card.wide else len(placed)
        else:
            placed.insert(unpaired, card)
            unpaired = None
    if unpaired is not None:
        placed[unpaired - 1].wide = True
    return placed
