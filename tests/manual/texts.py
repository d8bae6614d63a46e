"""The checks that need no server. Each yields what it finds wrong."""

import re
from collections import Counter
from collections.abc import Iterator

from pages import LINK, ROOT, Page, code_spans

CHINESE = ".zh-CN.md"
CODE = re.compile(r"`([A-Z_]+)` \((\d+)\)")
# Comments and characters are matched so that a quote in one does not open a string.
RUST_TOKEN = re.compile(r"""//[^\n]*|'\\?.'|r(#+)".*?"\1|"((?:[^"\\]|\\.)*)\"""", re.DOTALL)


def product_strings() -> list[str]:
    """The string literals of the product, without those of its unit tests."""
    strings = []
    for path in (*ROOT.glob("src/**/*.rs"), *ROOT.glob("shards/src/**/*.rs")):
        if "tests" not in path.relative_to(ROOT).with_suffix("").parts:
            source = path.read_text(encoding="utf-8").partition("#[cfg(test)]\nmod tests {")[0]
            strings += [re.sub(r"\\\n\s*", "", text) for _, text in RUST_TOKEN.findall(source)]
    return strings


def pattern(quote: str) -> re.Pattern[str]:
    return re.compile(".+".join(map(re.escape, quote.split("…"))))


def quoted_errors(page: Page) -> Iterator[str]:
    """Apache's client has its texts in columns with another title, since its source is not here."""
    quotes = [quote for row in page.rows() for quote in code_spans(row.get("Text", ""))]
    if not quotes:
        yield f"{page.name} has no column of error texts"
    strings = "\n".join(product_strings())
    for quote in quotes:
        if not pattern(quote).search(strings):
            yield f"{page.name} quotes {quote!r}, which the source does not have"


def response_codes(page: Page) -> Iterator[str]:
    files = ("src/protocol/code.rs", "src/grpc/status.rs")
    source = "".join((ROOT / name).read_text(encoding="utf-8") for name in files)
    for name, number in CODE.findall(page.prose):
        if f" {name} = {number}," not in source:
            yield f"{page.name} names the code {name} ({number}), which the source does not have"


def config_keys(page: Page) -> Iterator[str]:
    """The tables of the configuration's page are generated from the source."""
    known = {row.get("Key") for row in Page("docs/configuration.md").rows()}
    known.add("`instanceName`")  # A client's setting.
    for span in code_spans(page.prose):
        key = re.fullmatch(r"([a-z]+[A-Z]\w*)(=.*)?", span)
        if key and f"`{key[1]}`" not in known:
            yield f"{page.name} names {key[1]}, which is no config key"


def links(page: Page) -> Iterator[str]:
    for link in page.links():
        name, _, anchor = link.partition("#")
        target = (page.path.parent / name).resolve() if name else page.path
        if not target.exists():
            yield f"{page.name} links to {link}, which does not exist"
        elif anchor and anchor not in Page(str(target.relative_to(ROOT))).anchors():
            yield f"{page.name} links to {link}, which has no such heading"


def shared_with_translation(page: Page) -> dict[str, Counter[str]]:
    """A link may lead to either language, and the one to the page's own twin does not count."""
    targets = [link.replace(CHINESE, ".md") for link in page.links()]
    own_name = page.path.name.replace(CHINESE, ".md")
    words = re.sub(r"<a id=.*", "", LINK.sub("]", page.prose))
    return {
        "code block": Counter(f"{n}: {block.text}" for n, block in enumerate(page.blocks(), 1)),
        "link": Counter(target for target in targets if target != own_name),
        "code span": Counter(code_spans(words)),
        "figure": Counter(re.findall(r"\d+(?:[.,]\d+)*", words)),
    }


def translation(page: Page) -> Iterator[str]:
    original = Page(page.name.replace(CHINESE, ".md"))
    translated = shared_with_translation(page)
    for kind, wanted in shared_with_translation(original).items():
        for item in wanted - translated[kind]:
            yield f"{page.name} lacks the {kind} {item!r} of {original.name}"
        for item in translated[kind] - wanted:
            yield f"{page.name} has the {kind} {item!r}, which {original.name} lacks"
