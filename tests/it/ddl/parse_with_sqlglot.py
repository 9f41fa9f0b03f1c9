"""Parses each TABLE.DIALECT file in a directory with sqlglot, and tests each pipe's PATTERN on sample paths."""

import re
import sys
from pathlib import Path

import sqlglot
from sqlglot import exp

# sqlglot has no grammar for these statements, and returns them as unparsed commands.
UNPARSED_STATEMENTS = ("MSCK REPAIR", "CREATE PIPE", "ALTER PIPE")
INCLUDED_PATHS = ["a.{}", "x/y=1/_a.{}.gz", "/_s3unpac/a.{}", "_s3unpack2/a.{}", "x_s3unpack/a.{}", "_s3unpack.{}"]
EXCLUDED_PATHS = ["_s3unpack/a.{}", "x/_s3unpack/m/a.{}", "x/._a.{}", "a.{}.metadata", "a.txt"]


def check_ddl(sql: str, dialect: str) -> None:
    for statement in sqlglot.parse(sql, read=dialect):
        assert statement is not None
        if isinstance(statement, exp.Command):
            assert statement.sql(comments=False).startswith(UNPARSED_STATEMENTS), statement
    if dialect == "snowflake":
        [copy_statement] = re.findall(r"^COPY INTO .*?\);$", sql, re.DOTALL | re.MULTILINE)
        assert isinstance(sqlglot.parse_one(copy_statement, read=dialect), exp.Copy)
        [(pattern, suffix)] = re.findall(r"^PATTERN = '(.*?\[\.\]\((\w+)\).*)'$", copy_statement, re.MULTILINE)
        matched_paths = [path for path in INCLUDED_PATHS + EXCLUDED_PATHS if re.fullmatch(pattern, path.format(suffix))]
        assert matched_paths == INCLUDED_PATHS


if __name__ == "__main__":
    files = list(Path(sys.argv[1]).iterdir())
    for file in files:
        check_ddl(file.read_text(), file.suffix[1:])
    print(len(files), "files parsed")
