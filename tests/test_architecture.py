"""Rules for the code itself that import-linter cannot hold."""

import ast
from collections import Counter
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@cache
def nodes(folder):
    """Every node of every file's syntax tree, with the file's name."""
    files = sorted((ROOT / folder).rglob("*.py"))
    assert files
    return [(str(file.relative_to(ROOT)), node) for file in files for node in ast.walk(ast.parse(file.read_bytes()))]


@pytest.mark.slow
def test_no_two_classes_share_a_name():
    names = Counter(node.name.lstrip("_") for _, node in nodes("contournode") if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_only_the_lifecycle_writes_the_state_of_a_job_or_a_delivery():
    writers = {
        (file, ast.unparse(node.value))
        for file, node in nodes("contournode")
        if isinstance(node, ast.Attribute) and node.attr == "state" and isinstance(node.ctx, ast.Store)
    }
    assert {each for each in writers if each[0] != "contournode/storage/lifecycle.py"} == {
        ("contournode/service/review/corrections.py", "returned"),  # both are of a structure set that came back
        ("contournode/service/rt_objects.py", "known"),
    }


@pytest.mark.slow
def test_neither_tests_nor_recipes_import_the_benchmarks():
    for file, node in (*nodes("tests"), *nodes("recipes")):
        if isinstance(node, ast.Import | ast.ImportFrom):
            modules = [node.module or ""] if isinstance(node, ast.ImportFrom) else [each.name for each in node.names]
            assert "benchmarks" not in [module.partition(".")[0] for module in modules], file
