"""Rules of the agent's design that import-linter and ruff cannot hold."""

import ast
from pathlib import Path

import guard_agents

ROOT = Path(guard_agents.__file__).parent
TREES = {path.relative_to(ROOT): ast.parse(path.read_text()) for path in sorted(ROOT.rglob("*.py"))}
COLLECTIVES = {"sum", "any", "gather", "reduce", "gather_records", "share", "from_first", "all_arrive"}


def calls_of(function):
    return [node.func for node in ast.walk(function) if isinstance(node, ast.Call)]


def waits_for_ranks(function, private):
    """By a call on `Collectives`, be it through private functions of the same file."""
    for callee in calls_of(function):
        name = getattr(callee, "attr", getattr(callee, "id", ""))
        if name in COLLECTIVES and ast.unparse(callee).rpartition(".")[0].endswith("ranks"):
            return True
        others = {key: each for key, each in private.items() if key != name}
        if name in private and waits_for_ranks(private[name], others):
            return True
    return False


def test_a_function_that_waits_for_other_ranks_says_so():
    unmarked = []
    for path, tree in TREES.items():
        functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
        private = {
            each.name: each for each in functions if each.name.startswith("_") and "__" not in each.name
        }
        unmarked += [
            f"{path}: {each.name}"
            for each in functions
            if each.name not in private
            and waits_for_ranks(each, private)
            and "collective" not in map(ast.unparse, each.decorator_list)
        ]
    assert unmarked == []


def test_no_part_reaches_through_another_to_a_third():
    """`self._part.value.field` reads a value. `self._part.other.method()` would use a part's part."""
    chains = [
        f"{path}: {ast.unparse(node)}"
        for path, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and isinstance(node.value, ast.Attribute)
        and node.value.attr.lstrip("_") in PARTS
        and isinstance(node.value.value, ast.Attribute)
    ]
    assert chains == []


def held_parts():
    """The names under which a constructor takes one of the agent's own classes."""
    classes = [node for tree in TREES.values() for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    names = {
        each.name for each in classes if not any("NamedTuple" in ast.unparse(base) for base in each.bases)
    }
    constructors = [node for each in classes for node in each.body if getattr(node, "name", "") == "__init__"]
    arguments = [argument for each in constructors for argument in each.args.args if argument.annotation]
    return {argument.arg for argument in arguments if ast.unparse(argument.annotation) in names} - {"state"}


PARTS = held_parts()


def test_a_class_that_another_folder_uses_says_what_it_is_for():
    used = {
        (Path(*node.module.split(".")[1:]).with_suffix(".py"), alias.name)
        for path, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.module.startswith("guard_agents.")
        for alias in node.names
        if node.module.split(".")[1] != path.parts[0]
    }
    silent = [
        f"{path}: {node.name}"
        for path, tree in TREES.items()
        for node in tree.body
        if isinstance(node, ast.ClassDef) and (path, node.name) in used and not ast.get_docstring(node)
    ]
    assert silent == []
