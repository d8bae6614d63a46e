"""Reads the parts of a Markdown page that the checks look at."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
HEADING = re.compile(r"^#+ (.*)$", re.MULTILINE)
LINK = re.compile(r"\]\(([^)]+)\)")


class Failure(Exception):
    """A page says something that is not so."""


def expect(holds: object, complaint: str) -> None:
    if not holds:
        raise Failure(complaint)


def code_spans(text: str) -> list[str]:
    return re.findall(r"`([^`]+)`", text)


@dataclass(frozen=True)
class Block:
    page: str
    heading: str
    line: int
    language: str
    text: str


class Page:
    def __init__(self, name: str) -> None:
        self.name = name
        self.path = ROOT / name
        self.text = self.path.read_text(encoding="utf-8")
        self.prose = FENCE.sub("", self.text)

    def blocks(self) -> list[Block]:
        found = []
        for fence in FENCE.finditer(self.text):
            before = self.text[: fence.start()]
            heading = HEADING.findall(FENCE.sub("", before))[-1]
            found.append(Block(self.name, heading, before.count("\n") + 1, fence[1], fence[2]))
        return found

    def links(self) -> list[str]:
        return LINK.findall(self.prose)

    def anchors(self) -> set[str]:
        """Those that GitHub gives the headings, and those that are written out."""
        slugs = (re.sub(r"[^\w -]", "", it.lower()) for it in HEADING.findall(self.prose))
        written = re.findall(r'<a id="([^"]+)">', self.prose)
        return {slug.replace(" ", "-") for slug in slugs} | set(written)

    def rows(self) -> Iterator[dict[str, str]]:
        """The rows of every table, with each cell under its column's title."""
        for table in re.findall(r"(?:^\|.*\n)+", self.prose, re.MULTILINE):
            titles, _, *rows = (
                [cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]]
                for line in table.splitlines()
            )
            for row in rows:
                yield dict(zip(titles, row, strict=True))
