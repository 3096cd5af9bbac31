"""The ZIP files that EPUB and DOCX are, read within a limit, and the XML in them."""

import contextlib
import html
import unicodedata
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any

import regex
from lxml import etree

from voxpool.errors import InvalidRequestError
from voxpool.text.files import decode_text

_DAMAGE = (zipfile.BadZipFile, zlib.error, SyntaxError, EOFError, NotImplementedError, ValueError)
_IS_ENCRYPTED = 1
_HAS_UTF8_NAME = 1 << 11
_AMPERSAND = regex.compile(r"&(?!(?:amp|lt|gt|quot|apos|#\d+|#x[\da-fA-F]+);)(?:\w{2,8};)?")


def member_names(file: IO[bytes]) -> list[str]:
    """Return the names in a ZIP file, or none if it is damaged or no ZIP file. The file's position stays."""
    position = file.tell()
    try:
        return zipfile.ZipFile(file).namelist() if file.read(2) == b"PK" else []
    except _DAMAGE:
        return []
    finally:
        file.seek(position)


@contextlib.contextmanager
def open_archive(file: IO[bytes], name: str, kind: str, max_bytes: int) -> Iterator["Archive"]:
    """Open a ZIP file that should be of a `kind` such as "an EPUB". Damage inside the block refuses it by its name."""
    try:
        with zipfile.ZipFile(file) as archive:
            yield Archive(archive, name, max_bytes)
    except InvalidRequestError:
        raise
    except _DAMAGE as error:
        raise InvalidRequestError(f"{name} is damaged, or is not {kind}: {error}.") from None


class Archive:
    """A ZIP file of which at most `max_bytes` are unpacked."""

    def __init__(self, archive: zipfile.ZipFile, name: str, max_bytes: int) -> None:
        self.name = name
        self._archive = archive
        self._max_bytes = max_bytes
        self._num_unpacked = 0
        self._members = {member.filename: member for member in archive.infolist()}
        self._loosely = {loose_name(_real_name(member)): member for member in archive.infolist()}

    @property
    def paths(self) -> list[str]:
        """The names of all its members."""
        return list(self._members)

    def find(self, path: str) -> zipfile.ZipInfo | None:
        """Return the member that a path names, even if the two are spelled a little differently."""
        return self._members.get(path) or self._loosely.get(loose_name(path))

    def check(self, paths: Iterable[str]) -> None:
        """Refuse the file if these members are locked, oddly compressed or over the limit. Missing ones pass."""
        members = list(filter(None, map(self.find, paths)))
        if self._num_unpacked + sum(member.file_size for member in members) > self._max_bytes:
            raise InvalidRequestError(f"{self.name} unpacks to more than the limit of {self._max_bytes >> 20} MiB.")
        for member in members:
            if member.flag_bits & _IS_ENCRYPTED:
                raise InvalidRequestError(f"{self.name} is locked with a password or DRM. Use a copy without it.")
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # Others unpack without a bound.
                raise zipfile.BadZipFile(f"{member.filename!r} is compressed in a way that its format does not allow")

    def read(self, path: str) -> bytes:
        """Unpack a member, and count it against the limit. Refuse the file if it is missing or fails `check`."""
        member = self.find(path)
        if member is None:
            raise zipfile.BadZipFile(f"it lacks {path!r}")
        self.check([path])
        self._num_unpacked += member.file_size
        with self._archive.open(member) as file:
            return file.read(member.file_size)

    def text(self, path: str, encoding: str | None = None) -> str:
        """Unpack and decode a member."""
        return decode_text(self.read(path), f"{path!r} in {self.name}", encoding)

    def xml(self, path: str) -> Any:
        """Return an XML member's root, with no namespaces in its tags. It recovers from faults as e-readers do."""
        # lxml would recover from a bare "&", or from an entity of HTML, by dropping it.
        text = _AMPERSAND.sub(lambda found: html.escape(html.unescape(found[0])), self.text(path).lstrip())
        parser = etree.XMLParser(recover=True, encoding="utf-8", resolve_entities=False, no_network=True)
        root = etree.fromstring(text.encode(), parser)
        if root is None:
            raise zipfile.BadZipFile(f"{path!r} is not XML")
        for element in root.iter(etree.Element):  # Books get their namespaces wrong in every possible way.
            element.tag = _local_name(element.tag)
        return root


def attribute(element: Any, name: str) -> str:
    """Return an XML element's attribute in whatever namespace, or "" if it has none."""
    return next((str(value) for key, value in element.attrib.items() if _local_name(key) == name), "")


def words_of(element: Any) -> str:
    """Return the text inside an XML element, on one line."""
    return " ".join("".join(element.itertext()).split())


def loose_name(path: str) -> str:
    """Return a path in the form in which two spellings of it are equal. Windows and macOS both give rise to those."""
    return unicodedata.normalize("NFC", path).replace("\\", "/").lower()


def _local_name(name: str) -> str:
    """Return an XML name without its namespace or its prefix."""
    return name.rpartition("}")[2].rpartition(":")[2]


def _real_name(member: zipfile.ZipInfo) -> str:
    """Return a member's name. Many programs write it in UTF-8 without the flag that says so."""
    if not member.flag_bits & _HAS_UTF8_NAME:
        with contextlib.suppress(UnicodeError):
            return member.filename.encode("cp437").decode()
    return member.filename
