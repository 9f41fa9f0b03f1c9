#!/usr/bin/env python3
"""Measures queries over a local zipped CSV, against a baseline of `unzip` followed by DuckDB.

    pip install duckdb
    cargo build --release --features query
    benches/query.py target/release/s3unpack

The input is generated, and every result is compared with DuckDB's. `unzip` writes to a RAM disk if /dev/shm exists.
"""

import argparse
import csv
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

Command = Sequence[str | Path]

QUERIES = {
    "filter and group": """select city, category, count(*) as n, sum(quantity * unit_price) as revenue from orders
        where ordered_at >= '2025-03-01' and status <> 'returned' group by 1, 2 order by 1, 2""",
    "every column": """select count(*) as n, max(order_id) as a, max(ordered_at) as b, max(shipped_on) as c,
        count(distinct customer) as d, max(city) as e, max(category) as f, max(product) as g, max(quantity) as h,
        sum(unit_price) as i, max(latitude) as j, bool_or(is_gift) as k, max(status) as l, max(note) as m
        from orders""",
}
DUCKDB_SCRIPT = """
import duckdb, sys
duckdb.sql("create view orders as from 'orders.csv'")
duckdb.sql(sys.argv[1]).write_csv("result.csv")
"""
# The input is generated in a separate process, because a child process inherits its parent's peak RSS.
GENERATE_INPUT_SCRIPT = "import sys, tables; print(*tables.generate_input(int(sys.argv[1])), sep='\\n')"


@dataclass
class QueryMeasurement:
    wall_s: float
    cpu_s: float
    peak_mib: float
    result_rows: list[list[str]]


def measure_commands(commands: Sequence[Command]) -> QueryMeasurement:
    """Runs `commands` in sequence in an empty directory, and reads the result.csv that they write there."""
    with tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None) as directory:
        cpu_s = 0.0
        max_rss = 0
        start_time = time.perf_counter()
        for command in commands:
            _, status, usage = os.wait4(subprocess.Popen(command, cwd=directory).pid, 0)
            if status != 0:
                sys.exit(f"{command[0]} exited with code {os.waitstatus_to_exitcode(status)}")
            cpu_s += usage.ru_utime + usage.ru_stime
            max_rss = max(max_rss, usage.ru_maxrss)
        wall_s = time.perf_counter() - start_time
        result_rows = list(csv.reader(Path(directory, "result.csv").read_text(encoding="utf-8").splitlines()))
    # ru_maxrss is in bytes on macOS and in KiB on Linux.
    peak_mib = max_rss / (1 << 20 if sys.platform == "darwin" else 1 << 10)
    return QueryMeasurement(wall_s, cpu_s, peak_mib, result_rows)


def is_cell_equal(actual: str, expected: str) -> bool:
    """Compares numbers to within half a cent, because DuckDB sums the prices as doubles."""
    try:
        return abs(float(actual) - float(expected)) < 0.005
    except ValueError:
        return actual == expected


def verify_result(query_name: str, actual_rows: list[list[str]], expected_rows: list[list[str]]) -> None:
    """Exits unless `actual_rows` has a header and at least one row, and equals `expected_rows`."""
    row_pairs = zip(actual_rows, expected_rows, strict=True)
    cell_pairs = [pair for actual, expected in row_pairs for pair in zip(actual, expected, strict=True)]
    if len(actual_rows) < 2 or not all(is_cell_equal(*pair) for pair in cell_pairs):
        sys.exit(f"{query_name}: expected DuckDB's result {expected_rows}, got {actual_rows}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary", type=Path, help="a release build with the feature `query`")
    parser.add_argument("--megabytes", type=int, default=600, help="the size of the CSV")
    parser.add_argument("--runs", type=int, default=3, help="the number of runs, of which the median is reported")
    args = parser.parse_args()

    generate_command = [sys.executable, "-c", GENERATE_INPUT_SCRIPT, str(args.megabytes)]
    generator_output = subprocess.check_output(generate_command, cwd=Path(__file__).parent, text=True)
    csv_path, zip_path = map(Path, generator_output.splitlines()[-2:])
    table_lines = []
    for name, sql in QUERIES.items():
        query_command = [args.binary.resolve(), "query", "--from", f"orders={zip_path}", "--output", "result.csv", sql]
        baseline_commands: list[Command] = [["unzip", "-q", zip_path], [sys.executable, "-c", DUCKDB_SCRIPT, sql]]
        s3unpack_runs = []
        baseline_runs = []
        for _ in range(args.runs):
            s3unpack_runs.append(measure_commands([query_command]))
            baseline_runs.append(measure_commands(baseline_commands))
            verify_result(name, s3unpack_runs[-1].result_rows, baseline_runs[-1].result_rows)
        baseline_wall_s = statistics.median(run.wall_s for run in baseline_runs)
        for tool, runs in [("s3unpack", s3unpack_runs), ("unzip, DuckDB", baseline_runs)]:
            wall_s = statistics.median(run.wall_s for run in runs)
            cpu_s = statistics.median(run.cpu_s for run in runs)
            peak_mib = max(run.peak_mib for run in runs)
            speedup = baseline_wall_s / wall_s
            table_lines.append(f"| {name} | {tool} | {wall_s:.2f} | {cpu_s:.2f} | {peak_mib:.0f} | {speedup:.1f}x |")
    print(f"{csv_path.stat().st_size / 1e6:.0f} MB of CSV in a zip of {zip_path.stat().st_size / 1e6:.0f} MB\n")
    print("| Query | Tool | Wall s | CPU s | Peak MiB | Speedup |\n|---|---|--:|--:|--:|--:|", *table_lines, sep="\n")


if __name__ == "__main__":
    main()
