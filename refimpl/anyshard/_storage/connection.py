"""obstore's clients for one bucket, with their credentials, region, time-outs and retries."""

from __future__ import annotations

import os
from contextlib import suppress
from datetime import timedelta
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

from obstore.store import AzureStore, GCSStore, S3Store, from_url

from anyshard._errors import Code, Error
from anyshard._storage.credentials import Arguments, sign_in
from anyshard._storage.store import BoundUrl

if TYPE_CHECKING:
    from obstore.store import ObjectStore, RetryConfig

_SCHEMES = {S3Store: "s3", GCSStore: "gs", AzureStore: "az"}
_PREFIXES = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}
# Given any client option, obstore no longer takes the others from the environment.
_CLIENT_OPTIONS = """allow_http allow_invalid_certificates connect_timeout default_content_type
    http1_only http2_keep_alive_interval http2_keep_alive_timeout http2_keep_alive_while_idle
    http2_only pool_idle_timeout pool_max_idle_per_host proxy_url proxy_ca_certificate
    proxy_excludes randomize_addresses read_timeout timeout user_agent""".split()  # noqa: SIM905
_TIME_OUTS = {"timeout": "10m", "read_timeout": "30s"}
# obstore counts the sending of a body as silence, and the parts of all threads share one link.
_UPLOAD_TIME_OUTS = {"timeout": "10m"}
# No signal is handled inside obstore, so CloudStore does the waiting where it can.
_NO_RETRIES: RetryConfig = {"max_retries": 0}
_UPLOAD_RETRIES = 40  # Five minutes of refusals. The time limit has to outlast one time-out.


class Connection:
    """`client` is for all requests but those that send much, which go by `uploader`."""

    client: ObjectStore
    uploader: ObjectStore

    def __init__(self, bucket: str, arguments: Arguments, retries: RetryConfig) -> None:
        self._bucket = bucket
        self._arguments = arguments
        self._config: dict[str, Any] = dict(arguments.get("config") or {})
        self.retries: RetryConfig = arguments.get("retry_config") or retries
        self._connect()

    @property
    def server(self) -> str:
        """What tells apart two buckets of one name."""
        scheme = self._bucket.partition(":")[0]
        key, *variables = {
            "s3": ("endpoint", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
            "gs": ("base_url", "GOOGLE_BASE_URL"),
            "az": ("account_name", "AZURE_STORAGE_ACCOUNT_NAME"),
        }[scheme]
        found = filter(None, [self._config.get(key), *map(os.environ.get, variables)])
        return str(next(found, "")).rstrip("/")

    def follow_region(self) -> bool:
        """Move to the region that S3 says the bucket is in, and say whether it named one."""
        from urllib.error import HTTPError
        from urllib.request import Request, urlopen

        server = self.server or "https://s3.amazonaws.com"
        region = None
        with suppress(OSError, ValueError):
            try:
                request = Request(self._bucket.replace("s3:/", server), method="HEAD")
                reply = urlopen(request, timeout=30)
            except HTTPError as refusal:  # It names the region all the same.
                reply = refusal
            with reply:
                region = reply.headers["x-amz-bucket-region"]
        if region:
            self._config["region"] = region
            self._connect()
        return bool(region)

    def _connect(self) -> None:
        prefix = _PREFIXES[self._bucket.partition(":")[0]]
        options = {
            name: value
            for name in _CLIENT_OPTIONS
            if (value := os.environ.get(prefix + name.upper()))
        } | (self._arguments.get("client_options") or {})
        provider = self._arguments.get("credential_provider")
        connect: Any = partial(
            from_url, self._bucket, config=self._config, credential_provider=provider
        )
        patient = self._arguments.get("retry_config") or self.retries | {
            "max_retries": min(self.retries["max_retries"], _UPLOAD_RETRIES),
            "retry_timeout": timedelta(minutes=12),
        }
        self.client = connect(client_options=_TIME_OUTS | options, retry_config=_NO_RETRIES)
        self.uploader = connect(client_options=_UPLOAD_TIME_OUTS | options, retry_config=patient)


def connect(bucket: str, own: Any, retries: RetryConfig) -> Connection:
    """Shared, with its sockets and credentials, while the environment is the same."""
    prefixes = (*_PREFIXES.values(), "CLOUDSDK_", "HOME")
    settings = tuple(item for item in os.environ.items() if item[0].startswith(prefixes))
    return _connection(bucket, _Same(own), _Same(retries), settings)


def url_of(own: Any) -> BoundUrl:
    """The place that a caller's own obstore store stands for."""
    scheme = next((name for kind, name in _SCHEMES.items() if isinstance(own, kind)), None)
    if scheme is None:
        cause = f"a store must be an S3Store, a GCSStore or an AzureStore, not {own!r}"
        raise Error(Code.INVALID_ARGUMENT, cause)
    bucket = own.config.get("bucket") or own.config.get("container_name")
    return BoundUrl.of(f"{scheme}://{bucket}/{own.prefix or ''}", own)


class _Same:
    """Lets what cannot be hashed be a key, by its identity."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


@lru_cache(maxsize=16)
def _connection(bucket: str, own: _Same, retries: _Same, _settings: object) -> Connection:
    if own.value is None:
        return Connection(bucket, sign_in(bucket.partition(":")[0]), retries.value)
    # Made again without its prefix, since a delta's base lies outside that.
    names = ("config", "client_options", "retry_config", "credential_provider")
    arguments = {name: getattr(own.value, name) for name in names}
    arguments["config"] = {
        key: value
        for key, value in arguments["config"].items()
        if key not in ("bucket", "container_name")
    }
    return Connection(bucket, arguments, retries.value)
