"""EPUB 2 and 3: the pages in reading order, cut into chapters where the table of contents points."""

import posixpath
import zipfile
from collections.abc import Iterator
from typing import IO, Any
from urllib.parse import unquote

from voxpool.errors import InvalidRequestError
from voxpool.projects.readers.archive import Archive, attribute, open_archive, words_of
from voxpool.projects.readers.document import Document, Paragraph
from voxpool.projects.readers.headings import mark_chapters, mark_unlisted_chapters
from voxpool.projects.readers.html import Pages, parse_html, resolve_link

EPUB_CONTAINER = "META-INF/container.xml"
_ENCRYPTION = "META-INF/encryption.xml"
_FONT_OBFUSCATION = ("http://www.idpf.org/2008/embedding", "http://ns.adobe.com/pdf/enc#RC")
_MAX_COVER_BYTES = 1 << 24
_PICTURES = (".jpg", ".jpeg", ".png", ".gif", ".webp", ".bmp")


def read_epub(file: IO[bytes], name: str, max_bytes: int, encoding: str | None) -> Document:
    """Read an EPUB. `max_bytes` limits what is unpacked, which is the text and no picture but the cover."""
    with open_archive(file, name, "an EPUB", max_bytes) as archive:
        _refuse_drm(archive)
        package = _Package(archive)
        pages = _read_pages(archive, package, encoding)
        document = pages.finish()
        _mark_chapters(package, pages)
        document.title = next(map(words_of, package.root.iterfind(".//metadata//title")), "")
        document.author = ", ".join(package.authors())
        document.cover = package.cover()
        return document


def _refuse_drm(archive: Archive) -> None:
    """Refuse a book in which more than the fonts is encrypted."""
    if archive.find(_ENCRYPTION):
        methods = archive.xml(_ENCRYPTION).iterfind(".//EncryptionMethod")
        if any(method.get("Algorithm") not in _FONT_OBFUSCATION for method in methods):
            raise InvalidRequestError(f"{archive.name} is protected by DRM, so its text cannot be read.")


class _Package:
    """An EPUB's package file, which lists its members and says what the book is."""

    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        root_file = archive.xml(EPUB_CONTAINER).find(".//rootfile")
        self._path = unquote("" if root_file is None else root_file.get("full-path", ""))
        self.root = archive.xml(self._path)
        self._items = {item.get("id"): item for item in self.root.iterfind(".//manifest/item")}

    def spine(self) -> Iterator[tuple[str, bool]]:
        """Give the path of each page in reading order, and whether it belongs to the main text.

        A page that is only a picture is skipped. For one that the manifest lacks, its id stands in for the path.
        """
        for entry in self.root.iterfind(".//spine/itemref"):
            key = entry.get("idref", "")
            item = self._items.get(key)
            if item is None:
                yield key, True
                continue
            # A page that is a picture may name a page of text to stand in for it.
            if item.get("media-type", "").startswith("image/"):
                item = self._items.get(item.get("fallback", ""), item)
            if not item.get("media-type", "").startswith("image/"):
                yield self._path_of(item), entry.get("linear") != "no"

    def tables_of_contents(self) -> Iterator[list[tuple[tuple[str, str], str]]]:
        """Give the target and the title of each entry: first of EPUB 3's navigation page, then of EPUB 2's NCX."""
        for path in filter(self._archive.find, self._having("properties", "nav")[:1]):
            page = parse_html(self._archive.text(path))
            page.strip_tags(["rt", "rp"])
            for line_break in page.css("br"):
                line_break.replace_with(" ")
            lists = [nav for nav in page.css("nav") if "toc" in (nav.attributes.get("epub:type") or "toc").split()]
            links = [link for nav in lists[:1] for link in nav.css("a[href]")]
            yield [(resolve_link(path, link.attributes["href"] or ""), " ".join(link.text().split())) for link in links]
        for path in filter(self._archive.find, self._having("media-type", "application/x-dtbncx+xml")[:1]):
            entries = []
            for point in self._archive.xml(path).iterfind(".//navMap//navPoint[content][navLabel]"):
                entries.append(
                    (resolve_link(path, point.find("content").get("src", "")), words_of(point.find("navLabel")))
                )
            yield entries

    def authors(self) -> list[str]:
        """Return the creators who wrote the book. Translators and others count only if nobody did."""
        refinements = self.root.iterfind(".//metadata//meta[@property='role']")
        roles = [(meta.get("refines", "").lstrip("#"), words_of(meta)) for meta in refinements]

        def is_author(creator: Any) -> bool:
            """Tell whether a creator has the role of an author, or none."""
            own_roles = [role for key, role in roles if key == creator.get("id")] or [attribute(creator, "role")]
            return "aut" in own_roles or own_roles == [""]

        creators = [creator for creator in self.root.iterfind(".//metadata//creator") if words_of(creator)]
        return [words_of(creator) for creator in list(filter(is_author, creators)) or creators]

    def cover(self) -> bytes:
        """Return the cover's picture, or no bytes if the book has none of at most 16 MiB in a usual format."""
        for path in self._cover_candidates():
            member = self._archive.find(path)
            if member and path.lower().endswith(_PICTURES) and member.file_size <= _MAX_COVER_BYTES:
                return self._archive.read(path)
        return b""

    def _cover_candidates(self) -> Iterator[str]:
        """Give the paths that may be the cover, from the surest way of naming it to the least sure."""
        yield from self._having("properties", "cover-image")
        for meta in self.root.iterfind(".//meta[@name='cover']"):
            name = meta.get("content", "")  # This should be an item's id, but is often its path or its file's name.
            yield self._path_of(self._items[name]) if name in self._items else resolve_link(self._path, name)[0]
            yield from (path for path in self._archive.paths if posixpath.basename(path) == name)
        for reference in self.root.iterfind(".//guide/reference[@type='cover']"):
            path = resolve_link(self._path, reference.get("href", ""))[0]
            yield path
            if path.lower().endswith(("html", "htm", ".xml")) and self._archive.find(path):
                for picture in parse_html(self._archive.text(path)).css("img, image"):
                    links = (picture.attributes.get(name) for name in ("src", "xlink:href", "href"))
                    yield resolve_link(path, next(filter(None, links), ""))[0]
        yield from (path for path in self._archive.paths if posixpath.basename(path).lower().startswith("cover."))

    def _having(self, name: str, word: str) -> list[str]:
        """Return the paths of the items that have a word in one of their attributes."""
        return [self._path_of(item) for item in self._items.values() if word in item.get(name, "").split()]

    def _path_of(self, item: Any) -> str:
        """Return the path in the archive of an item of the manifest."""
        return resolve_link(self._path, item.get("href", ""))[0]


def _read_pages(archive: Archive, package: _Package, encoding: str | None) -> Pages:
    """Read the pages, and name those that are missing in the document's `dropped`. Refuse a book with none."""
    spine = dict(package.spine())
    if not spine and package.root.find(".//spine/itemref") is not None:
        raise InvalidRequestError(f"{archive.name} has nothing to speak: all its pages are pictures.")
    if not any(map(archive.find, spine)):
        raise zipfile.BadZipFile("it has no page of text")
    archive.check(spine)
    pages = Pages()
    for path, is_main in spine.items():
        if archive.find(path):
            left_out = "" if is_main else "a page outside the reading order"
            pages.add(parse_html(archive.text(path, encoding)), path, left_out)
        else:
            pages.document.dropped.append(f"the page {path!r}, which is missing from the file")
    return pages


def _mark_chapters(package: _Package, pages: Pages) -> None:
    """Start chapters where a table of contents points, and at the headings too if it lists few of them."""
    starts: dict[Paragraph, str] = {}
    for entries in package.tables_of_contents():
        source_pages: dict[Paragraph, str] = {}
        for (page, anchor), title in entries:
            paragraph = pages.find(page, anchor)
            # The entry of a page without words, such as the cover, leads to the next page. That page's own entry wins.
            if paragraph and source_pages.get(paragraph) != page:
                starts[paragraph] = title
                source_pages[paragraph] = page
        if len(starts) > 1:
            break
    if len(starts) < 2:
        mark_chapters(pages.document.paragraphs)
    for paragraph, title in starts.items():
        paragraph.chapter_title = title
    mark_unlisted_chapters(pages.document.paragraphs)
