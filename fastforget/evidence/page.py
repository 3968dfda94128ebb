"""A report as one self-contained page: no scripts, no links, and all text escaped."""

from html import escape
from typing import Any, Protocol

from fastforget.core.text import format_fact
from fastforget.evidence.tally import Figure

_COLOURS = {"original": "#8a8f98", "unlearned": "#1f6feb", "retrained": "#1a9850"}
_OTHER_COLOUR = "#d97706"
_STYLE = """
.fastforget { font: 15px/1.45 system-ui, sans-serif;
  max-width: 62rem; margin: 1.5rem auto; padding: 0 1rem }
.fastforget .scroll { overflow-x: auto }
.fastforget table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
.fastforget th, .fastforget td { padding: .3rem .6rem; text-align: right;
  border-bottom: 1px solid #8884 }
.fastforget td { white-space: nowrap }
.fastforget tr > :first-child { text-align: left; font-weight: normal }
.fastforget small { opacity: .65 }
.fastforget .verdict { padding: .6rem 1rem; border-left: 5px solid; background: #8881 }
.fastforget figure { display: inline-block; margin: 1rem 1rem 0 0; width: 19rem }
.fastforget dl { display: grid; grid-template-columns: max-content 1fr; gap: .1rem 1rem }
.fastforget dt { opacity: .65 } .fastforget dd { margin: 0; overflow-wrap: anywhere }
"""


class Shown(Protocol):
    """What the page reads of a Report."""

    title: str
    figures: dict[str, dict[str, Figure]]
    facts: dict[str, Any]
    failures: list[str]
    unverified: list[str]
    notes: list[str]
    curves: dict[str, dict[str, list[list[float]]]]

    @property
    def columns(self) -> list[str]: ...
    @property
    def verdict(self) -> str: ...


def _colour(column: str) -> str:
    return _COLOURS.get(column, _OTHER_COLOUR)


def _cell(figure: Figure | None) -> str:
    if figure is None:
        return "<td></td>"
    return f"<td>{figure.value:.1f} <small>{figure.low:.1f}&ndash;{figure.high:.1f}</small></td>"


def _intervals(row: dict[str, Figure], columns: list[str]) -> str:
    """Each column's value and interval on an axis from 0 to 100."""
    height = 7 * len(columns) + 4
    marks = [f'<rect x="4" width="200" height="{height}" fill="#8881"/>']
    for place, column in enumerate(columns):
        if figure := row.get(column):
            y, colour = 5.5 + 7 * place, _colour(column)
            marks.append(
                f'<path d="M{4 + 2 * figure.low:.1f} {y}H{4 + 2 * figure.high:.1f}" '
                f'stroke="{colour}" '
                f'stroke-width="2"/>'
                f'<circle cx="{4 + 2 * figure.value:.1f}" cy="{y}" r="3" fill="{colour}"/>'
            )
    return f'<td><svg width="208" height="{height}" aria-hidden="true">{"".join(marks)}</svg></td>'


def _plot(title: str, curves: dict[str, list[list[float]]]) -> str:
    parts = ['<path d="M0 100L100 0M0 0V100H100" fill="none" stroke="#8888" stroke-width=".5"/>']
    for tick in (0, 50, 100):
        parts.append(f'<text x="{tick}" y="107" text-anchor="middle">{tick}</text>')
        parts.append(f'<text x="-2" y="{102 - tick}" text-anchor="end">{tick}</text>')
    for column, points in curves.items():
        path = " ".join(f"{x:.1f},{100 - y:.1f}" for x, y in points)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{_colour(column)}"/>')
    frame = 'viewBox="-13 -4 120 114" font-size="5" fill="currentColor" role="img"'
    svg = f"<svg {frame}>{''.join(parts)}</svg>"
    return f"<figure>{svg}<figcaption>{escape(title)}</figcaption></figure>"


def fragment(report: Shown) -> str:
    columns = report.columns
    head = "".join(f'<th style="color:{_colour(name)}">{escape(name)}</th>' for name in columns)
    rows = "".join(
        f"<tr><th>{escape(metric)}</th>{''.join(_cell(row.get(c)) for c in columns)}"
        f"{_intervals(row, columns)}</tr>"
        for metric, row in report.figures.items()
    )
    facts = "".join(
        f"<dt>{escape(k)}</dt><dd>{escape(format_fact(v))}</dd>" for k, v in report.facts.items()
    )
    colour = "#d73027" if report.failures else _OTHER_COLOUR if report.unverified else "#1a9850"
    return (
        f'<style>{_STYLE}</style><div class="fastforget"><h2>{escape(report.title)}</h2>'
        f'<p class="verdict" style="border-color:{colour}">'
        f"<b>Verdict:</b> {escape(report.verdict)}</p>"
        f'<div class="scroll"><table><tr><th>Percent, with 95% interval</th>'
        f"{head}<th>0 to 100</th></tr>"
        f"{rows}</table></div>{''.join(_plot(*item) for item in report.curves.items())}"
        f"<dl>{facts}</dl>{''.join(f'<p>{escape(note)}</p>' for note in report.notes)}</div>"
    )


def page(report: Shown) -> str:
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        '<meta name="color-scheme" content="light dark">'
        f"<title>{escape(report.title)}</title>{fragment(report)}</html>\n"
    )
