#!/usr/bin/env python3
"""Measures each feature against its baseline tool, on a small and a large input, and compares their local outputs.

Local cases run on a RAM disk, and S3 cases on the simulator's ec2 network profile. Requires the baselines of run.py,
and bsdtar, pigz, zip, unzip, 7zz, xz, zstd and lz4. The `tls` case also requires minio and openssl.
"""

import argparse
import contextlib
import os
import shutil
import socket
import statistics
import subprocess
import tempfile
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from baselines import RCLONE, S5CMD
from testbed import TARGET_DIRECTORY, Testbed, build_simulator
from workloads import MemberGenerator

INPUT_SIZES = {"small": 100_000, "large": 200_000_000}

# The command that builds each input from `one.csv`, the four files in `few/`, or the files in `many/`.
INPUT_COMMANDS = {
    "many.zip": "cd many; zip -qr ../many.zip .",
    "few.zip": "cd few; zip -qr ../few.zip .",
    "many.tar": "bsdtar -cf many.tar -C many .",
    "many.tar.gz": "bsdtar -cf - -C many . | pigz > many.tar.gz",
    "one.csv.gz": "pigz -k one.csv",
    "one.csv.xz": "xz -k -1 -T0 one.csv",
    "one.csv.zst": "zstd -qk one.csv",
    "one.csv.lz4": "lz4 -q one.csv one.csv.lz4",
    "few.7z": "cd few; 7zz a -bso0 -bsp0 -mx=1 ../few.7z .",
    "deflate64.zip": "cd few; 7zz a -bso0 -bsp0 -mm=Deflate64 -mx=1 ../deflate64.zip .",
    "aes.zip": "cd few; 7zz a -bso0 -bsp0 -mx=1 -mem=AES256 -psecret ../aes.zip .",
    "zipcrypto.zip": "cd few; zip -qr -1 -P secret ../zipcrypto.zip .",
}


@dataclass
class FeatureCase:
    """The equivalent bash scripts of s3unpack and of a baseline. The files that they write under `out/` are compared.

    The scripts can use $BIN (s3unpack), $IN (the local input), $S3 (the input's S3 URL) and $DEST (an S3 prefix).
    """

    input_name: str
    s3unpack_script: str
    baseline_name: str
    baseline_script: str


@dataclass
class ScriptTiming:
    wall_s: float
    cpu_s: float


EXPAND_LOCAL = "$BIN expand $IN out"
EXPAND_ENCRYPTED = f"S3UNPACK_PASSWORD=secret {EXPAND_LOCAL}"
EXPAND_S3 = "$BIN expand $S3 $DEST"
EXTRACT_7Z = "7zz x -bso0 -bsp0 -psecret -oout $IN"
DOWNLOAD_ZIP = f"{S5CMD} cp -c 16 -p 8 $S3 a.zip"
UPLOAD_OUTPUTS = f"{S5CMD} cp -c 16 -p 8 tmp/ $DEST"
INCLUDE_PATTERN = "'d7/*'"

FEATURE_CASES = {
    "zip-many": FeatureCase("many.zip", EXPAND_LOCAL, "ripunzip", "ripunzip -q unzip-file -d out $IN"),
    "zip-few": FeatureCase("few.zip", EXPAND_LOCAL, "ripunzip", "ripunzip -q unzip-file -d out $IN"),
    "tar": FeatureCase("many.tar", EXPAND_LOCAL, "bsdtar", "bsdtar -xf $IN -C out"),
    "tar.gz": FeatureCase("many.tar.gz", EXPAND_LOCAL, "igzip, bsdtar", "igzip -dc $IN | bsdtar -xf - -C out"),
    "gz": FeatureCase("one.csv.gz", EXPAND_LOCAL, "igzip", "igzip -dc $IN > out/one.csv"),
    "xz": FeatureCase("one.csv.xz", EXPAND_LOCAL, "xz -T0", "xz -dc -T0 $IN > out/one.csv"),
    "zstd": FeatureCase("one.csv.zst", EXPAND_LOCAL, "zstd", "zstd -qd $IN -o out/one.csv"),
    "lz4": FeatureCase("one.csv.lz4", EXPAND_LOCAL, "lz4", "lz4 -qd $IN out/one.csv"),
    "7z": FeatureCase("few.7z", EXPAND_LOCAL, "7zz", EXTRACT_7Z),
    "deflate64": FeatureCase("deflate64.zip", EXPAND_LOCAL, "7zz", EXTRACT_7Z),
    "aes": FeatureCase("aes.zip", EXPAND_ENCRYPTED, "7zz", EXTRACT_7Z),
    "zipcrypto": FeatureCase("zipcrypto.zip", EXPAND_ENCRYPTED, "7zz", EXTRACT_7Z),
    "verify": FeatureCase("few.zip", "$BIN verify $IN", "7zz t", "7zz t -bso0 -bsp0 $IN"),
    "ls-s3": FeatureCase("many.zip", "$BIN ls $S3", "rclone archive list", f"{RCLONE} archive list :s3:${{S3#s3://}}"),
    "cat-s3": FeatureCase(
        "one.csv.gz",
        "$BIN cat $S3 > out/one.csv",
        "s5cmd, igzip",
        f"{S5CMD} cat -c 16 -p 8 $S3 | igzip -dc > out/one.csv",
    ),
    "filter-s3": FeatureCase(
        "many.zip",
        f"{EXPAND_S3} --include {INCLUDE_PATTERN}",
        "s5cmd, unzip",
        f"{DOWNLOAD_ZIP}; unzip -q a.zip {INCLUDE_PATTERN} -d tmp; {UPLOAD_OUTPUTS}",
    ),
    "rerun-s3": FeatureCase("many.zip", EXPAND_S3, "s3-unspool", "s3-unspool unzip -q --concurrency 256 $S3 $DEST"),
    "tls": FeatureCase(
        "few.zip",
        EXPAND_S3,
        "s5cmd, ripunzip",
        f"{DOWNLOAD_ZIP}; ripunzip -q unzip-file -d tmp a.zip; {UPLOAD_OUTPUTS}",
    ),
}


def run_script(script: str, directory: Path, environment: dict[str, str]) -> ScriptTiming:
    """Runs the bash `script` in `directory`, and exits if it fails."""
    command = ["bash", "-e", "-o", "pipefail", "-c", script]
    times_before = os.times()
    start_time = time.perf_counter()
    result = subprocess.run(command, cwd=directory, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    wall_s = time.perf_counter() - start_time
    times_after = os.times()
    if result.returncode:
        raise SystemExit(f"{script!r} exited with code {result.returncode}: {result.stderr[-300:]!r}")
    user_s = times_after.children_user - times_before.children_user
    system_s = times_after.children_system - times_before.children_system
    return ScriptTiming(wall_s, user_s + system_s)


def build_input(input_name: str, total_size: int, seed: int, cache_directory: Path) -> Path:
    """Returns the path of `input_name`, which expands to `total_size` bytes, and builds it if it is not cached."""
    if not cache_directory.exists():
        generator = MemberGenerator(seed, 1.0)
        file_count = max(10, total_size // 20_000)
        file_sizes = {"one.csv": total_size}
        file_sizes |= {f"few/{index}.csv": total_size // 4 for index in range(4)}
        file_sizes |= {f"many/d{index % 100}/{index}.csv": total_size // file_count for index in range(file_count)}
        for path, size in file_sizes.items():
            (cache_directory / path).parent.mkdir(parents=True, exist_ok=True)
            (cache_directory / path).write_bytes(generator.generate_text(size))
    if not (cache_directory / input_name).exists():
        run_script(INPUT_COMMANDS[input_name], cache_directory, dict(os.environ))
    return cache_directory / input_name


def compute_checksums(directory: Path) -> dict[Path, int]:
    """Returns the CRC-32 of each file under `directory`, apart from s3unpack's state."""
    paths = (path for path in directory.rglob("*") if path.is_file() and "_s3unpack" not in path.parts)
    return {path.relative_to(directory): zlib.crc32(path.read_bytes()) for path in paths}


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def start_minio_with_tls(base_environment: dict[str, str], input_path: Path) -> Iterator[dict[str, str]]:
    """Runs MinIO with a self-signed certificate and `input_path` at $S3, and yields the environment for its clients."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        address = f"127.0.0.1:{find_free_port()}"
        environment = base_environment | {
            "AWS_ACCESS_KEY_ID": "local-key",
            "AWS_SECRET_ACCESS_KEY": "local-key",
            "AWS_CA_BUNDLE": f"{directory}/public.crt",
            "AWS_ENDPOINT_URL": f"https://{address}",
            "S3_ENDPOINT_URL": f"https://{address}",
            "MINIO_ROOT_USER": "local-key",
            "MINIO_ROOT_PASSWORD": "local-key",
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
        }
        create_certificate = (
            "openssl req -x509 -newkey rsa:2048 -nodes -keyout private.key -out public.crt -subj /CN=minio"
            " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
        )
        run_script(create_certificate, Path(directory), environment)
        command = ["minio", "server", "--quiet", "--certs-dir", directory, "--address", address, f"{directory}/data"]
        with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as server:
            try:
                # The first request is retried until the server has started.
                create_source_bucket = f"for _ in $(seq 50); do {S5CMD} mb s3://src && break; sleep 0.2; done"
                setup_script = f"{create_source_bucket}; {S5CMD} mb s3://sink; {S5CMD} cp {input_path} $S3"
                run_script(setup_script, Path(directory), environment)
                yield environment
            finally:
                server.kill()


def compute_median(timings: list[ScriptTiming]) -> ScriptTiming:
    wall_s = statistics.median(timing.wall_s for timing in timings)
    return ScriptTiming(wall_s, statistics.median(timing.cpu_s for timing in timings))


def measure_case(
    case_name: str, input_path: Path, simulator_path: Path, args: argparse.Namespace
) -> list[ScriptTiming]:
    """Returns the median timing of s3unpack, followed by that of the baseline."""
    case = FEATURE_CASES[case_name]
    timings_by_tool: list[list[ScriptTiming]] = [[], []]
    with Testbed(simulator_path) as testbed, contextlib.ExitStack() as exit_stack:
        environment = testbed.environment | {
            "BIN": str(args.bin.resolve()),
            "IN": str(input_path),
            "S3": f"s3://src/in/{input_path.name}",
        }
        if case_name == "tls":
            environment = exit_stack.enter_context(start_minio_with_tls(environment, input_path))
        elif "$S3" in case.s3unpack_script:
            testbed.upload_input(input_path)
            testbed.set_network_profile("ec2")
        # Round 0 is not counted. It warms the caches, and writes the outputs that the `rerun-s3` case requires.
        for round_index in range(args.rounds + 1):
            checksums_by_tool = []
            for tool_index, script in enumerate((case.s3unpack_script, case.baseline_script)):
                dest_url = f"s3://sink/{tool_index}-{0 if case_name == 'rerun-s3' else round_index}/"
                with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
                    output_directory = Path(directory, "out")
                    output_directory.mkdir()
                    timing = run_script(script, Path(directory), environment | {"DEST": dest_url})
                    if round_index == 0:
                        checksums_by_tool.append(compute_checksums(output_directory))
                    else:
                        timings_by_tool[tool_index].append(timing)
            if round_index == 0 and checksums_by_tool[0] != checksums_by_tool[1]:
                raise SystemExit(
                    f"{case_name}: expected {case.baseline_name}'s output checksums {checksums_by_tool[1]!s:.300}, "
                    f"got {checksums_by_tool[0]!s:.300}"
                )
    return [compute_median(timings) for timings in timings_by_tool]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(FEATURE_CASES), metavar="CASE", help=", ".join(FEATURE_CASES))
    parser.add_argument("--bin", type=Path, default=TARGET_DIRECTORY / "release/s3unpack", help="the binary to measure")
    parser.add_argument("--rounds", type=int, default=3, help="the number of runs of each tool (default: 3)")
    parser.add_argument("--seed", type=int, default=1, help="the seed for generating the inputs")
    parser.add_argument("--data", type=Path, default=TARGET_DIRECTORY / "bench-data", help="the input cache")
    args = parser.parse_args()
    simulator_path = build_simulator()

    print(f"{'':18}{'wall s':>8}{'cpu s':>7}  {'baseline':20}{'wall s':>8}{'cpu s':>7}{'speedup':>9}")
    for case_name in args.cases:
        case = FEATURE_CASES[case_name]
        required_program = "minio" if case_name == "tls" else case.baseline_script.split()[0]
        if not shutil.which(required_program):
            print(f"{case_name:18}{required_program} is not installed")
            continue
        for size_name, total_size in INPUT_SIZES.items():
            cache_directory = args.data.resolve() / f"features-{size_name}-{args.seed}"
            input_path = build_input(case.input_name, total_size, args.seed, cache_directory)
            s3unpack, baseline = measure_case(case_name, input_path, simulator_path, args)
            print(
                f"{case_name + ' ' + size_name:18}{s3unpack.wall_s:8.3f}{s3unpack.cpu_s:7.2f}  {case.baseline_name:20}"
                f"{baseline.wall_s:8.3f}{baseline.cpu_s:7.2f}{baseline.wall_s / s3unpack.wall_s:8.2f}x",
                flush=True,
            )


if __name__ == "__main__":
    main()
