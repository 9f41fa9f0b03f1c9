#!/usr/bin/env python3
"""Measures one archive through the CLI, the Lambda function and the SQS worker, against the S3 simulator.

The function and the worker are restarted for each run, and are timed from the delivery of the event to its response or
deletion. The function's memory size sets only its memory budget: it can use all of this machine's cores.
"""

import argparse
import json
import queue
import re
import statistics
import subprocess
import threading
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from testbed import NETWORK_PROFILES, TARGET_DIRECTORY, TIMEOUT_S, Testbed, VerificationError, build_simulator
from workloads import STANDARD_WORKLOADS, Workload, load_workload

DEST_URL = "s3://sink/out/"
FUNCTION_ARN = "arn:aws:lambda:us-east-1:123456789012:function:s3unpack"
LAMBDA_MEMORY_SIZES_MB = (128, 1769)


class MockEventServer(ThreadingHTTPServer):
    """A mock of both the Lambda Runtime API and an SQS queue, which delivers one event."""

    def __init__(self, event: str) -> None:
        super().__init__(("127.0.0.1", 0), EventRequestHandler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.pending_events = [event]
        self.delivery_time = 0.0
        # The time and the API action of each request that ends the handling of the event.
        self.completions: queue.Queue[tuple[float, str]] = queue.Queue()
        self.shutdown_requested = threading.Event()

    def take_event(self) -> str | None:
        """Returns the event on the first call. Later calls block until shutdown, like a long poll, and return None."""
        if not self.pending_events:
            self.shutdown_requested.wait()
            return None
        self.delivery_time = time.perf_counter()
        return self.pending_events.pop()


class EventRequestHandler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True
    server: MockEventServer

    def log_message(self, *_: object) -> None:
        pass

    def send_body(self, body: str, headers: dict[str, object] | None = None) -> None:
        self.send_response(200)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body.encode())

    def do_GET(self) -> None:
        """Handles the Runtime API's request for the next invocation."""
        if event := self.server.take_event():
            deadline_ms = int(time.time() + 900) * 1000
            headers = {"Aws-Request-Id": "1", "Deadline-Ms": deadline_ms, "Invoked-Function-Arn": FUNCTION_ARN}
            self.send_body(event, {f"Lambda-Runtime-{name}": value for name, value in headers.items()})

    def do_POST(self) -> None:
        """Handles the SQS actions, and the Runtime API's response and error requests."""
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        action = self.headers.get("X-Amz-Target", self.path)
        if action.endswith("ReceiveMessage"):
            if event := self.server.take_event():
                self.send_body(json.dumps({"Messages": [{"MessageId": "1", "ReceiptHandle": "1", "Body": event}]}))
            return
        self.send_body("{}")
        if not action.endswith("ChangeMessageVisibility"):
            self.server.completions.put((time.perf_counter(), action))


def build_s3_notification(testbed: Testbed, key: str) -> str:
    request = urllib.request.Request(f"{testbed.endpoint_url}/src/{key}", method="HEAD")
    with testbed.http_client.open(request) as response:
        size = int(response.headers["Content-Length"])
        etag = response.headers["ETag"].strip('"')
    s3_entity = {"bucket": {"name": "src"}, "object": {"key": key, "size": size, "eTag": etag}}
    return json.dumps({"Records": [{"eventSource": "aws:s3", "eventName": "ObjectCreated:Put", "s3": s3_entity}]})


def measure_event(testbed: Testbed, workload: Workload, memory_mb: int | None, args: argparse.Namespace) -> list[float]:
    """Delivers one event to a function with `memory_mb`, or to the worker if `memory_mb` is None.

    Returns the wall time in seconds, the peak RSS in MiB, and the milliseconds from process start to the first poll.
    """
    testbed.clear_bucket("sink")
    with MockEventServer(build_s3_notification(testbed, workload.source_key)) as server:
        testbed.set_network_profile(args.network)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        server_url = f"http://{server.address}"
        environment = testbed.environment | {"S3UNPACK_SOURCE_PREFIX": "in/", "S3UNPACK_KEY_TEMPLATE": "{path}"}
        if memory_mb:
            command = [args.lambda_bin]
            environment |= {
                "AWS_LAMBDA_RUNTIME_API": server.address,
                "AWS_LAMBDA_FUNCTION_NAME": "s3unpack",
                "AWS_LAMBDA_FUNCTION_VERSION": "$LATEST",
                "AWS_LAMBDA_FUNCTION_MEMORY_SIZE": str(memory_mb),
                "S3UNPACK_DEST": DEST_URL,
            }
        else:
            command = [args.bin, "worker", "--queue", f"{server_url}/123456789012/events", DEST_URL]
            environment |= {"AWS_ENDPOINT_URL_SQS": server_url}
        start_time = time.perf_counter()
        process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            deadline = start_time + TIMEOUT_S
            while server.completions.empty() and process.poll() is None and time.perf_counter() < deadline:
                time.sleep(0.1)
            if server.completions.empty():
                raise VerificationError(
                    f"{command[0]} did not complete the event within {TIMEOUT_S} s (exit code {process.poll()})"
                )
            [peak_kib] = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
        finally:
            process.kill()
            process.wait()
            server.shutdown_requested.set()
            server.shutdown()
    completion_time, action = server.completions.get()
    if not action.endswith(("/response", "DeleteMessage")):
        raise VerificationError(f"{command[0]} sent {action}, expected an invocation response or DeleteMessage")
    testbed.verify_outputs(workload.expected_outputs)
    return [completion_time - server.delivery_time, int(peak_kib) / 1024, (server.delivery_time - start_time) * 1000]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    default_workloads = ["zip-tiny", "zip-large", "gz", "tar-gz"]
    parser.add_argument("workloads", nargs="*", default=default_workloads, help=", ".join(STANDARD_WORKLOADS))
    parser.add_argument("--bin", type=Path, default=TARGET_DIRECTORY / "release/s3unpack")
    parser.add_argument("--lambda-bin", type=Path, default=TARGET_DIRECTORY / "release/s3unpack-lambda")
    parser.add_argument("--network", choices=NETWORK_PROFILES, default="ec2")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--data", type=Path, default=TARGET_DIRECTORY / "bench-data", help="the input cache")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    simulator_path = build_simulator()
    memory_by_interface = {"worker": None} | {f"Lambda {size} MB": size for size in LAMBDA_MEMORY_SIZES_MB}
    for name in args.workloads:
        workload = load_workload(name, args.seed, 1.0, args.data)
        samples_by_interface: dict[str, list[list[float]]] = {key: [] for key in ["CLI", *memory_by_interface]}
        with Testbed(simulator_path) as testbed:
            testbed.upload_input(workload.input_paths[0])
            for _ in range(args.rounds):
                script = f"{args.bin.resolve()} expand s3://src/{workload.source_key} {DEST_URL}"
                measurement = testbed.measure_script(script, args.network, workload.expected_outputs)
                samples_by_interface["CLI"].append([measurement.wall_s, measurement.peak_mib])
                for interface, memory_mb in memory_by_interface.items():
                    samples_by_interface[interface].append(measure_event(testbed, workload, memory_mb, args))
        print(f"\n{name + ' on ' + args.network:22}{'wall s':>8}{'peak MiB':>10}{'start ms':>10}")
        for interface, samples in samples_by_interface.items():
            wall_s, *other_medians = map(statistics.median, zip(*samples, strict=True))
            print(f"  {interface:20}{wall_s:8.3f}" + "".join(f"{value:10.0f}" for value in other_medians), flush=True)


if __name__ == "__main__":
    main()
