"""Making plain UTF-8 copies, in spill files, of text that is compressed or in another encoding.

The readers go to any offset, again and again, which neither a compressed stream nor a decoder allows.
"""

import codecs
import hashlib
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pyarrow as pa
from charset_normalizer import from_bytes

from headrace.distributed.world import current_world
from headrace.errors import HeadraceError
from headrace.io.files import InputFile, LocalCopy
from headrace.io.remote import unredacted
from headrace.io.text.limits import check_line
from headrace.runtime.scratch import Scratch

WESTERN = "cp1252"

_HEAD_BYTES, _PIECE_BYTES = 1 << 16, 1 << 20
_CODECS = {rb"\x1f\x8b": "gzip", rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": "zstd", rb"BZh\d1AY&SY": "bz2"}
_DETECTED = ["utf_8", "utf_16", "utf_32", WESTERN]
# Other scripts are runs of bytes beyond ASCII, though Shift-JIS has ASCII in some second places.
_RUN = re.compile(rb"(?:[\x81-\x90][\x40-\x7e]|[\x80-\xff]){4,}")
_COMMON_ACCENTS = set("ÄÖÜäöüßáéúùÆØæø".encode(WESTERN))
_ASK = "Give its encoding, such as encoding='shift_jis' (--encoding shift_jis), or save it as UTF-8."


class NotUtf8Error(HeadraceError):
    """Bytes that are not valid UTF-8. The argument is their place."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]}: the text is not valid UTF-8. Mend it, or give the file's encoding (--encoding)."
        )


class Unpacker:
    """Makes the copies, in a scratch folder that lasts as long as any of them is in use.

    A Dask worker is given the client's `scratch`. `remembered` is the encoding that a model was trained on.
    """

    def __init__(self, scratch: Scratch | None = None, remembered: str | None = None) -> None:
        self._scratch, self._making = scratch, threading.Lock()
        self._remembered = codecs.lookup(remembered or "utf-8").name
        self.encodings: dict[str, str] = {}
        """By file, those that are not UTF-8 and that the user did not give."""

    def plain(self, file: InputFile, encoding: str | None) -> InputFile:
        """`file` itself, unless its first bytes or `encoding` call for a copy."""
        head = file.read(0, _HEAD_BYTES).tobytes()
        if codec := _codec_of(head):
            file = self.copy(file, _inflated(file, codec), _shared_name(file))
            head = file.read(0, _HEAD_BYTES).tobytes()
        if encoding is None and (encoding := _wide_encoding(head, self._remembered)):
            self.encodings[str(file)] = encoding
        if encoding is not None and not codecs.lookup(encoding).name.startswith("utf-8"):
            file = self.copy(file, _recoded(file, encoding))
            head = file.read(0, _HEAD_BYTES).tobytes()
        if b"\r" in head[:-1] and b"\n" not in head and b"\0" not in head:  # Excel's "Macintosh" CSV.
            file = self.copy(file, (piece.replace(b"\r", b"\n") for piece in _pieces(file)))
        return file

    def as_utf8(self, file: InputFile) -> InputFile:
        """A UTF-8 copy, if the file is in the remembered encoding or in one that is detected. Else itself."""
        decoder, sample, invalid, valid = codecs.getincrementaldecoder("utf-8")("ignore"), b"", 0, 0
        for piece in _pieces(file):
            text = decoder.decode(piece)
            invalid += len(piece) - len(text.encode())
            valid += len(text) - len(text.encode("ascii", "ignore"))
            sample = sample or (b"" if piece.isascii() else piece)
        # Damaged UTF-8 is left for the survey to refuse. Only a remembered encoding explains valid bytes.
        if valid >= invalid or (valid and self._remembered.startswith(("utf-", WESTERN))):
            return file
        encoding = self._remembered
        if encoding.startswith("utf-"):
            # The library judges prose. Given whole rows, it passes Shift-JIS and refuses some Western tables.
            words = [run for run in _RUN.findall(sample) if len(set(run) - _COMMON_ACCENTS) > 3]
            if _detected(b" ".join(words[:100] * 8)) is None:
                raise HeadraceError(f"{file} is not UTF-8, and does not look like Windows-1252. {_ASK}")
            encoding = WESTERN
        self.encodings[str(file)] = encoding
        return self.copy(file, _recoded(file, encoding))

    def copy(self, file: InputFile, pieces: Iterable[bytes], shared_name: str = "") -> InputFile:
        """A spill file of these bytes, which goes by the name of `file`. A `shared_name` stands for them."""
        with self._making:
            scratch = self._scratch = self._scratch or Scratch()
        place = scratch.shared_file(shared_name) if shared_name else nullcontext((scratch.new_file(), False))
        try:
            with place as (path, is_whole):
                if not is_whole:
                    _write_lines(file, pieces, path)
            status = path.stat()
        except OSError as error:
            raise HeadraceError(
                f"{file} must be unpacked to be read, and writing its copy in {scratch.path} failed: "
                f"{error.strerror}. Set TMPDIR to a folder with room, which any workers can see too."
            ) from error
        return LocalCopy(path, status.st_size, status.st_mtime_ns, file.original, scratch)


def first_text(file: InputFile, encoding: str | None) -> str:
    """The start of a file, without making its copy."""
    head = file.read(0, _PIECE_BYTES).tobytes()
    if codec := _codec_of(head):
        head = next(_inflated(file, codec), b"")
    return head.decode(encoding or _wide_encoding(head, "utf-8") or "utf-8-sig", "replace")


def _write_lines(file: InputFile, pieces: Iterable[bytes], path: Path) -> None:
    line, line_bytes = 1, 0
    with path.open("wb") as copy:
        for piece in pieces:
            first_end = piece.find(b"\n")
            check_line(f"{file}, line {line}", line_bytes + (len(piece) if first_end < 0 else first_end))
            line_bytes = len(piece) - 1 - piece.rfind(b"\n") + (line_bytes if first_end < 0 else 0)
            line += piece.count(b"\n")
            copy.write(piece)


def _shared_name(file: InputFile) -> str:
    """What the ranks on a machine call their one copy of this version of the file, if it has a version."""
    if current_world().local_size == 1 or file.version == "":
        return ""
    # A file that is rewritten at once may keep its size and time, but a codec's checksum is at its end.
    ends = [file.read(at, _HEAD_BYTES).tobytes() for at in (0, max(0, file.size - _HEAD_BYTES))]
    return hashlib.sha256(repr((unredacted(file.path), file.size, file.version, ends)).encode()).hexdigest()


def _codec_of(head: bytes) -> str | None:
    return next((name for signature, name in _CODECS.items() if re.match(signature, head)), None)


def _detected(sample: bytes) -> str | None:
    found = from_bytes(sample, cp_isolation=_DETECTED).best()
    return None if found is None else codecs.lookup(found.encoding).name


def _wide_encoding(head: bytes, remembered: str) -> str | None:
    """UTF-16 or UTF-32, whose NUL bytes no reader takes. Their byte order mark is in the first four bytes."""
    if b"\0" not in head:
        return None
    return next(
        (each for each in (_detected(head[:4]), remembered) if each and b"\0" in "a".encode(each)), None
    )


def _pieces(file: InputFile) -> Iterator[bytes]:
    return (file.read(at, _PIECE_BYTES).tobytes() for at in range(0, file.size, _PIECE_BYTES))


def _inflated(file: InputFile, codec: str) -> Iterator[bytes]:
    try:
        with file.for_arrow() as stored, pa.input_stream(stored, compression=codec) as stream:
            yield from iter(partial(stream.read, _PIECE_BYTES), b"")
    except (OSError, pa.ArrowException) as error:
        raise HeadraceError(
            f"{file} is damaged or cut short ({error}). Restore it, or leave it out."
        ) from error


def _recoded(file: InputFile, encoding: str) -> Iterator[bytes]:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    try:
        for piece in _pieces(file):
            text = decoder.decode(piece)
            line += text.count("\n")
            yield text.encode()
        yield decoder.decode(b"", final=True).encode()
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += error.object[: error.start].decode(encoding, "replace").count("\n")
        raise HeadraceError(f"{file}, line {line}: the text is not valid {encoding}. {_ASK}") from None
