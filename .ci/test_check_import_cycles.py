"""Tests of check_import_cycles.py. Run them with `python3 -m unittest discover .ci`."""

import tempfile
import unittest
from pathlib import Path

from check_import_cycles import build_dependency_graph, find_cycles


def find_cycle_modules(**sources: str) -> list[list[str]]:
    """Writes a crate with one `NAME.rs` per keyword argument, and returns the sorted file stems of each cycle."""
    with tempfile.TemporaryDirectory() as directory:
        for name, source in sources.items():
            Path(directory, f"{name}.rs").write_text(source)
        cycles = find_cycles(build_dependency_graph(Path(directory, "lib.rs")))
    return [sorted(file.stem for file in cycle) for cycle in cycles]


class ImportCycleTest(unittest.TestCase):
    def test_parent_and_child_that_use_each_other_are_a_cycle(self) -> None:
        cycles = find_cycle_modules(lib="mod a; struct Root(a::A);", a="use super::Root; pub struct A;")
        self.assertEqual(cycles, [["a", "lib"]])

    def test_reexport_resolves_to_defining_file(self) -> None:
        for reexports in (
            "pub use a::A; pub(crate) use self::b::{Other as B};",
            "pub use a::*; pub use b::Other as B;",
        ):
            cycles = find_cycle_modules(
                lib=f"mod a; mod b; {reexports}", a="use crate::B; pub struct A;", b="pub struct Other(crate::A);"
            )
            self.assertEqual(cycles, [["a", "b"]])

    def test_imported_module_and_glob_resolve_to_used_item(self) -> None:
        cycles = find_cycle_modules(
            lib="mod a; mod b;",
            a="use crate::b::{self}; pub fn f() { b::g() }",
            b="use super::a::*; pub fn g() { f() }",
        )
        self.assertEqual(cycles, [["a", "b"]])

    def test_mod_and_pub_use_declarations_are_not_dependencies(self) -> None:
        cycles = find_cycle_modules(lib="mod a; pub use a::A; pub struct Root;", a="pub struct A(crate::Root);")
        self.assertEqual(cycles, [])

    def test_test_modules_comments_and_literals_are_ignored(self) -> None:
        cycles = find_cycle_modules(
            lib="mod a; mod b; #[cfg(test)] mod absent;",
            a="pub struct A(crate::b::B);",
            b="""
            /// [`crate::a::A`]
            pub struct B;
            const LITERALS: (char, &'static str, &str) = ('"', "crate::a::A", r#"" crate::a::A"#);
            #[cfg(test)]
            mod tests { use crate::a::A; }
            """,
        )
        self.assertEqual(cycles, [])
