"""One whole file over HTTP, through broken connections, partial answers and busy servers."""

import email.message
import email.utils
import http.client
import re
import time
import urllib.error
import urllib.request
from pathlib import Path

from cvljax._io.storage import is_out_of_room, write_text
from cvljax._io.terminal import progress_bar, say

_TRIES, _TIMEOUT, _CHUNK = 3, 30, 2**16
_ASKED_WAITS, _LONGEST_WAIT = 8, 600
_RANGE = re.compile(r"(?i)bytes (\d+)-\d+/(\d+|\*)")


class Failed(Exception):
    """One file could not be had; the others still may."""


def version_file(path: Path) -> Path:
    """Holds the validator and the length of the file that `path` is the start of."""
    return path.with_name(f"{path.name}.version")


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _asked_wait(headers: email.message.Message) -> float | None:
    """Retry-After in seconds. A date is read on the server's clock, which may not be ours."""

    def moment(name: str) -> float | None:
        parsed = email.utils.parsedate_tz(headers.get(name, ""))
        return parsed and email.utils.mktime_tz((*parsed[:9], parsed[9] or 0))

    if re.fullmatch(r"\d+(\.\d+)?", text := headers.get("Retry-After", "").strip()):
        return float(text)
    try:
        then, now = moment("Retry-After"), moment("Date") or time.time()
    except (ValueError, OverflowError):
        return None
    return None if then is None else max(then - now, 0)


def fetch(address: str, path: Path) -> None:
    """Complete the file at `path`. It goes on for as long as each few tries gain something."""
    failures, waits, most = 0, 0, _size(path)
    while True:
        wait = None
        try:
            _fetch_rest(address, path)
            return
        except urllib.error.HTTPError as error:
            cause = f"The server answered {error.code}, {error.reason}."
            if error.code == 416 and path.exists():
                if error.headers["Content-Range"] == f"bytes */{_size(path)}":
                    return
                path.unlink()  # It is no start of the server's file.
            elif error.code < 500 and error.code not in (408, 429):
                raise Failed(cause) from None
            wait = _asked_wait(error.headers)
        except (OSError, http.client.HTTPException) as error:
            if getattr(error, "filename", None) or is_out_of_room(error):
                raise  # The disk's fault, not the network's.
            cause = f"{getattr(error, 'reason', None) or error}".rstrip(".") + "."
        if (size := _size(path)) > most:
            failures, waits, most = 0, 0, size
        elif wait is None:
            if (failures := failures + 1) == _TRIES:
                raise Failed(cause)
            time.sleep(2 ** (failures - 1))
        else:
            if (waits := waits + 1) > _ASKED_WAITS or wait > _LONGEST_WAIT:
                raise Failed(f"{cause} It asks us to come back in {wait:,.0f} seconds.")
            say(f"{cause} Waiting {wait:,.0f} seconds, as it asks.")
            time.sleep(wait)


def _fetch_rest(address: str, path: Path) -> None:
    version, headers = version_file(path), {"User-Agent": "cvljax"}
    known, _, length = (version.read_text("utf-8") if version.exists() else "").partition("\n")
    if have := _size(path):
        # With If-Range, a file that has changed comes whole.
        headers |= {"Range": f"bytes={have}-", **({"If-Range": known} if known else {})}
    request = urllib.request.Request(address, headers=headers)
    with urllib.request.urlopen(request, timeout=_TIMEOUT) as reply:
        if reply.headers.get_content_type() == "text/html":
            raise Failed("The server sent a web page in place of the file.")
        tag = reply.headers.get("ETag", "W/")
        tag = reply.headers.get("Last-Modified", "") if tag[:2] == "W/" else tag
        start, total = 0, reply.length
        if partial := reply.status == 206:
            # The reply's own length says nothing: it may be any part (RFC 9110, 15.3.7).
            part = _RANGE.fullmatch(reply.headers.get("Content-Range", "").strip())
            stated = part[2] if part and part[2] != "*" else length * bool(have)
            changed = have and (length not in ("", stated) or (known and tag not in ("", known)))
            if not part or int(part[1]) > have or changed:
                path.unlink(missing_ok=True)
                raise http.client.HTTPException("The server sent a part that does not fit")
            start, total, tag = int(part[1]), int(stated) if stated else None, tag or known
        title = f"{address.rpartition('/')[2]}, MB"
        with path.open("ab") as file, progress_bar(title, total and -(-total // 10**6)) as show:
            have = file.truncate(start)
            write_text(version, f"{tag}\n{'' if total is None else total}")
            while chunk := reply.read1(_CHUNK):
                have += file.write(chunk)
                show(-(-have // 10**6), "")
    if total is None and partial:
        raise http.client.HTTPException(f"The server sent {have:,} bytes, and not the file's size")
    if total is not None and have != total:
        if have > total:
            path.unlink()
        raise http.client.HTTPException(f"The connection ended after {have:,} of {total:,} bytes")
