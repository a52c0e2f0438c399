"""What only some stores do, and how users spell their locations."""

import errno
import fcntl
import json
import os
import pickle
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest

import dataprep
from dataprep.conversion.publishing import locking
from readers import DataprepError, open_reader
from readers.io import access, storage, urls
from tests import commands
from tests.archives import sorted_files, write_tar
from tests.readers.io.stores import hdfs, oss, servers
from tests.stored import read_all


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *((typed, "/x/y") for typed in ("file:/x/y", "file:///x/y/", "FILE://localhost/x/y")),
        ("hdfs:/x", "hdfs:///x"),
        ("s3://bucket/", "s3://bucket"),
        ("notes:/x", f"{os.getcwd()}/notes:/x"),
        ("https://host/x.csv?sv=1&sig=SECRET", "https://host/x.csv"),
    ],
)
def test_spellings(typed, meant):
    assert storage.normalize(typed) == storage.normalize(meant) == meant


@pytest.mark.parametrize(
    ("typed", "remedy"),
    [("s3:/b/x", "Write s3://b/x"), ("simplecache::s3://b/x", "Give s3://b/x alone")],
)
def test_what_is_no_path_is_not_taken_for_one(typed, remedy):
    with pytest.raises(DataprepError, match=remedy):
        storage.normalize(typed)


def test_dbfs_is_its_mount(tmp_path, monkeypatch):
    monkeypatch.setattr(urls, "_DATABRICKS_MOUNT", str(tmp_path / "dbfs"))
    with pytest.raises(DataprepError, match="isn't mounted"):
        storage.normalize("dbfs:/x")
    (tmp_path / "dbfs").mkdir()
    assert storage.normalize("dbfs:/x") == f"{tmp_path}/dbfs/x"


def test_a_root_is_its_own_parent():
    paths = ("s3://b/x", "s3://b", "/x", "/", "hdfs:///x")
    assert list(map(storage.parent, paths)) == ["s3://b", "s3://b", "/", "/", "hdfs://"]


def test_addresses_that_choose_their_file_by_the_query_keep_apart():
    one, two = (storage.normalize(f"https://host/get?id={n}&token=SECRET") for n in (1, 2))
    assert one != two and "SECRET" not in one + two
    assert urls.with_query(one) == "https://host/get?id=1&token=SECRET"


def test_options_follow_their_urls_and_travel_with_a_copy():
    near = storage.Access(["s3://b/near/set"], {"key": "near"})
    far = pickle.dumps(storage.Access(["s3://b/far"], {"key": "far"}))
    assert access.setting("s3://b/far/x", "storage_options") == {"key": "near"}
    far = pickle.loads(far)
    assert access.setting("s3://b/far/x", "storage_options") == {"key": "far"}
    assert access.setting("s3://b/near/manifest.json", "storage_options") == {"key": "near"}
    assert access.setting("s3://other/near/set", "storage_options") is None
    assert "key" not in repr([near, far])
    with pytest.raises(DataprepError, match="on another server"):
        storage.Access(["s3://b/far"], {"endpoint_url": "http://127.0.0.1:7"})


def test_a_reader_with_no_options_is_not_sent_to_another_readers_server():
    other = storage.Access(["s3://rivals/one"], {"endpoint_url": "http://127.0.0.1:7"})
    with pytest.raises(DataprepError, match=r"s3://rivals.* on another server"):
        open_reader("s3://rivals/two")
    del other
    _plain = storage.Access(["s3://rivals/two"], {})
    with pytest.raises(DataprepError, match="on another server"):
        open_reader("s3://rivals/one", storage_options={"endpoint_url": "http://127.0.0.1:7"})
    storage.Access(["s3://rivals/one"], {"endpoint_url": os.environ["AWS_ENDPOINT_URL"]})


def test_a_full_disk_names_the_file():
    with pytest.raises(OSError, match="No space left on device: '/dev/full'"):
        storage.write_bytes("/dev/full", b"x")


def test_a_mount_without_locks_gets_a_lease(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(locking, "_SECONDS_PER_BEAT", 0.2)
    out = str(tmp_path / "out")
    with locking.locked(out) as check:
        with pytest.raises(DataprepError, match="Another job"):
            dataprep.convert(tar := write_tar(tmp_path / "a.tar", sorted_files(1)), out)
        check()
    assert dataprep.convert(tar, out, workers=1).records == len(read_all(open_reader(out))) > 0
    assert "_staging" not in os.listdir(out)


def test_on_hdfs_a_kill_between_delete_and_rename_loses_nothing(tmp_path, monkeypatch):
    with servers.hdfs_stand_in(tmp_path) as top:
        storage.write_atomically(path := f"{top}/manifest.json", b"1")
        for content in (b"2", b"3"):
            with monkeypatch.context() as patch, pytest.raises(SystemExit):
                patch.setattr(hdfs._Client, "between_delete_and_rename", sys.exit)
                storage.write_atomically(path, content)
            assert storage.read_bytes(path) == content
            assert storage.names_in(top) == ["manifest.json"]
            assert [file.path for file in storage.walk(top)] == [path]
        storage.remove(path)
        assert not storage.is_file(path)


def test_oss_takes_large_files_in_parts_and_retries(tmp_path, monkeypatch):
    monkeypatch.setattr("readers.io.stores.oss._BYTES_PER_PART", 1000)
    data, server = os.urandom(2500), oss.OssServer()
    with servers.oss_server(tmp_path, server) as top:
        with storage.open_write(f"{top}/a") as file:
            file.write(data)
        server.failures = 1
        storage.duplicate(f"{top}/a", f"{top}/b")
        assert server.objects == {"bucket/a": data, "bucket/b": data}
        server.objects |= {f"bucket/many/{number}": b"" for number in range(250)}
        assert len(storage.names_in(f"{top}/many")) == len(storage.expand(f"{top}/many/*")) == 250
        monkeypatch.setenv("OSS_ACCESS_KEY_ID", "another")
        with pytest.raises(PermissionError, match="oss://bucket/a"):
            storage.is_file(f"{top}/a")


@pytest.mark.system
def test_s3_with_rights_on_a_prefix_markers_and_files_at_the_top(tmp_path):
    tar = write_tar(tmp_path / "a.tar", sorted_files(1))
    with servers.seaweedfs(tmp_path) as top:
        out = f"s3://{servers.LIMITED_PREFIX}/out"
        fsspec.filesystem("s3").call_s3("put_object", Bucket="bucket", Key="granted/out/")
        keys = dict(
            zip(
                ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
                servers.LIMITED.values(),
                strict=True,
            )
        )
        done = commands.succeed("convert", tar, out, "--workers", 1, env=os.environ | keys)
        assert done["records"] == len(read_all(open_reader(out))) > 0
        assert f"{top}/other" in commands.fail(
            "convert", tar, f"{top}/other", env=os.environ | keys
        )
        for name in ("a.jpg", "b.jpg"):
            storage.write_bytes(f"{top}/{name}", name.encode())
        rows = read_all(open_reader(f"{top}/*.jpg"))
        assert [(row["filename"], row["data"]) for row in rows] == [
            ("a.jpg", b"a.jpg"),
            ("b.jpg", b"b.jpg"),
        ]


class _Signed(BaseHTTPRequestHandler):
    """Serves one table to those who have its signature. As a signed URL does, it refuses HEAD."""

    data = b"n,word\n" + b"".join(b"%d,w%d\n" % (n, n) for n in range(100))

    def do_GET(self):
        body, status = self.data, 200 if self.path.endswith(".csv?sv=1&sig=SECRET") else 403
        if status == 200 and "Range" in self.headers and "/plain/" not in self.path:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            body, status = body[first : last + 1], 206
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def web():
    with servers.serving(ThreadingHTTPServer(("127.0.0.1", 0), _Signed)) as address:
        yield address


@pytest.mark.slow
def test_a_signed_address_converts_and_its_signature_shows_nowhere(web, tmp_path):
    out = tmp_path / "out"
    done = commands.run("convert", f"{web}/x.csv?sv=1&sig=SECRET", out, "--workers", 1, "--json")
    assert json.loads(done.stdout)["records"] == 100, done.stderr
    assert "SECRET" not in done.stdout + done.stderr
    assert not any(b"SECRET" in file.read_bytes() for file in out.rglob("*") if file.is_file())
    refused = commands.run("head", f"{web}/x.csv?sv=1&sig=SECRETS", "--debug")
    assert "may have expired" in refused.stderr and "SECRET" not in refused.stderr


def test_a_server_without_ranges_serves_small_files_and_is_refused_for_large(web, monkeypatch):
    rows = read_all(open_reader(f"{web}/plain/x.csv?sv=1&sig=SECRET"))
    assert [row["n"] for row in rows] == list(range(100))
    monkeypatch.setattr("readers.io.stores.http._MOST_BYTES_WITHOUT_RANGES", 100)
    with pytest.raises(DataprepError, match="Download it first"):
        read_all(open_reader(f"{web}/plain/y.csv?sv=1&sig=SECRET"))
