"""Markdown that GitHub and MkDocs read alike."""

import re
from collections.abc import Collection, Mapping, Sequence

MARK = "<!-- Written by `python -m tools.pages`. Do not edit. -->"


def text(value: object) -> str:
    """The value as one line of plain text.

    Markup is escaped as entities, since GitHub and MkDocs differ on what a backslash escapes.
    """
    markup = r"[\\`*\[\]<>&|~$#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)"
    return re.sub(markup, lambda found: f"&#{ord(found[0])};", " ".join(str(value).split()))


def code(value: object) -> str:
    line = " ".join(str(value).split())
    return f"<code>{text(line)}</code>" if re.search(r"[`|]|\\$|^$", line) else f"`{line}`"


def table(rows: Sequence[Mapping[str, str]], left: Collection[str] | None = None) -> str:
    """A table without its empty columns. Given `left`, columns not named in it align right."""
    names = dict.fromkeys(name for row in rows for name in row)
    columns = [name for name in names if any(row.get(name) for row in rows)]
    if not columns:
        return ""
    rule = ["---" if left is None or name in left else "--:" for name in columns]
    lines = [columns, rule, *([row.get(name, "") for name in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def page(title: str, *blocks: str) -> str:
    # MkDocs finds the title only if nothing comes before it.
    return "\n\n".join(filter(None, [f"# {title}", MARK, *blocks])) + "\n"
