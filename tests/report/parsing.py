"""HTML parsing for tests of the report."""

from html.parser import HTMLParser


class Page(HTMLParser):
    """The tags, attributes and visible text of an HTML page."""

    def __init__(self, content: bytes):
        super().__init__()
        self.tags, self.attributes, self.parts = [], [], []
        self.feed(content.decode())
        self.text = " ".join(" ".join(self.parts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.parts.append("" if self.lasttag in ("style", "title") else data)
