import json
import logging
import os
import pickle
import traceback

import pytest

from readers import DataprepError, open_reader
from tests.odps.server import ACCESS_ID, PROJECT, SECRET
from tests.readers.odps.test_reader import COLUMNS, people, read

pytestmark = pytest.mark.slow

TOKEN = "token-of-the-test"


@pytest.fixture
def url(server):
    return server.create(COLUMNS, people(0, 5))


def test_the_later_variables_serve_too(url, monkeypatch):
    later = {"ACCESS_ID": "AK", "ACCESS_KEY": "SK"}
    for name in ("ACCESS_ID", "ACCESS_KEY", "ENDPOINT", "TUNNEL_ENDPOINT"):
        monkeypatch.setenv(f"MAXCOMPUTE_{later.get(name, name)}", os.environ[f"ODPS_{name}"])
        monkeypatch.delenv(f"ODPS_{name}")
    monkeypatch.setenv("MAXCOMPUTE_PROJECT", PROJECT)
    assert read(open_reader(url.replace(PROJECT, ""))) == people(0, 5)


def test_the_service_names_its_tunnel(url, monkeypatch):
    monkeypatch.delenv("ODPS_TUNNEL_ENDPOINT")
    assert read(open_reader(url)) == people(0, 5)


@pytest.mark.parametrize("form", ["token", "variables", "file"])
def test_sts_tokens_are_sent_and_never_shown(server, url, form, monkeypatch, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    if form != "token":
        monkeypatch.delenv("ODPS_ACCESS_ID")
        monkeypatch.delenv("ODPS_ACCESS_KEY")
    if form == "file":
        keys = {"accessKeyId": ACCESS_ID, "accessKeySecret": SECRET, "securityToken": TOKEN}
        (tmp_path / "sts").write_text(json.dumps(keys))
        monkeypatch.setenv("ODPS_STS_ACCOUNT_FILE", str(tmp_path / "sts"))
    else:
        monkeypatch.setenv("ODPS_STS_TOKEN", TOKEN)
    if form == "variables":
        monkeypatch.setenv("ODPS_STS_ACCESS_KEY_ID", ACCESS_ID)
        monkeypatch.setenv("ODPS_STS_ACCESS_KEY_SECRET", SECRET)
    server.inject("data", 500)
    reader = open_reader(url)
    assert read(reader) == people(0, 5)
    assert server.tokens == {TOKEN}
    shown = f"{caplog.text} {reader!r} {vars(reader)} {reader.tasks()} {pickle.dumps(reader)}"
    assert "Trying again" in shown
    assert not [secret for secret in (ACCESS_ID, SECRET, TOKEN) if secret in shown]


def test_a_wrong_key_is_explained_without_being_shown(url, monkeypatch):
    monkeypatch.setenv("ODPS_ACCESS_KEY", SECRET + "x")
    with pytest.raises(DataprepError, match="Check the credentials") as caught:
        open_reader(url)
    assert ACCESS_ID not in "".join(traceback.format_exception(caught.value))


def test_credentials_in_the_url_are_refused_without_being_shown(server):
    with pytest.raises(DataprepError, match="holds credentials") as caught:
        open_reader(f"odps://{ACCESS_ID}:{SECRET}@{PROJECT}/t")
    assert SECRET not in str(caught.value)


def test_without_an_endpoint_no_client_is_made(url, monkeypatch):
    from readers.odps import service

    # Should the check ever go, this test must still not reach pyodps's default endpoint.
    monkeypatch.setattr(service, "ODPS", lambda **_: pytest.fail("a client was made"))
    monkeypatch.delenv("ODPS_ENDPOINT")
    with pytest.raises(DataprepError, match="No ODPS endpoint is set"):
        open_reader(url)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("ODPS_ACCESS_KEY", "", "has no ODPS credentials"),
        ("MAXCOMPUTE_AK", "another", "ODPS_ACCESS_ID and MAXCOMPUTE_AK are both set, and differ"),
        ("ODPS_ENDPOINT", "127.0.0.1/api", "must be an http"),
        ("ODPS_STS_ACCOUNT_FILE", "no-such-file", "must name a JSON file"),
    ],
)
def test_a_wrong_environment_is_explained(server, url, monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    with pytest.raises(DataprepError, match=message):
        open_reader(url)
    assert not server.counts
