"""An S3 server on loopback: moto, or the one whose port `.ci/seaweedfs` gives.

Clients get static dummy keys and an explicit endpoint. Without keys they would ask the instance
metadata service for some.
"""

import logging
import os
import secrets
import threading
from datetime import timedelta

import pytest

from anyshard._storage import cloud
from support.proxy import Proxy

KEY, SECRET, BUCKET = "dummy-key", "dummy-secret", "checkpoints"


@pytest.fixture(autouse=True)
def no_real_cloud(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "AZURE_", "CLOUDSDK_")) or name.lower().endswith(
            "_proxy"
        ):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))  # So no developer's profile is found.
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    pause = timedelta(milliseconds=5)
    backoff = {"init_backoff": pause, "max_backoff": 2 * pause, "base": 2}
    retries = {"max_retries": 4, "backoff": backoff, "retry_timeout": timedelta(seconds=60)}
    monkeypatch.setattr(cloud, "RETRIES", retries)


@pytest.fixture(scope="session")
def s3_port():
    if port := os.environ.get("ANYSHARD_TEST_S3_PORT"):
        yield int(port)
        return
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    # One request at a time, because moto checks a condition and writes in separate steps.
    server = make_server("127.0.0.1", 0, create_backend_app("s3"), threaded=False)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server.port
    server.shutdown()


@pytest.fixture(scope="session")
def s3_client(s3_port):
    import boto3
    from botocore.config import Config

    return boto3.client(
        "s3",
        endpoint_url=f"http://127.0.0.1:{s3_port}",
        aws_access_key_id=KEY,
        aws_secret_access_key=SECRET,
        region_name="us-east-1",
        config=Config(proxies={}, defaults_mode="legacy"),
    )


@pytest.fixture(scope="session")
def bucket(s3_client):
    name = f"{BUCKET}-{secrets.token_hex(4)}"
    s3_client.create_bucket(Bucket=name)
    return name


@pytest.fixture
def proxy(s3_port, monkeypatch):
    """Every S3 request of the test passes through this."""
    with Proxy(s3_port) as running:
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{running.server_port}")
        monkeypatch.setenv("AWS_REGION", "us-east-1")
        monkeypatch.setenv("AWS_ALLOW_HTTP", "true")
        yield running


@pytest.fixture
def url(bucket, proxy):
    """Where a checkpoint can go."""
    return f"s3://{bucket}/{secrets.token_hex(4)}/step 1"
