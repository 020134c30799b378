"""Files reach a host's cache once, privately and intact, and what comes back is only data."""

import io
import os
import pickle
import shutil
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest

from agents import remote_cache
from agents.cache import file_digest
from harness.errors import ClusterError
from harness.remote import channel, transfer
from harness.remote.gateway import through
from harness.remote.stores import add_run_files
from harness.ssh.connection import Unreachable
from results.errors import InputError
from results.store import Store
from tests.support.booting import bare_host


@pytest.fixture(scope="module")
def host(site):
    return site.host("lab", trtfleet=True)


@pytest.fixture(scope="module")
def client(host):
    with through(host.address, install=False) as client:
        yield client


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(transfer, "CHUNK_BYTES", 100_000)
    (tmp_path / "weights").write_bytes(os.urandom(1_000_000))
    return {file_digest(tmp_path / "weights"): tmp_path / "weights"}


def send(client, sources):
    said = []
    transfer.send_files(client, sources, said.append)
    return said


def test_a_broken_transfer_goes_on_where_it_stopped_and_is_not_repeated(host, client, file):
    class Flaky:
        remote, calls = client.remote, 0

        def call(self, *arguments):
            self.calls += 1
            if self.calls == 5:
                host.cut()
            return client.call(*arguments)

    with pytest.raises(Unreachable, match="lost the link to ssh://lab"):
        send(Flaky(), file)
    host.start()
    assert send(client, file) == ["Sending 1 file to ssh://lab: 0.7 MB"]
    assert send(client, file) == []

    [(digest, path)] = file.items()
    cached = client.call(transfer.cached_path, digest)
    assert cached.is_relative_to(host.home) and cached.read_bytes() == path.read_bytes()
    assert (cached.parent.stat().st_mode & 0o777, cached.stat().st_mode & 0o777) == (0o700, 0o600)
    listed = {entry["digest"]: entry for entry in client.call(remote_cache.list_cache)}
    assert listed[cached.parent.name]["in_use"]


def test_damage_on_the_host_is_made_good(client, file):
    [(digest, path)] = file.items()
    client.call(transfer._write, digest, 0, b"not its start")
    send(client, file)
    cached = client.call(transfer.cached_path, digest)
    assert cached.read_bytes() == path.read_bytes()
    cached.write_bytes(bytes(1_000_000))
    assert send(client, file) and cached.read_bytes() == path.read_bytes()


def test_a_file_that_changes_on_its_way_is_refused(client, file):
    [path] = file.values()
    path.write_bytes(b"another")
    with pytest.raises(InputError, match="weights changed while it was sent"):
        send(client, file)


def test_an_error_on_the_host_names_the_host(client):
    with pytest.raises(FileNotFoundError, match="ssh://lab:/nowhere"):
        client.call(shutil.disk_usage, "/nowhere")


def test_a_reply_holds_only_data(tmp_path):
    stream, sent = io.BytesIO(), [Path("a"), datetime.now(UTC), np.float32(0.5), {"b": b"c"}]
    channel.send(stream, sent)
    stream.seek(0)
    assert channel.receive(stream) == sent
    for code in (print, file_digest, Store):
        with pytest.raises(ClusterError, match="which is not data"):
            channel.load_data(pickle.dumps(code))
    with pytest.raises(ClusterError, match="no file of a store"):
        add_run_files(Store.create(tmp_path), "run", {"plans/../../x": b""})


def test_an_enum_is_data_on_debian_12s_python_too(monkeypatch):
    def by_name(member, _):
        return getattr, (type(member), member.name)

    monkeypatch.setattr(channel.Reply, "__reduce_ex__", by_name)
    channel.send(stream := io.BytesIO(), channel.Reply.VALUE)
    stream.seek(0)
    assert channel.receive(stream) is channel.Reply.VALUE


def test_a_host_without_trtfleet_gets_it_only_if_asked(site, cli):
    bare = bare_host(site, "bare")
    result = cli("devices", "--address", bare.address)
    assert result.status == 2 and "ssh://bare has no trtfleet" in result.err
    assert "Add --install" in result.err and not (bare.home / ".local").exists()
    result = cli("devices", "--address", bare.address, "--install", "--format", "json")
    assert "Installing trtfleet" in result.err and result.rows[-1]["kind"] == "cpu"
    bare.cut()
    result = cli("status", "--address", "ssh://bare")
    assert result.status == 1 and "cannot log in to ssh://bare" in result.err


@pytest.mark.parametrize(
    "line, said",
    [
        ("devices --install", "--install goes with --address ssh://HOST"),
        ("devices --address ssh://", "is not an SSH address"),
        ("agent start --address ssh://lab", "an agent joins its head directly"),
        ("run absent.onnx --address ssh://lab", "absent.onnx does not exist"),
    ],
)
def test_bad_input_is_refused_before_any_login(host, cli, line, said):
    before, result = host.logins, cli(*line.split())
    assert (result.status, host.logins) == (2, before) and said in result.err
