#!/usr/bin/env python3
"""Measures the conversion of a zipped CSV to Parquet and to gzip on the S3 simulator, against Python baselines.

    pip install awswrangler duckdb polars
    cargo build --release --features tables
    benches/tables.py target/release/s3unpack

Every output is downloaded and verified. DuckDB and Polars read the extracted CSV from a RAM disk.
"""

import argparse
import gzip
import shlex
import statistics
import sys
import tempfile
import zipfile
import zlib
from importlib import import_module
from pathlib import Path

from end_to_end.testbed import TARGET_DIRECTORY, ObjectDigests, Testbed, VerificationError, build_simulator

BYTES_PER_ROW = 117.7

# Orders with typical columns: IDs, timestamps, codes, decimals, coordinates, nulls, and text that requires quoting.
ORDERS_SQL = """
select
    1000000 + i as order_id,
    timestamp '2025-01-01' + to_seconds(i * 6 + (hash(i, 1) % 6)::bigint) as ordered_at,
    date '2025-01-03' + (i // 14400 + (hash(i, 2) % 5)::bigint)::int as shipped_on,
    'C' || lpad((hash(i, 3) % 200000)::varchar, 7, '0') as customer,
    ['Berlin', 'Chicago', 'Lagos', 'Lyon', 'Mumbai', 'Osaka', 'São Paulo', 'Sydney'][1 + (hash(i, 4) % 8)::int] as city,
    ['Garden', 'Kitchen', 'Office supplies', 'Sports', 'Tools', 'Toys'][1 + (product % 6)::int] as category,
    ['Blue', 'Compact', 'Deluxe', 'Large', 'Steel'][1 + (product % 5)::int] || ' item ' || product as product,
    1 + hash(i, 6) % 9 as quantity,
    ((99 + hash(product) % 20000) / 100)::decimal(9, 2) as unit_price,
    round(30 + (hash(hash(i, 3) % 200000) % 2000000) / 100000, 5) as latitude,
    hash(i, 8) % 10 = 0 as is_gift,
    ['delivered', 'delivered', 'delivered', 'shipped', 'returned'][1 + (hash(i, 9) % 5)::int] as status,
    ['Leave at the door, please', 'Marked "fragile"', 'Call first'][1 + (hash(i, 10) % 12)::int] as note
from (select range as i, hash(range, 5) % 3000 as product from range(?))
"""

# Aggregates that must be equal for the CSV and for a Parquet file that was converted from it.
SUMMARY_SQL = """
select count(*), sum(order_id), sum(quantity), sum(round(unit_price * 100)::bigint), count(note), sum(length(note)),
    max(ordered_at::timestamp), count(distinct customer)
from {}
"""

# Each baseline is a Python program that starts with DOWNLOAD_SCRIPT.
DOWNLOAD_SCRIPT = """
import boto3, io, zipfile
s3 = boto3.client("s3")
archive = io.BytesIO()
s3.download_fileobj("src", "in/{zip}", archive)
archive = zipfile.ZipFile(archive)
"""
UPLOAD_SCRIPT = '\ns3.upload_file("orders.parquet", "lake", "orders.parquet")'
BASELINE_SCRIPTS = {
    "awswrangler + pandas": """import awswrangler, pandas
awswrangler.s3.to_parquet(pandas.read_csv(archive.open("orders.csv")), "s3://lake/orders.parquet")""",
    "unzip, DuckDB": """import duckdb
archive.extractall()
duckdb.sql("copy (from 'orders.csv') to 'orders.parquet'")"""
    + UPLOAD_SCRIPT,
    "unzip, Polars": """import polars
archive.extractall()
polars.scan_csv("orders.csv", try_parse_dates=True).sink_parquet("orders.parquet", compression="snappy")"""
    + UPLOAD_SCRIPT,
}


def execute_sql(query: str, *parameters: object) -> object:
    connection = import_module("duckdb").connect().execute("set enable_progress_bar = false")
    return connection.execute(query, parameters).fetchall()


def compute_summary(table_path: Path) -> object:
    return execute_sql(SUMMARY_SQL.format(f"'{table_path}'"))


def generate_input(megabytes: int) -> tuple[Path, Path]:
    """Returns the paths of a CSV of about `megabytes` and of its zip, and generates them if they are not cached."""
    csv_path = TARGET_DIRECTORY / f"bench/orders-{megabytes}.csv"
    zip_path = csv_path.with_suffix(".zip")
    if not zip_path.exists():
        csv_path.parent.mkdir(parents=True, exist_ok=True)
        execute_sql(f"copy ({ORDERS_SQL}) to '{csv_path}'", int(megabytes * 1e6 / BYTES_PER_ROW))
        partial_path = csv_path.with_suffix(".part")
        with zipfile.ZipFile(partial_path, "w", zipfile.ZIP_DEFLATED) as writer:
            writer.write(csv_path, "orders.csv")
        partial_path.rename(zip_path)
    return csv_path, zip_path


class ConversionTestbed(Testbed):
    """A testbed whose output goes to the bucket `lake`, which unlike `sink` stores the content of large objects."""

    def __init__(self, simulator_path: Path, csv_path: Path) -> None:
        super().__init__(simulator_path)
        self.csv_path = csv_path
        self.expected_summary = compute_summary(csv_path)

    def verify_outputs(self, expected: ObjectDigests) -> None:
        """Verifies that `lake` has one output, with the CSV's data, and clears the bucket. Ignores `expected`."""
        self.set_network_profile("instant")
        keys = [key for key in self.list_objects("lake") if not key.startswith("_s3unpack/")]
        if len(keys) != 1:
            raise VerificationError(f"expected one output, got {keys}")
        [key] = keys
        with self.http_client.open(f"{self.endpoint_url}/lake/{key}") as response:
            body = response.read()
        self.clear_bucket("lake")
        if key.endswith(".parquet"):
            with tempfile.NamedTemporaryFile(suffix=".parquet") as parquet_file:
                Path(parquet_file.name).write_bytes(body)
                actual_summary = compute_summary(Path(parquet_file.name))
            if actual_summary != self.expected_summary:
                raise VerificationError(f"{key}: expected summary {self.expected_summary}, got {actual_summary}")
        else:
            actual_data = gzip.decompress(body) if key.endswith(".gz") else body
            expected_data = self.csv_path.read_bytes()
            if actual_data != expected_data:
                raise VerificationError(
                    f"{key}: expected {len(expected_data)} bytes with CRC-32 {zlib.crc32(expected_data):08x} "
                    f"as in {self.csv_path}, got {len(actual_data)} bytes with CRC-32 {zlib.crc32(actual_data):08x}"
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary", type=Path, help="a release build with the feature `tables`")
    parser.add_argument("--megabytes", type=int, default=600, help="the size of the CSV")
    parser.add_argument("--runs", type=int, default=3, help="the number of runs, of which the median is reported")
    parser.add_argument("--simulator", type=Path, help="the s3sim binary (default: build it)")
    parser.add_argument("--only", default="", help="run only the cases whose name contains this text")
    args = parser.parse_args()

    csv_path, zip_path = generate_input(args.megabytes)
    expand_command = f"{shlex.quote(str(args.binary.resolve()))} expand s3://src/in/{zip_path.name} s3://lake/"
    # Each case is a name, a network profile and a bash script.
    cases = [("s3unpack --to parquet", "ec2", f"{expand_command} --to parquet")]
    for name, python_code in BASELINE_SCRIPTS.items():
        command = [sys.executable, "-c", DOWNLOAD_SCRIPT.format(zip=zip_path.name) + python_code]
        cases.append((name, "ec2", shlex.join(command)))
    cases += [("s3unpack", "lambda", expand_command), ("s3unpack --to gzip", "lambda", f"{expand_command} --to gzip")]

    print(f"{csv_path.stat().st_size / 1e6:.0f} MB of CSV in a zip of {zip_path.stat().st_size / 1e6:.0f} MB\n")
    print("| Tool | Network | Wall s | CPU s | Peak MiB | Written MB |\n|---|---|--:|--:|--:|--:|")
    with ConversionTestbed(args.simulator or build_simulator(), csv_path) as testbed:
        testbed.upload_input(zip_path)
        for name, network, script in cases:
            if args.only not in name:
                continue
            runs = [testbed.measure_script(script, network, {}) for _ in range(args.runs)]
            wall_s = statistics.median(run.wall_s for run in runs)
            cpu_s = statistics.median(run.cpu_s for run in runs)
            peak_mib = max(run.peak_mib for run in runs)
            sent_mb = runs[0].sent_mb
            print(f"| {name} | {network} | {wall_s:.2f} | {cpu_s:.2f} | {peak_mib:.0f} | {sent_mb:.0f} |", flush=True)


if __name__ == "__main__":
    main()
