"""Which folder may import which, and that the wheel lists every package."""

import ast
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MAY_IMPORT = {"engine": set(), "models": {"engine"}, "proxy": {"engine"}, "sources": {"engine"}}
KEPT_OUT = {"engine": {"aiohttp", "starlette", "torch", "numpy"}, "proxy": {"torch", "numpy"}}


def imported(path):
    package = ("comeagain", *path.relative_to(ROOT).parent.parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            yield [*base, *filter(None, (node.module or "").split(".")), node.names[0].name]


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_folder_imports_only_what_it_may(folder):
    modules = [module for path in (ROOT / folder).rglob("*.py") for module in imported(path)]
    assert {module[1] for module in modules if module[0] == "comeagain"} <= {folder, *MAY_IMPORT[folder]}
    assert not {module[0] for module in modules} & KEPT_OUT.get(folder, set())


def test_every_package_is_listed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {path.parent for top in (*MAY_IMPORT, "cli") for path in (ROOT / top).rglob("*.py")}
    assert {".".join(("comeagain", *folder.relative_to(ROOT).parts)) for folder in folders} <= set(listed)
