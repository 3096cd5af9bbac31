"""Word documents. mammoth reads them, with their tracked changes accepted, and names their parts as HTML does."""

import io
import zipfile
from typing import IO, Any

import regex
from lxml import etree

from voxpool.projects.readers.archive import attribute, open_archive, words_of
from voxpool.projects.readers.document import Document
from voxpool.projects.readers.headings import LONGEST_HEADING
from voxpool.projects.readers.html import read_html

DOCX_BODY = "word/document.xml"
_PROPERTIES = "docProps/core.xml"
_STYLES = "word/styles.xml"
_STYLE_MAP = """
p.Outline0 => h2:fresh
p.Outline1 => h3:fresh
p.Outline2 => h4:fresh
p.Outline3 => h5:fresh
p.Outline4 => h6:fresh
p[style-name^='toc'] => nav[role='doc-toc'] > p:fresh
p[style-name^='index'] => nav[role='doc-index'] > p:fresh
p[style-name='Title'] => h1:fresh
p[style-name='Heading 1'] => h2:fresh
p[style-name='Heading 2'] => h3:fresh
p[style-name='Heading 3'] => h4:fresh
p[style-name='Chapter Title'] => h2:fresh
p[style-name='Chapter Heading'] => h2:fresh
br[type='page'] => hr
"""
# mammoth drops these with the words inside them: fields such as cross-references, ruby, and changes of direction.
_WRAPPERS = ("{*}fldSimple", "{*}ruby", "{*}rubyBase", "{*}dir", "{*}bdo")
_HEADING_STYLE = regex.compile(r"(?i)heading ([1-9])")  # Word gives its own styles English names in every language.
_NO_CHAPTER_STYLE = regex.compile(r"(?i)toc|index|(?:sub)?title$")
_MAX_BASE_STYLES = 20  # In a damaged file, a style can be based on itself.


def read_docx(file: IO[bytes], name: str, max_bytes: int) -> Document:
    """Read a Word document whose headings start its chapters. `max_bytes` limits the XML that is unpacked."""
    import mammoth

    with open_archive(file, name, "a Word document", max_bytes) as archive:
        styles = archive.xml(_STYLES).findall("style") if archive.find(_STYLES) else []
        # mammoth unpacks without a limit, so it gets a copy with only the XML, which has been held to the limit here.
        copy = io.BytesIO()
        with zipfile.ZipFile(copy, "w") as members:
            for path in archive.paths:
                if path == DOCX_BODY:
                    members.writestr(path, _as_shown(archive.read(path), styles))
                elif path.endswith((".xml", ".rels")):
                    members.writestr(path, archive.read(path))
        try:
            page = mammoth.convert_to_html(
                copy, style_map=_STYLE_MAP, include_embedded_style_map=False, convert_image=lambda _: []
            )
        except Exception as error:  # It raises whatever a damaged file happens to cause.
            raise zipfile.BadZipFile(f"{error!r:.200}") from None
        document = read_html(page.value)
        if any("oMath" in message.message for message in page.messages):
            document.dropped.append("equations")
        if archive.find(_PROPERTIES):
            properties = archive.xml(_PROPERTIES)
            document.title = next(map(words_of, properties.iterfind("title")), "") or document.title
            document.author = next(map(words_of, properties.iterfind("creator")), "")
        return document


def _as_shown(body: bytes, styles: list[Any]) -> bytes:
    """Return a document's XML without hidden text and `_WRAPPERS`, with its drop capitals joined and headings named."""
    root = etree.fromstring(body, etree.XMLParser(resolve_entities=False, no_network=True))
    etree.strip_elements(root, "{*}rt")
    etree.strip_tags(root, *_WRAPPERS)
    for flag in root.findall(".//{*}r/{*}rPr/{*}vanish"):
        if attribute(flag, "val") not in ("0", "false", "off"):
            flag.getparent().getparent().clear()
    for frame in root.findall(".//{*}p/{*}pPr/{*}framePr"):
        initial = frame.getparent().getparent()
        following = next(initial.itersiblings("{*}p"), None)
        if attribute(frame, "dropCap") in ("drop", "margin") and following is not None:
            start = 0 if following.find("{*}pPr") is None else 1
            following[start:start] = initial.findall("{*}r")
    _name_headings(root, {attribute(style, "styleId"): style for style in styles})
    return bytes(etree.tostring(root))


def _name_headings(root: Any, styles: dict[str, Any]) -> None:
    """Give each short paragraph of Word's outline the style of its level, since mammoth goes by names alone."""
    for properties in root.findall(".//{*}p/{*}pPr"):
        level = _outline_level(properties, styles)
        if level in ("0", "1", "2", "3", "4") and len(words_of(properties.getparent())) <= LONGEST_HEADING:
            namespace = properties.tag.removesuffix("pPr")
            etree.strip_elements(properties, "{*}pStyle")
            etree.SubElement(properties, f"{namespace}pStyle", {f"{namespace}val": f"Outline{level}"})


def _outline_level(properties: Any, styles: dict[str, Any]) -> str:
    """Return the outline level, from "0", that a paragraph has or inherits from its styles, or "" if it has none."""
    level = _value(properties, "{*}outlineLvl")
    style = styles.get(_value(properties, "{*}pStyle"))
    for depth in range(_MAX_BASE_STYLES):
        if style is None:
            break
        name = _value(style, "name")
        if _NO_CHAPTER_STYLE.match(name):
            return "" if depth == 0 else level
        heading = _HEADING_STYLE.fullmatch(name)
        level = level or (str(int(heading[1]) - 1) if heading else _value(style, "pPr/outlineLvl"))
        style = styles.get(_value(style, "basedOn"))
    return level


def _value(element: Any, path: str) -> str:
    """Return the value of one of an element's properties, or "" if it lacks that one."""
    return next((attribute(found, "val") for found in element.iterfind(path)), "")
