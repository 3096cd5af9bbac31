"""Word documents. mammoth reads them, with their tracked changes accepted, and names their parts as HTML does."""

import io
import zipfile
from typing import IO

from lxml import etree

from voxpool.projects.readers.archive import attribute, open_archive, words_of
from voxpool.projects.readers.document import Document
from voxpool.projects.readers.html import read_html

DOCX_BODY = "word/document.xml"
_PROPERTIES = "docProps/core.xml"
_STYLE_MAP = """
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


def read_docx(file: IO[bytes], name: str, max_bytes: int) -> Document:
    """Read a Word document whose headings start its chapters. `max_bytes` limits the XML that is unpacked."""
    import mammoth

    with open_archive(file, name, "a Word document", max_bytes) as archive:
        # mammoth unpacks without a limit, so it gets a copy with only the XML, which has been held to the limit here.
        copy = io.BytesIO()
        with zipfile.ZipFile(copy, "w") as members:
            for path in archive.paths:
                if path == DOCX_BODY:
                    members.writestr(path, _as_shown(archive.read(path)))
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


def _as_shown(body: bytes) -> bytes:
    """Return a document's XML without hidden text and `_WRAPPERS`, and with each drop capital before its word."""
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
    return bytes(etree.tostring(root))
