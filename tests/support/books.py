"""Small EPUBs and Word documents."""

import struct
import zipfile
import zlib


def _png_chunk(body):
    return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))


_PNG = (b"IHDR" + struct.pack(">IIBBBBB", 2, 2, 8, 0, 0, 0, 0), b"IDAT" + zlib.compress(bytes(6)), b"IEND")
COVER = b"\x89PNG\r\n\x1a\n" + b"".join(map(_png_chunk, _PNG))
_CONTAINER = """<?xml version="1.0"?><container xmlns="urn:oasis:names:tc:opendocument:xmlns:container" version="1.0">
<rootfiles><rootfile full-path="OPS/book.opf" media-type="application/oebps-package+xml"/></rootfiles></container>"""


def xhtml(body):
    return f"""<?xml version="1.0" encoding="UTF-8"?><!DOCTYPE html>
<html xmlns="http://www.w3.org/1999/xhtml" xmlns:epub="http://www.idpf.org/2007/ops" lang="en">
<head><title/><style>p {{ margin: 0 }}</style></head><body>{body}</body></html>"""


def write_epub(path, documents, contents, version=3, extra=()):
    """`documents` maps names to bodies, in spine order. `contents` maps links to titles."""
    files = {f"OPS/text/{name}": xhtml(body) for name, body in reversed(documents.items())}
    items = [f'<item id="d{i}" href="text/{name.replace(" ", "%20")}"/>' for i, name in enumerate(documents)]
    spine = [f'<itemref idref="d{index}"/>' for index in range(len(documents))]
    if version == 3:
        links = "".join(f'<li><a href="text/{link}"><b>{title}</b></a></li>' for link, title in contents.items())
        pages = f'<nav epub:type="page-list"><a href="text/{list(documents)[-1]}">7</a></nav>'
        files["OPS/nav.xhtml"] = xhtml(f'<nav epub:type="toc"><h1>Contents</h1><ol>{links}</ol></nav>{pages}')
        items += ['<item id="n" href="nav.xhtml" properties="nav"/><item href="c.png" properties="cover-image"/>']
        spine.insert(0, '<itemref idref="n"/>')
    else:
        point = '<navPoint><navLabel><text>{1}</text></navLabel><content src="text/{0}"/>'
        nested = "".join(point.format(*entry) for entry in contents.items()) + "</navPoint>" * len(contents)
        files["OPS/toc.ncx"] = f"<ncx><docTitle><text>Not a chapter</text></docTitle><navMap>{nested}</navMap></ncx>"
        items += ['<item id="n" href="toc.ncx" media-type="application/x-dtbncx+xml"/><item id="c" href="c.png"/>']
    files["OPS/book.opf"] = f"""<package xmlns="http://www.idpf.org/2007/opf" version="{version}.0">
<metadata xmlns:dc="http://purl.org/dc/elements/1.1/"><dc:title>The Ferry</dc:title><dc:creator>Anonymous</dc:creator>
{'<meta name="cover" content="c"/>' * (version == 2)}</metadata>
<manifest>{"".join(reversed(items))}</manifest><spine>{"".join(spine)}</spine></package>"""
    files |= {"OPS/c.png": COVER, "META-INF/container.xml": _CONTAINER, **dict(extra)}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("mimetype", "application/epub+zip", zipfile.ZIP_STORED)
        for name, data in files.items():
            archive.writestr(name, data)
    return path


_WORD = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'


def paragraph(runs, style=None):
    """A paragraph of a Word document."""
    properties = f'<w:pPr><w:pStyle w:val="{style}"/></w:pPr>' if style else ""
    return f"<w:p>{properties}{runs}</w:p>"


def write_docx(path, body, footnote="", styles=""):
    styles += "".join(
        f'<w:style w:type="paragraph" w:styleId="{key}"><w:name w:val="{name}"/></w:style>'
        for key, name in (("Heading1", "heading 1"), ("TOC1", "toc 1"))
    )
    files = {
        "word/document.xml": f"<w:document {_WORD}><w:body>{body}</w:body></w:document>",
        "word/styles.xml": f"<w:styles {_WORD}>{styles}</w:styles>",
        "word/footnotes.xml": f'<w:footnotes {_WORD}><w:footnote w:id="1">{footnote}</w:footnote></w:footnotes>',
        "docProps/core.xml": '<p xmlns:dc="http://purl.org/dc/elements/1.1/"><dc:title>The Ferry</dc:title>'
        "<dc:creator>Anonymous</dc:creator></p>",
    }
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return path
