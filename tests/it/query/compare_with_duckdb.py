"""Runs the same SQL on s3unpack and on DuckDB, over the same rows in each format, and compares every cell."""

import csv
import datetime
import io
import json
import math
import random
import subprocess
import sys
import tempfile
import zipfile
from decimal import Decimal
from pathlib import Path
from typing import Any

import duckdb
import fastavro
import pyarrow
import pyarrow.parquet

QUERIES = [
    "SELECT * FROM t",
    "SELECT id, city FROM t WHERE qty > 90 AND note IS NULL",
    "SELECT count(*), count(qty), count(DISTINCT city), min(sold), max(note) FROM t",
    "SELECT city, sum(price), avg(price), sum(qty) / count(*), median(ratio) FROM t GROUP BY 1 ORDER BY 1",
    "SELECT date_trunc('month', sold) AS m, sum(price * qty) FROM t WHERE sold >= '2006-03-01' GROUP BY 1 ORDER BY 1",
    "SELECT id, price * 1.1, ratio * 1.1 FROM t WHERE price IN (70.07, 19.99, 333.33) OR price BETWEEN 8.12 AND 8.62",
    "SELECT qty, id FROM t ORDER BY qty DESC, id LIMIT 50",
    "SELECT id, sum(qty) OVER (PARTITION BY city ORDER BY id), rank() OVER (ORDER BY qty) FROM t ORDER BY id LIMIT 99",
    "SELECT a.city, count(*) FROM t a JOIN t b ON a.id = b.qty + 1 GROUP BY 1 ORDER BY 1",
    "WITH top AS (SELECT max(price) AS p FROM t) SELECT id FROM t WHERE price > (SELECT p - 5 FROM top) ORDER BY id",
    "SELECT upper(city), length(note), qty % 7, round(ratio * 100, 1), coalesce(qty, -1) FROM t WHERE id < 200",
    "SELECT CASE WHEN paid THEN 'y' ELSE 'n' END, stddev(ratio) FROM t WHERE city LIKE '%o%' GROUP BY 1 ORDER BY 1",
    "SELECT city FROM t WHERE qty = 1 UNION SELECT note FROM t WHERE id < 9 ORDER BY 1",
]
AVRO_TYPES = {
    "id": "long",
    "city": "string",
    "qty": ["null", "int"],
    "price": {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2},
    "ratio": "double",
    "sold": {"type": "int", "logicalType": "date"},
    "paid": "boolean",
    "note": ["null", "string"],
}


def generate_rows() -> list[dict[str, Any]]:
    rng = random.Random(8)
    return [
        {
            "id": row_id,
            "city": rng.choice(["Oslo", "São Paulo", "東京", "St. John's", "Rome, NY"]),
            "qty": rng.choice([None, *range(100)]),
            "price": Decimal(rng.randrange(100_000)).scaleb(-2),
            "ratio": rng.randrange(10**7) / 10**7 + 0.001,
            "sold": datetime.date(2006, 1, 1) + datetime.timedelta(rng.randrange(365)),
            "paid": rng.random() < 0.5,
            "note": rng.choice([None, 'said "no"', "two\nlines", "back\\slash"]),
        }
        for row_id in range(25_000)
    ]


def write_source_files(directory: Path) -> None:
    rows = generate_rows()
    with (directory / "t.csv").open("w", newline="", encoding="utf-8") as csv_file:
        writer = csv.DictWriter(csv_file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    json_rows = [{**row, "price": float(row["price"]), "sold": str(row["sold"])} for row in rows]
    (directory / "t.json").write_text(json.dumps(json_rows))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), directory / "t.parquet", row_group_size=4000)
    fields = [{"name": name, "type": avro_type} for name, avro_type in AVRO_TYPES.items()]
    with (directory / "t.avro").open("wb") as avro_file:
        fastavro.writer(avro_file, {"type": "record", "name": "sale", "fields": fields}, rows, codec="deflate")
    (directory / "truncated.avro").write_bytes((directory / "t.avro").read_bytes()[:-100])
    with zipfile.ZipFile(directory / "t.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name in ["t.csv", "t.avro"]:
            archive.write(directory / name, name)


def is_same_value(actual: str, expected: object) -> bool:
    """Compares a CSV field from s3unpack with a typed value from DuckDB."""
    if expected is None:
        return actual == ""
    if isinstance(expected, bool):
        return actual == str(expected).lower()
    if isinstance(expected, float):
        return math.isclose(float(actual), expected, rel_tol=1e-11)
    if isinstance(expected, int | Decimal):
        return Decimal(actual) == expected
    return actual == str(expected)


def run_query(binary: str, source: Path, sql: str) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run([binary, "query", "--from", f"t={source}", sql], capture_output=True, check=False)


def compare_query(binary: str, source: Path, sql: str) -> None:
    """Compares s3unpack's result on `source` with DuckDB's result on its table `t`."""
    process = run_query(binary, source, sql)
    assert process.returncode == 0, (source, sql, process.stderr)
    actual_rows = list(csv.reader(io.StringIO(process.stdout.decode(), newline="")))[1:]
    expected_rows = duckdb.execute(sql).fetchall()
    assert len(actual_rows) == len(expected_rows) > 0, (source, sql, len(actual_rows), len(expected_rows))
    for actual_row, expected_row in zip(actual_rows, expected_rows, strict=True):
        for actual, expected in zip(actual_row, expected_row, strict=True):
            assert is_same_value(actual, expected), (source, sql, actual_row, expected_row)


def main(binary: str, directory: Path) -> None:
    write_source_files(directory)
    # DuckDB needs an extension to read Avro, so it reads the same rows from Parquet.
    duckdb_files = {"t.zip!*.csv": "t.csv", "t.json": "t.json", "t.parquet": "t.parquet", "t.zip!*.avro": "t.parquet"}
    for source, duckdb_file in duckdb_files.items():
        duckdb.sql(f"CREATE OR REPLACE TABLE t AS FROM '{directory / duckdb_file}'")
        for sql in QUERIES:
            compare_query(binary, directory / source, sql)
    process = run_query(binary, directory / "truncated.avro", "SELECT count(*) FROM t")
    assert process.returncode == 1, process
    assert process.stdout == b"", process
    print(len(duckdb_files) * len(QUERIES), "results are equal")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(sys.argv[1], Path(temporary_directory))
