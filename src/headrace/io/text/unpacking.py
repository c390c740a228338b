"""Making plain UTF-8 copies, in spill files, of text that is compressed or in another encoding.

The readers go to any offset, again and again, which neither a compressed stream nor a decoder allows.
"""

import codecs
import logging
import re
import threading
from collections.abc import Iterable, Iterator
from functools import partial

import pyarrow as pa

from headrace.errors import HeadraceError
from headrace.io.files import InputFile, LocalCopy
from headrace.io.text.limits import check_line
from headrace.runtime.scratch import Scratch

_log = logging.getLogger(__name__)

_HEAD_BYTES, _PIECE_BYTES = 1 << 16, 1 << 20
_CODECS = {rb"\x1f\x8b": "gzip", rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": "zstd", rb"BZh\d1AY&SY": "bz2"}
_MARKS = {rb"\xff\xfe\0\0|\0\0\xfe\xff": "utf-32", rb"\xff\xfe|\xfe\xff": "utf-16"}
_ASK = "Give its encoding, such as encoding='shift_jis' (--encoding), or save it as UTF-8."


class NotUtf8Error(HeadraceError):
    pass


class Unpacker:
    """Makes the copies, in a scratch folder that lasts as long as any of them is in use.

    A Dask worker is given the client's `scratch`.
    """

    def __init__(self, scratch: Scratch | None = None) -> None:
        self._scratch, self._making = scratch, threading.Lock()

    def plain(self, file: InputFile, encoding: str | None) -> InputFile:
        """`file` itself, unless its first bytes or `encoding` call for a copy."""
        head = file.read(0, _HEAD_BYTES).tobytes()
        if codec := _signed(_CODECS, head):
            file = self._copy(file, _inflated(file, codec))
            head = file.read(0, _HEAD_BYTES).tobytes()
        encoding = encoding or _signed(_MARKS, head)
        if encoding is not None and not codecs.lookup(encoding).name.startswith("utf-8"):
            file = self._copy(file, _recoded(file, encoding))
            head = file.read(0, _HEAD_BYTES).tobytes()
        if b"\r" in head[:-1] and b"\n" not in head and b"\0" not in head:  # Excel's "Macintosh" CSV.
            file = self._copy(file, (piece.replace(b"\r", b"\n") for piece in _pieces(file)))
        return file

    def from_windows(self, file: InputFile) -> InputFile:
        """A copy that takes `file` for Windows-1252, if nothing in it is UTF-8 beyond ASCII. Else itself."""
        decoder, is_ascii = codecs.getincrementaldecoder("utf-8")("ignore"), True
        for piece in _pieces(file):
            if not decoder.decode(piece).isascii():
                return file
            is_ascii = is_ascii and piece.isascii()
        if is_ascii:
            return file
        _log.warning(
            "%s is not UTF-8, and is read as Windows-1252. If that is wrong, give its encoding.", file
        )
        return self._copy(file, _recoded(file, "windows-1252"))

    def _copy(self, file: InputFile, pieces: Iterable[bytes]) -> InputFile:
        with self._making:
            scratch = self._scratch = self._scratch or Scratch()
        path, line, line_bytes = scratch.new_file(), 1, 0
        try:
            with path.open("wb") as copy:
                for piece in pieces:
                    first_end = piece.find(b"\n")
                    check_line(
                        f"{file}, line {line}", line_bytes + (len(piece) if first_end < 0 else first_end)
                    )
                    line_bytes = len(piece) - 1 - piece.rfind(b"\n") + (line_bytes if first_end < 0 else 0)
                    line += piece.count(b"\n")
                    copy.write(piece)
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
    if codec := _signed(_CODECS, head):
        head = next(_inflated(file, codec), b"")
    return head.decode(encoding or _signed(_MARKS, head) or "utf-8-sig", "replace")


def _signed(signatures: dict[bytes, str], head: bytes) -> str | None:
    return next((name for pattern, name in signatures.items() if re.match(pattern, head)), None)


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
