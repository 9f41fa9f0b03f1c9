"""Starts the S3 simulator, and measures commands that run against it.

A measured command gets dummy credentials and the simulator's endpoint, and inherits only PATH and HOME, so it cannot
reach AWS. A measurement is returned only if the command wrote exactly the expected objects.
"""

import json
import os
import subprocess
import tempfile
import time
import urllib.parse
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

PROJECT_DIRECTORY = Path(__file__).resolve().parents[2]
TARGET_DIRECTORY = Path(os.environ.get("CARGO_TARGET_DIR", PROJECT_DIRECTORY / "target")).resolve()
GNU_TIME = "/usr/bin/time"
TIMEOUT_S = 3600

# The simulator's network settings, by the name that --network accepts. An omitted setting is unlimited.
EC2_NETWORK = {"read_ms": 25, "write_ms": 40, "connection_mb_s": 85, "writes_per_s": 3500}
NETWORK_PROFILES = {"ec2": EC2_NETWORK, "lambda": EC2_NETWORK | {"link_mb_s": 75}, "instant": {}}

# The size and the CRC-32 of each object, by key.
ObjectDigests = dict[str, list[int]]


@dataclass
class Measurement:
    """The resource usage of one script. `cpu_s` is the sum over its processes, and `peak_mib` is the maximum."""

    wall_s: float
    cpu_s: float
    peak_mib: float
    requests: float
    read_mb: float
    sent_mb: float


class VerificationError(Exception):
    """A run failed, or its outputs differ from the expected ones."""


def build_simulator() -> Path:
    """Builds the s3sim package, without the rest of the workspace, and returns the path of its binary."""
    subprocess.run(["cargo", "build", "--quiet", "--release", "--package", "s3sim"], cwd=PROJECT_DIRECTORY, check=True)
    return TARGET_DIRECTORY / "release/s3sim"


class Testbed:
    """A running simulator, with inputs in `s3://src/in/` and outputs in `s3://sink/out/`.

    For large objects, the bucket `sink` stores only the size and the CRC-32.
    """

    def __init__(self, simulator_path: Path) -> None:
        self.process = subprocess.Popen([simulator_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        assert self.process.stdout
        self.endpoint_url = self.process.stdout.readline().strip()
        self.http_client = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        self.environment = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ} | {
            "AWS_ENDPOINT_URL": self.endpoint_url,
            "S3_ENDPOINT_URL": self.endpoint_url,
            "AWS_ACCESS_KEY_ID": "local",
            "AWS_SECRET_ACCESS_KEY": "local",
            "AWS_REGION": "us-east-1",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()

    def call_control_api(self, action: str, **parameters: object) -> dict[str, Any]:
        url = f"{self.endpoint_url}/_sim/{action}?{urllib.parse.urlencode(parameters)}"
        with self.http_client.open(url) as response:
            return json.load(response)

    def set_network_profile(self, profile_name: str) -> None:
        """Applies `NETWORK_PROFILES[profile_name]`, and resets the request and byte counters."""
        self.call_control_api("link", **NETWORK_PROFILES[profile_name])

    def clear_bucket(self, bucket: str) -> None:
        self.call_control_api("clear", bucket=bucket)

    def list_objects(self, bucket: str) -> ObjectDigests:
        return self.call_control_api("objects", bucket=bucket)

    def upload_input(self, path: Path) -> None:
        request = urllib.request.Request(f"{self.endpoint_url}/src/in/{path.name}", path.read_bytes(), method="PUT")
        self.http_client.open(request).close()

    def measure_script(self, script: str, profile_name: str, expected_outputs: ObjectDigests) -> Measurement:
        """Runs the bash `script` in an empty directory on a RAM disk, and verifies every object that it wrote."""
        self.clear_bucket("sink")
        self.set_network_profile(profile_name)
        with tempfile.NamedTemporaryFile("r") as usage_file, tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
            # A direct child would inherit this process's peak RSS, so GNU time, which is small, starts the script.
            time_command = [GNU_TIME, "-q", "-f", "%U %S %M", "-o", usage_file.name]
            timeout_command = ["timeout", "-k", "5", str(TIMEOUT_S)]
            command = [*time_command, *timeout_command, "bash", "-e", "-o", "pipefail", "-c", script]
            start_time = time.perf_counter()
            result = subprocess.run(command, env=self.environment, cwd=directory, input=b"", capture_output=True)
            wall_s = time.perf_counter() - start_time
            user_s, system_s, peak_kib = map(float, usage_file.read().split())
        if result.returncode:
            raise VerificationError(f"the script exited with code {result.returncode}: {result.stderr[-200:]!r}")
        counters = self.call_control_api("meters")
        self.verify_outputs(expected_outputs)
        return Measurement(
            wall_s=wall_s,
            cpu_s=user_s + system_s,
            peak_mib=peak_kib / 1024,
            requests=counters["requests"],
            read_mb=counters["bytes_out"] / 1e6,
            sent_mb=counters["bytes_in"] / 1e6,
        )

    def verify_outputs(self, expected: ObjectDigests) -> None:
        """Raises VerificationError unless the objects in `s3://sink/out/`, apart from state, equal `expected`."""
        objects = self.list_objects("sink").items()
        actual = {key.removeprefix("out/"): digest for key, digest in objects if not key.startswith("out/_s3unpack/")}
        keys_by_error = {
            "missing": expected.keys() - actual.keys(),
            "unexpected": actual.keys() - expected.keys(),
            "incorrect": {key for key in expected.keys() & actual.keys() if expected[key] != actual[key]},
        }
        errors = [
            f"{len(keys)} {error} objects, such as {min(keys)!r}" for error, keys in keys_by_error.items() if keys
        ]
        if errors:
            raise VerificationError("; ".join(errors))
