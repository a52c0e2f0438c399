"""How few requests open a dataset on S3, and that repeated requests are those that s3fs makes."""

import datetime
import gc
import ipaddress
import logging
import multiprocessing
import random
import shutil
import ssl
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dataprep
from benchmarks import slow_s3
from readers import DataprepError, open_reader
from readers.datasets.shortcut import find_dataset
from readers.io import storage
from readers.loading.access import open_records
from tests.readers.io.stores import servers
from tests.stored import read_all

pytestmark = [pytest.mark.slow, pytest.mark.timeout(120)]

DATA, URL = random.Random(0).randbytes(10_000), "s3://bucket/a b+é"


class Handler(slow_s3.Handler):
    """Answers the next requests with the server's `faults`, and checks its `region`."""

    def answer(self):
        fault = self.server.faults.pop(0) if self.server.faults else None
        if self.server.region and self.server.region not in self.headers["authorization"]:
            self.start(301, 0, {"x-amz-bucket-region": self.server.region})
        elif fault == "cut":
            self.start(206, 10, {"Content-Range": f"bytes 5-14/{len(DATA)}"})
            raise ConnectionAbortedError
        elif fault == "other range":
            self.headers["range"] = "bytes=0-9"
            super().answer()
        elif fault:
            self.reply(fault[0], b"<Error><Code>%s</Code></Error>" % fault[1])
        else:
            super().answer()


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    (root := tmp_path_factory.mktemp("s3") / "root" / "bucket").mkdir(parents=True)
    (root / "a b+é").write_bytes(DATA)
    with slow_s3.serving(root.parent) as server:
        server.RequestHandlerClass = Handler
        yield server
    gc.collect()  # A caught error may hold an `Access`, which would send later tests here.


@pytest.fixture
def server(running):
    running.faults, running.region, running.requests = [], None, []
    running.options = {"endpoint_url": running.endpoint}
    return running


def read_ranges(options, url=URL):
    _access = storage.Access([url], options)
    for offset, size in ((0, 10), (5, 10), (9_990, 100)):
        assert storage.read_range(url, offset, size) == DATA[offset : offset + size]
    return True


def built(requests):
    """Count the requests that botocore built, since it gives each an id."""
    return len({one.headers["amz-sdk-invocation-id"] for one in requests})


def test_a_dataset_opens_with_three_requests_in_turn(server, tmp_path):
    rows = {"id": range(90), "data": [random.Random(n).randbytes(150_000) for n in range(90)]}
    pq.write_table(pa.table(rows), table := tmp_path / "t.parquet")
    out = server.root / "bucket" / "set"
    dataprep.convert(
        table, out, workers=1, split="train=1", split_key="id", records_per_file=30, sync=False
    )
    indexes, together = sorted(out.glob("index/*")), threading.Barrier(3)
    options = {"storage_options": server.options}

    class Together(Handler):
        def answer(self):
            if "/index/" in self.url.path:
                together.wait(30)
            super().answer()

    for name, first in {
        "set": ["/bucket/set/manifest.json", "/bucket"],
        "set/train": ["/bucket/set/train/manifest.json", "/bucket/set/manifest.json"],
    }.items():
        with slow_s3.serving(server.root) as own:
            own.RequestHandlerClass, own.faults, own.region = Together, [], None
            endpoint = {"storage_options": {"endpoint_url": own.endpoint}}
            records = open_records("test", f"s3://bucket/{name}", True, endpoint)
            assert records.cut(True, None, None).records == 90
            paths = [one.path for one in own.requests]
        assert paths[:2] == first and len(indexes) == 3
        assert sorted(paths[2:]) == [f"/bucket/set/index/{one.name}" for one in indexes]
        del records
    assert read_all(open_reader("s3://bucket/set/train", **options)) == read_all(open_reader(out))

    with pytest.raises(DataprepError, match="no such file or folder"):
        open_reader("s3://bucket/set/test", **options)
    (out / "_delta_log").mkdir()
    (out / "_delta_log" / "0.json").touch()
    _access = storage.Access(["s3://bucket/set"], server.options)
    assert find_dataset("s3://bucket/set") is None  # As on a disk, a table's log counts first.
    shutil.rmtree(out)


@pytest.mark.parametrize(
    ("options", "header", "expected"),
    [
        ({"key": "own", "secret": "SECRET", "token": "SECRET"}, "authorization", "=own/"),
        ({"profile": "other"}, "authorization", "=other/"),
        ({"requester_pays": True}, "x-amz-request-payer", "requester"),
        ({"anon": True}, "authorization", "None"),
    ],
)
def test_later_ranges_repeat_the_first_request(
    server, tmp_path, monkeypatch, caplog, options, header, expected
):
    (tmp_path / "keys").write_text("[other]\naws_access_key_id=other\naws_secret_access_key=SECRET")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    with caplog.at_level(logging.INFO):
        read_ranges(server.options | options)
    assert len(server.requests) == 3 and built(server.requests) == 1
    assert all(expected in str(one.headers.get(header)) for one in server.requests)
    assert "SECRET" not in caplog.text


def test_the_same_name_on_another_server_is_another_file(server, tmp_path):
    read_ranges(server.options)
    (tmp_path / "bucket").mkdir()
    (tmp_path / "bucket" / "a b+é").write_bytes(b"other")
    with slow_s3.serving(tmp_path) as other:
        _access = storage.Access([URL], {"endpoint_url": other.endpoint})
        assert [storage.read_range(URL, at, 4) for at in (0, 1)] == [b"othe", b"ther"]


def test_a_bucket_in_another_region_is_followed(server):
    server.region = "eu-west-1"
    read_ranges(server.options | {"key": "elsewhere", "secret": "x"})
    assert ["eu-west-1" in one.headers["authorization"] for one in server.requests] == [0, 1, 1, 1]


@pytest.mark.parametrize(
    "fault", [(503, b"SlowDown"), (400, b"ExpiredToken"), "cut", "other range"]
)
def test_a_failed_repeat_is_left_to_s3fs(server, fault):
    read_ranges(server.options)
    _access, server.faults = storage.Access([URL], server.options), [fault]
    assert storage.read_range(URL, 5, 10) == DATA[5:15] and not server.faults
    server.faults = [(403, b"AccessDenied")] * 2
    with pytest.raises(PermissionError, match="s3://bucket/a b"):
        storage.read_range(URL, 5, 10)


def test_a_proxy_gets_every_request(server):
    proxies = {"proxies": {"http": server.endpoint}}
    with slow_s3.serving(server.root) as direct:
        read_ranges({"endpoint_url": direct.endpoint, "config_kwargs": proxies})
    assert len(server.requests) == 3 and not direct.requests


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_has_connections_of_its_own(server):
    read_ranges(server.options)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(read_ranges, [server.options]).get(60)
    assert built(server.requests[-3:]) == 1 and built(server.requests[-4:]) == 2
    read_ranges(server.options)


def write_certificate(path):
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(1)
    host = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    draft = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = draft.add_extension(host, False).sign(key, hashes.SHA256())
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    path.write_bytes(private + certificate.public_bytes(pem))
    return str(path)


def test_repeats_trust_the_certificates_that_s3fs_does(server, tmp_path):
    trusted, other = (write_certificate(tmp_path / name) for name in "ab")
    secure, context = slow_s3.Server(server.root, 0), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(trusted)
    secure.socket = context.wrap_socket(secure.socket, server_side=True)
    with servers.serving(secure) as address:
        options = {"endpoint_url": address.replace("http", "https")}
        options |= {"client_kwargs": {"verify": trusted}}
        read_ranges(options)
        assert len(secure.requests) == 3 and built(secure.take_requests()) == 1

        options |= {"key": "second", "secret": "x"}
        _access = storage.Access([URL], options)
        storage.read_range(URL, 0, 1)
        context.load_cert_chain(other)  # Only s3fs's open connection has the trusted one now.
        assert storage.read_range(URL, 1, 1) == DATA[1:2] and built(secure.requests) == 2


@pytest.mark.system
def test_a_server_that_checks_signatures_accepts_repeats(tmp_path, monkeypatch):
    import s3fs

    with servers.seaweedfs(tmp_path):
        storage.write_bytes(URL, DATA)
        storage.read_range(URL, 0, 1)
        assert find_dataset(URL) is None
        monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", None)
        read_ranges(None)
