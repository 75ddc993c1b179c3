"""Which folder may import which, that there is no cycle, and that the wheel has every package."""

import ast
import tomllib
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MAY_IMPORT = {
    "engine": set(),
    "models": {"engine"},
    "sources": {"engine"},
    "runtime": {"engine", "models", "sources"},
    "proxy": {"engine", "runtime"},
    "training": {"engine", "models", "runtime"},
}
KEPT_OUT = {"engine": {"aiohttp", "starlette", "torch"}, "proxy": {"torch"}}
SOURCES = [path for top in (*MAY_IMPORT, "cli") for path in (ROOT / top).rglob("*.py")]


def name_of(path):
    return ("comeagain", *path.relative_to(ROOT).with_suffix("").parts)[
        : -1 if path.stem == "__init__" else None
    ]


def imported(path):
    package = ("comeagain", *path.relative_to(ROOT).parent.parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            module = (*base, *filter(None, (node.module or "").split(".")))
            yield from ((*module, alias.name) for alias in node.names)


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_folder_imports_only_what_it_may(folder):
    modules = [module for path in (ROOT / folder).rglob("*.py") for module in imported(path)]
    assert {module[1] for module in modules if module[0] == "comeagain"} <= {folder, *MAY_IMPORT[folder]}
    assert not {module[0] for module in modules} & KEPT_OUT.get(folder, set())


def test_there_is_no_import_cycle_not_even_a_hidden_one():
    ours = set(map(name_of, SOURCES))
    graph = {
        name_of(path): {name if name in ours else name[:-1] for name in imported(path)}
        & ours - {name_of(path)}
        for path in SOURCES
    }
    assert len(list(TopologicalSorter(graph).static_order())) == len(ours)


def test_every_package_is_listed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {path.parent.relative_to(ROOT).parts for path in SOURCES}
    assert {".".join(("comeagain", *parts)) for parts in folders} | {"comeagain"} == set(listed)
