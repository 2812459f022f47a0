"""Objects under `s3://`. Credentials and the endpoint come from boto3's own configuration."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, BinaryIO, cast

from babylon_rl.errors import SourceError, UnavailableError


def is_url(location: str) -> bool:
    """Tell whether a location is in a bucket."""
    return location.startswith("s3://")


def list_objects(url: str) -> Iterator[tuple[str, str, int]]:
    """Yield the URL, ETag and size of the object at `url`, or of each in that folder."""
    bucket, _, key = url.removeprefix("s3://").partition("/")
    folder = key.rstrip("/") + "/" if key else ""
    with _explained(url):
        paginator = _client(os.getpid()).get_paginator("list_objects_v2")
        for page in paginator.paginate(Bucket=bucket, Prefix=key):
            for item in page.get("Contents", []):
                if item["Key"] == key or item["Key"].startswith(folder):
                    yield f"s3://{bucket}/{item['Key']}", item["ETag"], item["Size"]


def open_object(url: str) -> BinaryIO:
    """Open an object for reading as a stream."""
    bucket, _, key = url.removeprefix("s3://").partition("/")
    with _explained(url, one_object=True):
        body = _client(os.getpid()).get_object(Bucket=bucket, Key=key)["Body"]
    return cast(BinaryIO, _Download(url, body))


@contextmanager
def client_for(url: str) -> Iterator[Any]:
    """Yield the S3 client, and raise its errors as ours, naming this URL."""
    with _explained(url):
        yield _client(os.getpid())


class _Download(io.RawIOBase):
    """A connection that drops is the service's fault, and must not pass for a broken file."""

    def __init__(self, url: str, body: Any) -> None:
        self.url, self.body = url, body

    def read(self, size: int = -1) -> bytes:
        with _explained(self.url):
            return cast(bytes, self.body.read(size if size >= 0 else None))

    def close(self) -> None:
        self.body.close()


@cache
def _client(_process: int) -> Any:
    """One for each process, since a forked worker must not share its parent's connections."""
    import boto3
    from botocore.config import Config

    config = Config(
        connect_timeout=10,
        retries={"mode": "standard"},
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    return boto3.Session().client("s3", config=config)


@contextmanager
def _explained(url: str, *, one_object: bool = False) -> Iterator[None]:
    from boto3.exceptions import Boto3Error, RetriesExceededError
    from botocore import exceptions

    try:
        yield
    except (exceptions.BotoCoreError, exceptions.ClientError, Boto3Error, ValueError) as error:
        cause = error.__context__ if isinstance(error, Boto3Error) else error
        reply = cause.response if isinstance(cause, exceptions.ClientError) else {}
        status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        if one_object and status in (403, 404):
            raise OSError(str(error)) from error
        network = (
            exceptions.ConnectionError,
            exceptions.HTTPClientError,
            exceptions.IncompleteReadError,
            RetriesExceededError,
        )
        problem = f"Cannot use {url}: {str(error).splitlines()[0]}."
        is_slow = status in (408, 429) or reply.get("Error", {}).get("Code") == "RequestTimeout"
        if is_slow or status >= 500 or isinstance(error, network):
            raise UnavailableError(f"{problem} Try again, or check AWS_ENDPOINT_URL.") from error
        raise SourceError(
            f"{problem} Check the bucket's name, AWS_ENDPOINT_URL and the AWS credentials."
        ) from error
