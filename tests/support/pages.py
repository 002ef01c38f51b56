"""Reads a report as a browser would: its elements, and the text that a reader sees."""

from html.parser import HTMLParser

_VOID = {"br", "meta"}


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self._open = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append(element := (tag, dict(attributes), []))
        if tag not in _VOID:
            self._open.append(element)

    def handle_endtag(self, tag):
        assert self._open.pop()[0] == tag

    def handle_data(self, data):
        for _, _, texts in self._open:
            texts.append(data)

    def texts(self, wanted):
        return [" ".join("".join(texts).split()) for tag, _, texts in self.elements if tag == wanted]
