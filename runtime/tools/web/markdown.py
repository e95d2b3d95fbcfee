"""A script that turns the HTML on stdin into Markdown. Its arguments are the URL and the charset.

A page is hostile, and can make a parser take any time or memory. So this is a process of its own.
"""

import contextlib
import re
import resource
import sys
from urllib.parse import urljoin

from bs4 import BeautifulSoup
from markdownify import MarkdownConverter

_MEMORY = 1 << 30
_SECONDS = 60  # In case its parent is gone.
_NOT_TEXT = ("script", "style", "template", "svg", "iframe", "title")


def markdown(html: bytes, url: str, charset: str) -> str:
    page = BeautifulSoup(html, "html.parser", from_encoding=charset or None)
    title = " ".join(page.title.get_text().split()) if page.title else ""
    for tag in page.find_all(_NOT_TEXT):
        tag.extract()
    if base := page.find("base", href=True):
        url = _absolute(url, str(base["href"])) or url
    for name, attribute in (("a", "href"), ("img", "src")):
        for tag in page.find_all(name):
            tag[attribute] = _absolute(url, str(tag.get(attribute, "#")))
    converter = MarkdownConverter(
        heading_style="atx", bullets="-", escape_underscores=False, escape_asterisks=False
    )
    try:
        text = converter.convert_soup(page)
    except RecursionError:
        text = page.get_text("\n")
    return re.sub(r"\n{3,}", "\n\n", f"{title}\n\n{text}").strip()


def _absolute(base: str, link: str) -> str:
    """Empty for a link that leads to no other page, such as an image's inline data."""
    with contextlib.suppress(ValueError):
        if not link.startswith("#") and re.match("https?:|mailto:", whole := urljoin(base, link)):
            return whole
    return ""


if __name__ == "__main__":
    for limit, most in ((resource.RLIMIT_AS, _MEMORY), (resource.RLIMIT_CPU, _SECONDS)):
        with contextlib.suppress(ValueError):  # It is lower already.
            resource.setrlimit(limit, (most, most))
    converted = markdown(sys.stdin.buffer.read(), *sys.argv[1:3])
    sys.stdout.buffer.write(converted.encode(errors="replace"))
