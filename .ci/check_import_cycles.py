#!/usr/bin/env python3
"""Fails if the Rust files of a crate depend on each other in a cycle.

File A depends on file B if A names an item that B defines. Paths are resolved through `crate`, `super`, `self`, child
modules, imports and re-exports. `mod` and `pub use` declarations are not dependencies themselves, and `#[cfg(test)]`
modules are ignored. The analysis is lexical, so it does not see method calls or paths that macros generate.

Usage: check_import_cycles.py [CRATE_ROOT...]

The default crate roots are every lib.rs, main.rs and src/bin/*.rs in the repository.
"""

import re
import subprocess
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

RustPath = tuple[str, ...]
# For each file, its dependencies, each with one path that causes the dependency.
DependencyGraph = dict[Path, dict[Path, RustPath]]

# Comments and literals are matched so that their content is not tokenized. Nested block comments are not supported.
TOKEN_PATTERN = re.compile(
    r"""
    (?P<comment> //[^\n]* | /\*.*?\*/ )
    | [bc]?r(?P<hashes>\#*)".*?"(?P=hashes)
    | [bc]?"(?:\\.|[^"\\])*"
    | b?'(?:\\.[^']*|[^'\\])'
    | '?\w+ | :: | \.\. | \S
    """,
    re.VERBOSE | re.DOTALL,
)
ITEM_KEYWORDS = {"const", "enum", "fn", "static", "struct", "trait", "type", "union"}
CFG_TEST_TOKENS = ["#", "[", "cfg", "(", "test", ")", "]"]


@dataclass(eq=False)
class RustModule:
    """A module, which is either a file or an inline `mod` block in `file`."""

    file: Path
    # The directory that contains the files of the child modules.
    directory: Path
    parent: "RustModule | None" = None
    children: dict[str, "RustModule"] = field(default_factory=dict)
    item_names: set[str] = field(default_factory=set)
    imports: dict[str, RustPath] = field(default_factory=dict)
    glob_imports: list[RustPath] = field(default_factory=list)
    references: set[RustPath] = field(default_factory=set)

    def walk_modules(self) -> Iterator["RustModule"]:
        yield self
        for child in self.children.values():
            yield from child.walk_modules()


@dataclass(frozen=True)
class ResolvedPath:
    """The module that a path names or, if `is_item`, the module that defines the item that it names."""

    module: RustModule
    is_item: bool


def tokenize_file(file: Path) -> deque[str]:
    return deque(match[0] for match in TOKEN_PATTERN.finditer(file.read_text()) if not match["comment"])


def consume_token(tokens: deque[str], expected: str) -> bool:
    """Removes the next token if it equals `expected`, and returns whether it did."""
    is_match = bool(tokens) and tokens[0] == expected
    if is_match:
        tokens.popleft()
    return is_match


def consume_group(tokens: deque[str], opening: str, closing: str) -> list[str]:
    """Removes and returns the tokens from an `opening` delimiter to the matching `closing` one, inclusive."""
    group = [tokens.popleft()]
    depth = 1
    while depth:
        group.append(tokens.popleft())
        depth += (group[-1] == opening) - (group[-1] == closing)
    return group


def parse_use_tree(tokens: deque[str], prefix: RustPath) -> Iterator[tuple[str, RustPath]]:
    """Yields the local name and the path of each import in a `use` tree. The name of a glob import is `*`."""
    consume_token(tokens, "::")
    if consume_token(tokens, "{"):
        while not consume_token(tokens, "}"):
            yield from parse_use_tree(tokens, prefix)
            consume_token(tokens, ",")
        return
    segment = tokens.popleft()
    path = prefix if prefix and segment in ("self", "*") else (*prefix, segment)
    if tokens[0] == "::":
        yield from parse_use_tree(tokens, path)
    elif consume_token(tokens, "as"):
        yield tokens.popleft(), path
    else:
        yield "*" if segment == "*" else path[-1], path


def parse_use_declaration(module: RustModule, tokens: deque[str], is_reexport: bool) -> None:
    for name, path in parse_use_tree(tokens, ()):
        if name == "*":
            module.glob_imports.append(path)
        else:
            module.imports[name] = path
        if not is_reexport:
            module.references.add(path)


def parse_mod_declaration(parent: RustModule, tokens: deque[str], attributes: list[list[str]]) -> None:
    name = tokens.popleft()
    body = consume_group(tokens, "{", "}")[1:-1] if tokens[0] == "{" else None
    if CFG_TEST_TOKENS in attributes:
        return
    path_attribute = next((attribute[4].strip('"') for attribute in attributes if attribute[2] == "path"), None)
    directory = parent.file.parent / path_attribute if path_attribute else parent.directory / name
    if body is not None:
        parent.children[name] = parse_module(RustModule(parent.file, directory, parent), deque(body))
        return
    if path_attribute:
        # On a file module, `#[path]` names the file, and the files of its children are in the same directory.
        file = directory
        directory = file.parent
    else:
        file = directory / "mod.rs" if (directory / "mod.rs").exists() else directory.with_suffix(".rs")
    parent.children[name] = parse_module(RustModule(file, directory, parent), tokenize_file(file))


def parse_module(module: RustModule, tokens: deque[str]) -> RustModule:
    """Records the children, items, imports and references that `tokens` declare in `module`, and returns `module`."""
    attributes: list[list[str]] = []
    previous_token = ""
    brace_depth = 0
    while tokens:
        token = tokens.popleft()
        if token == "#" and tokens[0] == "[":
            attributes.append([token, *consume_group(tokens, "[", "]")])
            continue
        if token == "pub":
            if tokens[0] == "(" and tokens[1] in ("crate", "super", "self", "in"):
                consume_group(tokens, "(", ")")
            previous_token = token
            continue
        if token == "mod":
            parse_mod_declaration(module, tokens, attributes)
        elif token == "use" and tokens[0] != "<":  # `use<..>` is a capture list, not an import.
            parse_use_declaration(module, tokens, is_reexport=previous_token == "pub")
        elif token in ITEM_KEYWORDS and brace_depth == 0:
            module.item_names.add(tokens[0])
        elif token.isidentifier() and previous_token not in (".", "::", "fn"):
            path = [token]
            while len(tokens) > 1 and tokens[0] == "::" and tokens[1].isidentifier():
                tokens.popleft()
                path.append(tokens.popleft())
            module.references.add(tuple(path))
        brace_depth += (token == "{") - (token == "}")
        attributes = []
        previous_token = token
    return module


def resolve_name(
    module: RustModule, name: str, is_last_segment: bool, active_lookups: frozenset[tuple[RustModule, str]]
) -> ResolvedPath | None:
    """Looks up `name` in `module`. `active_lookups` has the lookups in progress, which stops infinite recursion."""
    # A module and a function can have the same name. Only the last segment of a path can be the function.
    if name in module.children and not is_last_segment:
        return ResolvedPath(module.children[name], is_item=False)
    if name in module.item_names:
        return ResolvedPath(module, is_item=True)
    if (module, name) in active_lookups:
        return None
    active_lookups |= {(module, name)}
    if name in module.imports:
        return resolve_path(module, module.imports[name], active_lookups)
    if name in module.children:
        return ResolvedPath(module.children[name], is_item=False)
    for glob_path in module.glob_imports:
        source = resolve_path(module, glob_path, active_lookups)
        if source and not source.is_item:
            if resolution := resolve_name(source.module, name, is_last_segment, active_lookups):
                return resolution
    return None


def resolve_path(
    module: RustModule, path: RustPath, active_lookups: frozenset[tuple[RustModule, str]] = frozenset()
) -> ResolvedPath | None:
    """Resolves `path` in the scope of `module`. Returns None for a local variable or an item of another crate."""
    for index, segment in enumerate(path):
        if segment == "crate":
            while module.parent:
                module = module.parent
        elif segment == "super" and module.parent:
            module = module.parent
        elif segment != "self":
            resolution = resolve_name(module, segment, index == len(path) - 1, active_lookups)
            if resolution is None or resolution.is_item:
                return resolution
            module = resolution.module
    return ResolvedPath(module, is_item=False)


def build_dependency_graph(crate_root: Path) -> DependencyGraph:
    graph: DependencyGraph = {}
    for module in parse_module(RustModule(crate_root, crate_root.parent), tokenize_file(crate_root)).walk_modules():
        dependencies = graph.setdefault(module.file, {})
        for path in sorted(module.references):
            resolution = resolve_path(module, path)
            if resolution and resolution.is_item and resolution.module.file != module.file:
                dependencies.setdefault(resolution.module.file, path)
    return graph


def find_shortest_cycle(graph: DependencyGraph, start_file: Path) -> list[Path] | None:
    """Returns the files of a shortest cycle through `start_file`, which is the first element."""
    visited_files = {start_file}
    queue = deque([[start_file]])
    while queue:
        chain = queue.popleft()
        for dependency in graph[chain[-1]]:
            if dependency == start_file:
                return chain
            if dependency not in visited_files:
                visited_files.add(dependency)
                queue.append([*chain, dependency])
    return None


def find_cycles(graph: DependencyGraph) -> list[list[Path]]:
    """Returns distinct cycles that together contain every file that is part of any cycle."""
    cycles = (find_shortest_cycle(graph, file) for file in sorted(graph))
    return list({frozenset(cycle): cycle for cycle in cycles if cycle}.values())


def list_crate_roots() -> list[Path]:
    patterns = [":(top,glob)**/lib.rs", ":(top,glob)**/main.rs", ":(top,glob)**/src/bin/*.rs"]
    command = ["git", "ls-files", "--cached", "--others", "--exclude-standard", *patterns]
    return [path for line in subprocess.check_output(command, text=True).splitlines() if (path := Path(line)).exists()]


def main() -> int:
    cycle_count = 0
    for crate_root in [Path(argument) for argument in sys.argv[1:]] or list_crate_roots():
        graph = build_dependency_graph(crate_root)
        for cycle in find_cycles(graph):
            cycle_count += 1
            print(f"import cycle in {crate_root}:")
            for file, dependency in zip(cycle, cycle[1:] + cycle[:1], strict=True):
                print(f"  {file} uses {'::'.join(graph[file][dependency])} from {dependency}")
    print(f"found {cycle_count} import cycles")
    return 1 if cycle_count else 0


if __name__ == "__main__":
    sys.exit(main())
