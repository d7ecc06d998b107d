"""Profiles, sign-ins, regions and a caller's own store. Every file, program and server is ours."""

import hashlib
import json
import os
import pickle
import sys
import threading
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from obstore.store import MemoryStore, S3Store

import anyshard
from anyshard._storage import credentials
from anyshard._storage.locations import open_store
from support.helpers import arange, assert_same, refused
from support.proxy import Fault

KEY, SECRET = "dummy-key", "dummy-secret"
W = arange(5)


def write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


def program(monkeypatch, tmp_path, name, output):
    write(file := tmp_path / "bin" / name, f"#!/bin/sh\necho '{output}'\n")
    file.chmod(0o755)
    monkeypatch.setenv("PATH", f"{file.parent}:{os.environ['PATH']}")
    return file


class Recorder(BaseHTTPRequestHandler):
    """Answers a request for a token with `reply`, and any other with 404."""

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        is_token = self.path.startswith(("/federation", "/token"))
        if not is_token:
            self.server.signatures.append(self.headers["Authorization"])
        body = json.dumps(self.server.reply).encode() if is_token else b""
        self.send_response_only(200 if is_token else 404)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET  # noqa: N815


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Recorder) as running:
        running.signatures, running.url = [], f"http://127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()


def signature_for(server, url):
    with refused("missing_object"):
        open_store(url).read("root", 9)
    return server.signatures[-1]


@pytest.fixture
def profile(server, tmp_path, monkeypatch):
    """Were the profile missed, obstore would still ask only our own server."""
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", server.url)

    def configure(text, name="work"):
        monkeypatch.setenv("AWS_PROFILE", name)
        start = f"[profile work]\nregion = eu-north-1\nendpoint_url = {server.url}\n"
        write(tmp_path / ".aws/config", start + text)

    return configure


def test_keys_region_and_endpoint_of_a_profile(server, tmp_path, profile):
    profile("")
    keys = "[{0}]\naws_access_key_id = {0}-dummy\naws_secret_access_key = dummy\n"
    write(tmp_path / ".aws/credentials", keys.format("default") + keys.format("work"))
    signature = signature_for(server, "s3://bucket/x")
    assert "Credential=work-dummy/" in signature and "/eu-north-1/s3/" in signature


def test_keys_that_are_renewed_in_their_file(server, profile, monkeypatch):
    monkeypatch.setattr(credentials, "_AWS_LIFE", timedelta(0))
    for key in ("first-dummy", "second-dummy"):
        profile(f"aws_access_key_id = {key}\naws_secret_access_key = dummy\n")
        assert f"Credential={key}/" in signature_for(server, "s3://bucket/x")


def test_the_endpoint_for_s3_alone_comes_first(server, monkeypatch):
    settings = {"ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET, "ALLOW_HTTP": "true"}
    endpoints = {"ENDPOINT_URL_S3": server.url, "ENDPOINT_URL": f"{server.url}/token"}
    server.reply = {}
    for variable, value in (settings | endpoints).items():
        monkeypatch.setenv(f"AWS_{variable}", value)
    assert f"Credential={KEY}/" in signature_for(server, "s3://bucket/x")


def test_the_environment_comes_before_the_profile(server, profile, monkeypatch):
    profile("aws_access_key_id = work-dummy\naws_secret_access_key = dummy\n")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    assert f"Credential={KEY}/" in (signature := signature_for(server, "s3://bucket/x"))
    assert "/eu-north-1/s3/" in signature


def test_a_credential_process(server, tmp_path, profile, monkeypatch):
    output = {"Version": 1, "AccessKeyId": "process-dummy", "SecretAccessKey": "dummy"}
    profile(f"credential_process = {program(monkeypatch, tmp_path, 'keys', json.dumps(output))}\n")
    assert "Credential=process-dummy/" in signature_for(server, "s3://bucket/x")


@pytest.mark.parametrize("is_signed_in", [True, False])
def test_single_sign_on(server, tmp_path, profile, monkeypatch, is_signed_in):
    start, cache = f"{server.url}/start", tmp_path / ".aws/sso/cache"
    monkeypatch.setattr("botocore.credentials.SSOProvider._SSO_TOKEN_CACHE_DIR", str(cache))
    monkeypatch.setenv("AWS_ENDPOINT_URL_SSO", server.url)
    profile(
        f"sso_start_url = {start}\nsso_region = us-east-1\nsso_account_id = 1\nsso_role_name = r\n"
    )
    keys = {"accessKeyId": "sso-dummy", "secretAccessKey": "dummy", "sessionToken": "dummy"}
    server.reply = {"roleCredentials": keys | {"expiration": 4 * 10**12}}
    if not is_signed_in:
        with refused("storage", "s3://bucket/x", "SSO"):
            open_store("s3://bucket/x").read("root", 9)
        return
    token = {"accessToken": "dummy", "expiresAt": "2099-01-01T00:00:00Z"}
    write(cache / f"{hashlib.sha1(start.encode()).hexdigest()}.json", json.dumps(token))
    assert "Credential=sso-dummy/" in signature_for(server, "s3://bucket/x")


def test_a_misspelt_profile_is_an_error(profile):
    profile("", name="wrok")
    with refused("storage", "s3://bucket/x", "wrok"):
        open_store("s3://bucket/x")


@pytest.mark.parametrize(("text", "name"), [("", ""), ("", "gone"), ("[broken", "work")])
def test_keys_in_the_environment_need_no_profile(server, profile, monkeypatch, text, name):
    profile(text, name)
    settings = {"ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET, "ALLOW_HTTP": "true"}
    for variable, value in (settings | {"ENDPOINT_URL": server.url}).items():
        monkeypatch.setenv(f"AWS_{variable}", value)
    assert f"Credential={KEY}/" in signature_for(server, "s3://bucket/x")


def test_a_profile_is_not_passed_over_in_silence(profile, monkeypatch, caplog):
    profile("")
    monkeypatch.setitem(sys.modules, "botocore.session", None)
    open_store("s3://bucket/x")
    assert "your AWS profile is ignored" in caplog.text and "boto3" in caplog.text


def test_it_follows_a_bucket_to_its_region(url, proxy):
    moved = Fault(301, headers=(("x-amz-bucket-region", "eu-west-3"),))
    proxy.choose = lambda each: "/eu-west-3/" not in each.headers.get("authorization", "") and moved
    anyshard.save(url, {"w": W})
    proxy.spoiled.clear()  # The two requests that a save begins with may each have asked.
    assert_same(anyshard.open(url).read("w"), W)
    assert not proxy.spoiled


@pytest.fixture
def google(server, monkeypatch):
    monkeypatch.setenv("GOOGLE_BASE_URL", server.url)
    monkeypatch.setenv("GOOGLE_ALLOW_HTTP", "true")
    for name in ("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"):
        monkeypatch.setenv(name, server.url.removeprefix("http://"))


def test_a_federated_google_account(server, google, tmp_path, monkeypatch):
    write(tmp_path / "subject", "dummy")
    account = {
        "type": "external_account",
        "audience": "dummy",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"{server.url}/token",
        "credential_source": {"file": str(tmp_path / "subject")},
    }
    write(tmp_path / ".config/gcloud/application_default_credentials.json", json.dumps(account))
    server.reply = {"access_token": "federated-dummy", "expires_in": 3600}
    assert signature_for(server, "gs://bucket/x") == "Bearer federated-dummy"


def test_a_gcloud_login(server, google, tmp_path, monkeypatch):
    (tmp_path / ".config/gcloud/legacy_credentials").mkdir(parents=True)
    program(monkeypatch, tmp_path, "gcloud", "gcloud-dummy")
    assert signature_for(server, "gs://bucket/x") == "Bearer gcloud-dummy"


def test_an_az_login(server, tmp_path, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", "dummy")
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", server.url)
    monkeypatch.setenv("AZURE_ALLOW_HTTP", "true")
    monkeypatch.setenv("AZURE_IDENTITY_ENDPOINT", f"{server.url}/identity")
    write(tmp_path / ".azure/azureProfile.json", '\ufeff{"subscriptions": [{}]}')
    token = {
        "accessToken": "az-dummy",
        "expiresOn": "2099-01-01 00:00:00.000000",
        "tokenType": "Bearer",
    }
    program(monkeypatch, tmp_path, "az", json.dumps(token))
    assert signature_for(server, "az://container/x") == "Bearer az-dummy"


@pytest.fixture
def own(url, proxy, server, monkeypatch):
    """Makes the caller's stores. The environment leads to a server that has no buckets."""
    bucket, prefix = url.removeprefix("s3://").split("/", 1)
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "other-dummy")
    yield lambda name: S3Store(
        bucket,
        prefix=f"{prefix}/{name}",
        endpoint=f"http://127.0.0.1:{proxy.server_port}",
        access_key_id=KEY,
        secret_access_key=SECRET,
    )
    assert server.signatures == []


def test_a_store_of_the_callers_goes_wherever_a_path_does(own, tmp_path):
    anyshard.save(own("base"), {"frozen": W})
    with anyshard.Manager(own("run"), keep_last=1) as manager:
        for step in (1, 2):
            manager.save_async(step, {"w": W + step}, base=own("base"))
    state = {"frozen": np.zeros_like(W), "w": np.zeros_like(W)}
    assert (manager.resume(state), manager.steps()) == (2, [2])
    assert_same(state["frozen"] + 2, state["w"])
    anyshard.reshard(pickle.loads(pickle.dumps(manager.path(2))), own("two"), world_size=2)
    anyshard.copy(own("base"), tmp_path / "base")
    anyshard.export(own("two"), tmp_path / "out", to="safetensors")
    assert anyshard.diff(own("two"), tmp_path / "out", tensors_only=True) == []
    assert anyshard.gc(own("two")) == []


def test_a_store_of_another_kind_is_refused():
    with refused("invalid_argument", "S3Store"):
        anyshard.save(MemoryStore(), {"w": W})


def test_a_store_of_the_callers_can_be_a_mirror(own, path):
    with anyshard.Manager(path, mirror=own("mirror")) as manager:
        manager.save(1, {"w": W})
    state = {"w": np.zeros_like(W)}
    with anyshard.Manager(path.parent / "new disk", mirror=own("mirror")) as manager:
        assert manager.resume(state, fallback=True) == 1
    assert state["w"].tolist() == W.tolist()
