"""Checks Parquet conversion on the files of vega_datasets.

The `upload` step stores the files as one zip. The `compare` step reads each Parquet output with pyarrow and DuckDB, and
compares every cell with the same library's reading of the source file.
"""

import datetime
import decimal
import io
import json
import os
import sys
import zipfile
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

duckdb = import_module("duckdb")
csv = import_module("pyarrow.csv")
fs = import_module("pyarrow.fs")
parquet = import_module("pyarrow.parquet")

DATE_FORMATS = ["%Y-%m-%d", "%Y/%m/%d", "%Y/%m/%d %H:%M", "%Y/%m/%d %H:%M:%S", "%b %d %Y"]

Row = dict[str, Any]


def list_source_files() -> list[Path]:
    package = find_spec("vega_datasets")
    assert package and package.origin
    return sorted((Path(package.origin).parent / "_data").iterdir())


def parse_datetime(text: str, date_format: str) -> datetime.datetime | None:
    try:
        return datetime.datetime.strptime(text, date_format)
    except ValueError:
        return None


def is_same_value(actual: object, expected: object) -> bool:
    """Compares `actual` with `expected`, ignoring differences in date parsing and between decimals and doubles."""
    if isinstance(actual, datetime.date) and isinstance(expected, str):
        actual_datetime = datetime.datetime.fromisoformat(str(actual))
        return any(parse_datetime(expected, date_format) == actual_datetime for date_format in DATE_FORMATS)
    if isinstance(actual, decimal.Decimal):
        return actual == decimal.Decimal(str(expected))
    return bool(actual == expected)


def assert_rows_equal(label: str, actual_rows: list[Row], expected_rows: list[Row]) -> None:
    assert expected_rows, label
    for row_index, (actual_row, expected_row) in enumerate(zip(actual_rows, expected_rows, strict=True)):
        for column in actual_row.keys() | expected_row.keys():
            actual = actual_row[column]
            expected = expected_row.get(column)
            assert is_same_value(actual, expected), (label, row_index, column, actual, expected)


def read_with_duckdb(path: str | Path) -> list[Row]:
    result = duckdb.sql(f"from '{path}'")
    return [dict(zip(result.columns, row, strict=True)) for row in result.fetchall()]


def upload_archive(endpoint: str, bucket_path: str) -> None:
    s3 = fs.S3FileSystem(endpoint_override=endpoint, region="us-east-1")
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for source in list_source_files():
            archive.write(source, source.name)
    with s3.open_output_stream(f"{bucket_path}vega.zip") as upload:
        upload.write(buffer.getvalue())


def compare_outputs(endpoint: str, bucket_path: str) -> None:
    s3 = fs.S3FileSystem(endpoint_override=endpoint, region="us-east-1")
    for source in list_source_files():
        output_path = f"{bucket_path}out/{source.stem}.parquet"
        if source.suffix == ".csv":
            expected_rows = csv.read_csv(source, convert_options=csv.ConvertOptions(null_values=[""])).to_pylist()
        else:
            # pyarrow cannot read a JSON array.
            expected_rows = json.loads(source.read_text())
        actual_rows = parquet.read_table(output_path, filesystem=s3).to_pylist()
        assert_rows_equal(f"pyarrow, {source.name}", actual_rows, expected_rows)
        # DuckDB would have to download an extension to read from S3.
        with NamedTemporaryFile(suffix=".parquet") as local_copy:
            Path(local_copy.name).write_bytes(s3.open_input_file(output_path).read())
            assert_rows_equal(f"DuckDB, {source.name}", read_with_duckdb(local_copy.name), read_with_duckdb(source))
        print(source.name, len(expected_rows))


def main(step: str, bucket_url: str) -> None:
    run_step = {"upload": upload_archive, "compare": compare_outputs}[step]
    run_step(os.environ["AWS_ENDPOINT_URL"], bucket_url.removeprefix("s3://"))


if __name__ == "__main__":
    main(*sys.argv[1:])
