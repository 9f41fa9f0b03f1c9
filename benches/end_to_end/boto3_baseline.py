"""The baseline that Glue and Lambda users typically write: boto3 with the standard library's decoders.

Usage: boto3_baseline.py INPUT_FORMAT SOURCE_KEY THREAD_COUNT

With one thread it is the typical script, which reads entire objects into memory. With more threads it downloads in
parallel and uploads from a thread pool.
"""

import bz2
import gzip
import io
import sys
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import boto3
from botocore.config import Config

MULTIPART_THRESHOLD = 8 << 20

input_format = sys.argv[1]
source_key = sys.argv[2]
thread_count = int(sys.argv[3])
# The objects of a prefix are small, so they are parallelized across objects and not within each.
use_single_requests = thread_count == 1 or input_format == "prefix"
s3 = boto3.client("s3", config=Config(max_pool_connections=128, s3={"payload_signing_enabled": False}))


def download_object(key: str) -> io.BytesIO:
    if use_single_requests:
        return io.BytesIO(s3.get_object(Bucket="src", Key=key)["Body"].read())
    buffer = io.BytesIO()
    s3.download_fileobj("src", key, buffer)
    buffer.seek(0)
    return buffer


def upload_bytes(name: str, data: bytes) -> None:
    if thread_count > 1 and len(data) > MULTIPART_THRESHOLD:
        s3.upload_fileobj(io.BytesIO(data), "sink", "out/" + name)
    else:
        s3.put_object(Bucket="sink", Key="out/" + name, Body=data)


def upload_zip_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> None:
    if member.file_size > MULTIPART_THRESHOLD:
        s3.upload_fileobj(archive.open(member), "sink", "out/" + member.filename)
    else:
        upload_bytes(member.filename, archive.read(member))


def expand_stream(key: str) -> None:
    name, suffix = key.removeprefix("in/").rsplit(".", 1)
    stream: Any = gzip.open(download_object(key)) if suffix == "gz" else bz2.open(download_object(key))
    if use_single_requests:
        upload_bytes(name, stream.read())
    else:
        # boto3 seeks to the end of a seekable stream to get its size, which would decode the stream twice.
        stream.seekable = lambda: False
        s3.upload_fileobj(stream, "sink", "out/" + name)


with ThreadPoolExecutor(thread_count) as pool:
    if input_format == "zip":
        archive = zipfile.ZipFile(download_object(source_key))
        futures = [pool.submit(upload_zip_member, archive, entry) for entry in archive.infolist() if not entry.is_dir()]
    elif input_format in ("tar", "tgz"):
        tar = tarfile.open(fileobj=download_object(source_key))
        futures = [
            pool.submit(upload_bytes, entry.name, file.read()) for entry in tar if (file := tar.extractfile(entry))
        ]
    else:
        pages = s3.get_paginator("list_objects_v2").paginate(Bucket="src", Prefix=source_key)
        futures = [pool.submit(expand_stream, entry["Key"]) for page in pages for entry in page["Contents"]]
    for future in futures:
        future.result()
