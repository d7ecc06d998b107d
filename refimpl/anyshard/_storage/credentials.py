"""Find the sign-in that a cloud's own command line would use, where obstore would not.

By itself, obstore reads the environment and then asks the machine's metadata service. On a machine
with a profile, that would act as someone else.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from anyshard._errors import log

Arguments = dict[str, Any]  # for obstore's from_url

_GOOGLE_KEYS = ("SERVICE_ACCOUNT", "SERVICE_ACCOUNT_PATH", "SERVICE_ACCOUNT_KEY", "BEARER_TOKEN")
_AZURE_WORDS = ("KEY", "SAS", "TOKEN", "SECRET", "CLIENT_ID", "EMULATOR", "SKIP", "USE_", "MSI")
_GOOGLE_KINDS_IN_OBSTORE = ("service_account", "authorized_user")
# botocore and gcloud hand out a token that has at least this long to live, and do not say how long.
_AWS_LIFE, _GCLOUD_LIFE = timedelta(minutes=10), timedelta(minutes=3)


def sign_in(scheme: str) -> Arguments:
    return {"s3": _aws, "gs": _google, "az": _azure}[scheme]()


def _aws() -> Arguments:
    files = [
        _path("AWS_CONFIG_FILE", "~/.aws/config"),
        _path("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
    ]
    if not (_any_set("AWS_PROFILE", "AWS_DEFAULT_PROFILE") or any(map(os.path.isfile, files))):
        return {}
    arguments: Arguments = {"config": {}, "client_options": {}}
    needs_keys = not _any_set("AWS_ACCESS_KEY_ID", "AWS_SKIP_SIGNATURE")
    with _needing("boto3", "your AWS profile", matters=needs_keys):
        from botocore.session import Session
        from obstore.auth.boto3 import Boto3CredentialProvider

        try:
            session = Session()
            profile = session.get_scoped_config()
            services = session.full_config.get("services", {}).get(profile.get("services"), {})
            endpoint = services.get("s3", {}).get("endpoint_url") or profile.get("endpoint_url")
            if needs_keys:
                provider = Boto3CredentialProvider(session, ttl=_AWS_LIFE)
                is_in_file = provider.credentials.method.endswith("-file")
                arguments["credential_provider"] = _read_aws_keys if is_in_file else provider
        except Exception as error:  # botocore's errors have no base but this.
            if needs_keys:
                raise ValueError(f"no AWS credentials: {error}") from error
            return {}
        if "region" in profile and not _any_set("AWS_REGION", "AWS_DEFAULT_REGION"):
            arguments["config"]["region"] = profile["region"]
        if endpoint and not _any_set("AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
            arguments["config"]["endpoint"] = endpoint
            arguments["client_options"]["allow_http"] = endpoint.startswith("http://")
    return arguments


def _read_aws_keys() -> Any:
    """botocore would keep the first that it read, and a run outlasts keys that a tool renews."""
    from botocore.session import Session
    from obstore.auth.boto3 import Boto3CredentialProvider

    return Boto3CredentialProvider(Session(), ttl=_AWS_LIFE)()


def _google() -> Arguments:
    if _any_set("GOOGLE_SKIP_SIGNATURE", *(f"GOOGLE_{key}" for key in _GOOGLE_KEYS)):
        return {}
    home = _path("CLOUDSDK_CONFIG", "~/.config/gcloud")
    file = _path("GOOGLE_APPLICATION_CREDENTIALS", f"{home}/application_default_credentials.json")
    if not os.path.isfile(file):
        is_signed_in = os.path.isdir(f"{home}/legacy_credentials") and shutil.which("gcloud")
        if is_signed_in and not _any_set("GOOGLE_APPLICATION_CREDENTIALS"):
            return {"credential_provider": _ask_gcloud}
        return {}
    with suppress(ValueError, AttributeError), open(file, "rb") as opened:
        if json.load(opened).get("type") in _GOOGLE_KINDS_IN_OBSTORE:
            return {"config": {"application_credentials": file}}
    with _needing("google-auth[requests]", file):
        import google.auth
        from obstore.auth.google import GoogleCredentialProvider

        try:
            found, _ = google.auth.default(["https://www.googleapis.com/auth/cloud-platform"])
        except google.auth.exceptions.GoogleAuthError as error:
            raise ValueError(f"no Google credentials: {error}") from error
        return {"credential_provider": GoogleCredentialProvider(found)}
    return {}


def _ask_gcloud() -> dict[str, Any]:
    command = ["gcloud", "auth", "print-access-token"]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        raise ValueError(f"gcloud gave no token: {done.stderr}")
    return {"token": done.stdout.strip(), "expires_at": datetime.now(UTC) + _GCLOUD_LIFE}


def _azure() -> Arguments:
    config: dict[str, Any] = {}
    if _any_set("AZURE_STORAGE_ACCOUNT") and not _any_set("AZURE_STORAGE_ACCOUNT_NAME"):
        config["account_name"] = os.environ["AZURE_STORAGE_ACCOUNT"]  # az's spelling
    if _any_set("AZURE_STORAGE_KEY") and not _any_set("AZURE_STORAGE_ACCOUNT_KEY"):
        config["account_key"] = os.environ["AZURE_STORAGE_KEY"]
    names = [name for name in os.environ if name.startswith("AZURE_")]
    if not any(word in name for name in names for word in _AZURE_WORDS) and shutil.which("az"):
        profile = os.path.join(_path("AZURE_CONFIG_DIR", "~/.azure"), "azureProfile.json")
        with suppress(OSError, ValueError, AttributeError), open(profile, "rb") as file:
            config["use_azure_cli"] = bool(json.load(file).get("subscriptions"))
    return {"config": config}


@contextmanager
def _needing(package: str, sign_in: str, *, matters: bool = True) -> Iterator[None]:
    try:
        yield
    except ImportError:
        if matters:
            log.warning("%s is ignored, since that takes: pip install '%s'", sign_in, package)


def _path(variable: str, default: str) -> str:
    return os.path.expanduser(os.environ.get(variable) or default)


def _any_set(*variables: str) -> bool:
    return any(map(os.environ.get, variables))
