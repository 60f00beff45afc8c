"""Reads pages and follows their links and forms over plain HTTP, as a browser would."""

import base64
import json
import urllib.error
import urllib.request
from html.parser import HTMLParser
from urllib.parse import parse_qsl, urlencode, urljoin, urlsplit

from tests.jobs.portal.site import PASSWORD

_EMPTY = ("input", "meta", "link", "br")


class Element:
    def __init__(self, tag="", attributes=()):
        self.tag, self.attributes, self.children = tag, dict(attributes), []

    @property
    def text(self):
        return " ".join("".join(self._texts()).split())

    def _texts(self):
        for child in self.children:
            yield from [child] if isinstance(child, str) else child._texts()

    def all(self, tag="", **attributes):
        found = []
        for child in self.children:
            if not isinstance(child, str):
                if tag in ("", child.tag) and attributes.items() <= child.attributes.items():
                    found.append(child)
                found += child.all(tag, **attributes)
        return found

    def __getitem__(self, id):
        (one,) = self.all(id=id)
        return one

    def rows(self):
        """Of its first table, each by the titles of the columns."""
        head, *rows = self.all("table")[0].all("tr")
        titles = [cell.text.strip("↑↓ ") for cell in head.all("th")]
        return [dict(zip(titles, row.all("td"), strict=False)) for row in rows]


class _Parser(HTMLParser):
    def __init__(self, root):
        super().__init__()
        self._open = [root]

    def handle_starttag(self, tag, attributes):
        self._open[-1].children.append(element := Element(tag, attributes))
        self._open += [element] * (tag not in _EMPTY)

    def handle_endtag(self, tag):
        assert self._open.pop().tag == tag

    def handle_data(self, data):
        self._open[-1].children.append(data)


class Fetched(Element):
    def __init__(self, site, path="", visitor="admin"):
        super().__init__()
        self._site, self._visitor = site, visitor
        login = {
            "Authorization": "Basic " + base64.b64encode(f"{visitor}:{PASSWORD}".encode()).decode()
        }
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            reply = opener.open(urllib.request.Request(urljoin(site.url, path), headers=login))
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            self.status, self.url, self.body = reply.status, reply.url, reply.read().decode()
            if "html" in reply.headers["Content-Type"]:
                _Parser(self).feed(self.body)
        assert self.url.startswith(site.url)
        self.path = urlsplit(self.url.removeprefix(site.url)).path
        self.query = dict(parse_qsl(urlsplit(self.url).query, keep_blank_values=True))

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def ids(self):
        return [row["Job"].text for row in self["list"].rows()] if self.all(id="list") else []

    @property
    def position(self):
        return self.all(**{"class": "quiet position"})[0].text

    def follow(self, link):
        """An element that is or holds a link, or the start of a link's text."""
        if isinstance(link, str):
            link = next(one for one in self.all("a") if one.text.startswith(link))
        link = link if link.tag == "a" else link.all("a")[0]
        return self._go(link.attributes["href"])

    def submit(self, form, **typed):
        fields = []
        for one in form.all("input"):
            if one.attributes.get("type") != "checkbox" or "checked" in one.attributes:
                fields.append((one.attributes["name"], one.attributes.get("value", "")))
        for one in form.all("select"):
            chosen = [*one.all("option", selected=None), *one.all("option")][0]
            fields.append((one.attributes["name"], chosen.attributes["value"]))
        assert len(dict(fields)) == len(fields) and typed.keys() <= dict(fields).keys()
        return self._go(f"{form.attributes.get('action', '')}?{urlencode(dict(fields) | typed)}")

    def _go(self, link):
        return Fetched(self._site, urljoin(self.url, link), self._visitor)
