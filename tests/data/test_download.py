"""`download`, against a server on the loopback address."""

import hashlib
import http.server
import io
import re
import tarfile
import threading
import time
import types
import zipfile

import pytest

from cvljax._io.storage import locked
from cvljax.cli import main
from cvljax.data import download
from cvljax.data._fetch import catalogue, transfer
from cvljax.train import InputError

CONTENT = bytes(range(256)) * 1000


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append((self.path, self.headers["Range"]))
        if server.refusals:
            status, headers = server.refusals.pop(0)
            self.send_response_only(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            return
        if (content := server.files.get(self.path[1:])) is None:
            self.send_error(404)
            return
        tag = f'"{hashlib.sha256(content).hexdigest()}"'
        resumes = server.ranges and self.headers["Range"] and self.headers["If-Range"] == tag
        start = int(re.search(r"\d+", self.headers["Range"])[0]) if resumes else 0
        if start == len(content):
            self.send_response(416)
            self.send_header("Content-Range", f"bytes */{start}")
            self.end_headers()
            return
        self.send_response(206 if resumes else 200)
        self.send_header("ETag", tag)
        self.send_header("Content-Type", server.type)
        start, end, total = server.part(start, len(content)) if resumes else (0, len(content), 0)
        self.send_header("Content-Length", str(end - start))
        if resumes:
            self.send_header("Content-Range", f"bytes {start}-{end - 1}/{total}")
        self.end_headers()
        self.wfile.write(content[start:end][: server.cuts.pop(0) if server.cuts else None])

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    """Serves `files`. Each number in `cuts` ends one reply after that many bytes."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as own:
        own.files, own.cuts, own.requests, own.ranges, own.type = {}, [], [], True, "text/plain"
        own.refusals, own.waits, own.part = [], [], lambda start, size: (start, size, size)
        clock = types.SimpleNamespace(sleep=own.waits.append, time=time.time)
        monkeypatch.setattr(transfer, "time", clock)
        own.address = f"http://127.0.0.1:{own.server_port}"

        def publish(name, content, digest=None):
            own.files[name] = content
            entry = catalogue.Entry(None, (catalogue.Source(f"{own.address}/{name}", digest),))
            monkeypatch.setitem(catalogue.CATALOGUE, "ours", entry)

        own.publish = publish
        threading.Thread(target=own.serve_forever, args=(0.01,), daemon=True).start()
        yield own
        own.shutdown()


def visible(folder):
    return sorted(p.relative_to(folder).as_posix() for p in folder.rglob("[!.]*") if p.is_file())


def zipped(name, content=b"x"):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, content)
    return stream.getvalue()


def tarred(name, kind=tarfile.REGTYPE):
    (member := tarfile.TarInfo(name)).type, member.linkname = kind, "../outside"
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(member, io.BytesIO())
    return stream.getvalue()


def test_the_command_fetches_and_unpacks_once(server, tmp_path, capsys):
    server.files["trainDevTestTrees_PTB.zip"] = zipped("trees/train.txt")
    for _ in range(2):
        assert main(["download", "sst", "--out", str(tmp_path), "--mirror", server.address]) == 0
    assert visible(tmp_path) == ["trainDevTestTrees_PTB/trees/train.txt"]
    assert len(server.requests) == 1
    assert "trainDevTestTrees_PTB.zip, MB" in capsys.readouterr().err


@pytest.mark.parametrize("ranges", [True, False])
def test_a_broken_connection_is_resumed(server, tmp_path, ranges):
    server.publish("a.bin", CONTENT, hashlib.sha256(CONTENT).hexdigest())
    server.cuts, server.ranges = [1000, 500], ranges
    download("ours", tmp_path)
    assert (tmp_path / "a.bin").read_bytes() == CONTENT
    assert server.requests[-1][1] == ("bytes=1500-" if ranges else "bytes=500-")


@pytest.mark.parametrize("later", [CONTENT, CONTENT[::-1]], ids=["same", "changed"])
def test_a_later_call_resumes_unless_the_file_has_changed(server, tmp_path, later):
    server.publish("a.bin", CONTENT)
    server.cuts = [1000, 0, 0, 0]
    with pytest.raises(InputError, match="ended after 1,000 of 256,000 bytes"):
        download("ours", tmp_path)
    assert visible(tmp_path) == []
    server.publish("a.bin", later)
    download("ours", tmp_path)
    assert (tmp_path / "a.bin").read_bytes() == later
    assert server.requests[-1][1] == "bytes=1000-"


@pytest.mark.parametrize(
    "part",
    [
        lambda start, size: (start, min(start + 50_000, size), size),
        lambda start, size: (start, min(start + 50_000, size), "*"),
        lambda start, size: (start - 10, size, size),
        lambda start, size: (start + 10, size, size),
        lambda start, size: (start, size - 10, size - 10),
    ],
    ids=["short", "no size", "earlier", "later", "another size"],
)
def test_an_answer_with_part_of_the_range(server, tmp_path, part):
    server.publish("a.bin", CONTENT)
    server.cuts, server.part = [1000], part
    download("ours", tmp_path)
    assert (tmp_path / "a.bin").read_bytes() == CONTENT


NOON = "Sun, 06 Nov 1994 12:00:{:02} GMT"


@pytest.mark.parametrize(
    ("refusals", "waits"),
    [
        ([(503, {"Retry-After": "2"})] * 4, [2] * 4),
        ([(429, {"Retry-After": NOON.format(7), "Date": NOON.format(0)})], [7]),
        ([(429, {"Retry-After": NOON.format(7)})], [0]),
        ([(429, {}), (502, {"Retry-After": "soon"})], [1, 2]),
    ],
)
def test_it_waits_as_the_server_asks(server, tmp_path, refusals, waits):
    server.publish("a.bin", CONTENT)
    server.refusals = list(refusals)
    download("ours", tmp_path)
    assert (server.waits, (tmp_path / "a.bin").read_bytes()) == (waits, CONTENT)


@pytest.mark.parametrize(("seconds", "waits"), [(86400, []), (1, [1] * 8)])
def test_it_does_not_wait_for_ever(server, tmp_path, seconds, waits):
    server.publish("a.bin", CONTENT)
    server.refusals = [(503, {"Retry-After": str(seconds)})] * 20
    with pytest.raises(InputError, match=f"come back in {seconds:,} seconds"):
        download("ours", tmp_path)
    assert server.waits == waits


@pytest.mark.parametrize(
    ("name", "advice"), [("bottom-up", "LXMERT"), ("vqa-cp-v2", "cvljax split")]
)
def test_a_set_whose_address_is_gone_says_what_to_do(server, tmp_path, name, advice):
    with pytest.raises(InputError, match=advice):
        download(name, tmp_path, mirror=server.address)


def test_a_whole_download_survives_a_failure_to_unpack(server, tmp_path, monkeypatch):
    def full_disk(*arguments):
        raise OSError(28, "No space left on device")

    server.publish("a.zip", zipped("x"))
    with monkeypatch.context() as patch:
        patch.setattr("cvljax.data._fetch.download.unpack", full_disk)
        with pytest.raises(OSError, match="No space"):
            download("ours", tmp_path)
    assert visible(download("ours", tmp_path)) == ["a/x"]
    assert len(server.requests) == 2


def test_a_wrong_checksum_and_a_web_page_are_refused(server, tmp_path):
    server.publish("a.bin", CONTENT, "0" * 64)
    with pytest.raises(InputError, match="has the SHA-256"):
        download("ours", tmp_path)
    server.type = "text/html"
    with pytest.raises(InputError, match="a web page"):
        download("ours", tmp_path)
    assert visible(tmp_path) == []


def test_a_failure_lists_the_files_to_fetch_by_hand_and_those_are_then_used(server, tmp_path):
    server.files["dev_paired.tsv"] = b"a"
    with pytest.raises(InputError, match=r"(?s)by hand.*https:.*/test_paired.tsv.*404") as error:
        download("imdb-cad", tmp_path, mirror=server.address)
    assert "dev_paired" not in str(error.value)
    (tmp_path / "test_paired.tsv").write_text("b")
    download("imdb-cad", tmp_path, mirror=server.address)
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("a.zip", lambda: zipped("../../../outside"), "outside its folder"),
        ("a.zip", lambda: zipped("..\\outside"), "outside its folder"),
        ("a.tgz", lambda: tarred("b/../../../outside"), "outside its folder"),
        ("a.tgz", lambda: tarred("link", tarfile.SYMTYPE), "a link or a device"),
        ("a.tgz", lambda: tarred("link", tarfile.LNKTYPE), "a link or a device"),
        ("a.zip", lambda: zipped("zeros", bytes(2**21)), "once unpacked"),
        ("a.zip", lambda: zipped("a")[:-30], "cut short"),
    ],
)
def test_a_bad_archive_leaves_nothing(server, tmp_path, monkeypatch, name, make, message):
    monkeypatch.setattr("cvljax.data._limits._ANY_EXPANSION", 2**20)
    server.publish(name, make())
    with pytest.raises(InputError, match=message):
        download("ours", tmp_path / "a" / "b")
    assert visible(tmp_path) == []


def test_an_absolute_path_in_an_archive_is_refused(server, tmp_path):
    server.publish("a.tgz", tarred(str(tmp_path / "outside")))
    with pytest.raises(InputError, match="outside its folder"):
        download("ours", tmp_path / "a")
    assert visible(tmp_path) == []


def test_a_second_download_to_one_folder_is_refused(server, tmp_path):
    with locked(tmp_path / ".lock"), pytest.raises(InputError, match="Another process"):
        download("sst", tmp_path, mirror=server.address)
