"""What a notebook shows. Everything here takes plain text, and escapes it.

Text takes the page's colour, and lines are a translucent grey, so that it reads on light and dark themes alike.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape
from typing import NamedTuple

_LINE = "1px solid rgba(128,128,128,0.4)"
_CELL = f"text-align:left;vertical-align:top;padding:0.4em 0.8em;border:none;border-bottom:{_LINE}"
_CODE = "margin:0;padding:0;font-family:monospace;color:inherit;background:none;white-space:pre-wrap"


class Code(NamedTuple):
    """Text whose spaces and line breaks matter."""

    text: str


Row = Sequence[str | Code]


def card(title: str, facts: Iterable[str], tree: str, *, columns: Sequence[str] = (), rows: Iterable[Row] = ()) -> str:
    """A headline of facts, above a tree and, if there are columns, a table."""
    parts = [f"<div>{' · '.join([f'<b>{escape(title)}</b>', *map(escape, facts)])}</div>"]
    if tree:
        parts.append(f'<div style="margin:0.5em 0">{_content(Code(tree))}</div>')
    if columns:
        head, body = _row("th", columns), "".join(_row("td", row) for row in rows)
        style = "border-collapse:collapse;table-layout:auto;margin:0;color:inherit"
        parts.append(f'<table style="{style}"><thead>{head}</thead><tbody>{body}</tbody></table>')
    return f'<div style="border-left:{_LINE};border-left-width:3px;padding:0.2em 0.8em">{"".join(parts)}</div>'


def _row(tag: str, cells: Row) -> str:
    return "<tr>" + "".join(f'<{tag} style="{_CELL}">{_content(cell)}</{tag}>' for cell in cells) + "</tr>"


def _content(item: str | Code) -> str:
    return f'<pre style="{_CODE}">{escape(item.text)}</pre>' if isinstance(item, Code) else escape(item)
