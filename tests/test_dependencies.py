"""pyproject.toml declares every package that is imported, and no other."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DISTRIBUTIONS = packages_distributions()
OURS = {"babylon_rl", "benchmarks", "flows", "tasks", "tests"}
LOADED_BY_A_LIBRARY = {"aiosqlite"}
"""SQLAlchemy loads it from a URL."""
IN_ANOTHER_ENVIRONMENT = {"vllm"}


def declared(*extras):
    requirements = list(PROJECT["dependencies"])
    for extra in extras:
        requirements += PROJECT["optional-dependencies"][extra]
    return {canonicalize_name(Requirement(text).name) for text in requirements}


def imported(*folders):
    modules = set()
    for folder in folders:
        for path in (ROOT / folder).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.Import):
                    modules.update(alias.name for alias in node.names)
                elif isinstance(node, ast.ImportFrom) and not node.level:
                    modules.add(node.module)
    packages = {module.partition(".")[0] for module in modules} - OURS - sys.stdlib_module_names
    packages -= {path.stem for path in (ROOT / "benchmarks").glob("*.py")}
    return {canonicalize_name(DISTRIBUTIONS.get(name, [name])[0]) for name in packages}


def test_the_package_declares_what_it_imports():
    assert imported("babylon_rl", "flows", "tasks") - declared("gpu", "trl", "wandb") == set()


def test_the_package_imports_what_it_declares():
    used = imported("babylon_rl", "flows", "tasks") | LOADED_BY_A_LIBRARY
    assert declared("gpu", "trl", "wandb") - used == set()


def test_the_tests_and_the_benchmarks_declare_what_they_import():
    used = imported("tests", "benchmarks") - IN_ANOTHER_ENVIRONMENT
    assert used - declared("gpu", "trl", "wandb", "dev") == set()


def test_the_command_gives_the_declared_version(cli):
    assert cli("--version", as_json=False).stdout == f"babylon-rl {PROJECT['version']}\n"
