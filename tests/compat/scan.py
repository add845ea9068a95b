"""Finds other libraries' private names in the source: `python -m tests.compat.scan` lists those outside `_compat/`."""

import ast
import re
from pathlib import Path

import xltrain

PACKAGE = Path(xltrain.__file__).parent
COMPAT = PACKAGE / "_compat"
LOOKUPS = ("optional", "shortcut", "required", "patched")
DOCUMENTED = {"_asdict", "_exit", "_fields", "_getframe", "_make", "_replace", "_target_", "_partial_"}
DOCUMENTED |= {"_args_", "_convert_", "_recursive_"}
"""Python and Hydra document these, despite their underscores."""


def is_private(name):
    return re.match(r"_[A-Za-z]", name) is not None and name not in DOCUMENTED and not name.startswith("_xltrain")


def parsed(folder):
    return {path: ast.parse(path.read_text()) for path in sorted(folder.rglob("*.py"))}


def is_self(node):
    return isinstance(node, ast.Name) and node.id in ("self", "cls")


def defined_in(tree):
    """The attributes that the file's own classes have."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_self(node.value):
            yield node.attr
        if isinstance(node, ast.ClassDef):
            for member in node.body:
                targets = getattr(member, "targets", [getattr(member, "target", member)])
                yield from (getattr(each, "name", getattr(each, "id", None)) for each in targets)


def used_by(node):
    """The foreign names that an import, an attribute access, `getattr` or `vars(...)[...]` spells."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        for alias in node.names:
            parts = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
            yield from parts if parts[0] != "xltrain" else ()
    elif isinstance(node, ast.Attribute):
        yield node.attr
    elif isinstance(node, ast.Call) and re.search(r"\b(get|set|has|del)attr$|\.(get|pop)$", ast.unparse(node.func)):
        yield from (each.value for each in node.args[:2] if isinstance(getattr(each, "value", None), str))
    elif isinstance(node, ast.Subscript) and isinstance(getattr(node.slice, "value", None), str):
        yield node.slice.value


def outside_compat():
    trees = {path: tree for path, tree in parsed(PACKAGE).items() if COMPAT not in path.parents}
    ours = {name for tree in trees.values() for name in defined_in(tree)}
    found = []
    for path, tree in trees.items():
        for node in ast.walk(tree):
            names = [name for name in used_by(node) if is_private(name) and name not in ours]
            if isinstance(node, ast.ImportFrom) and node.module == "xltrain._compat.private":
                names += [alias.name for alias in node.names if alias.name in LOOKUPS]
            found += [f"{path.relative_to(PACKAGE)}:{node.lineno}: {name}" for name in names]
    return sorted(found)


def looked_up():
    """Every `module:attribute` that `_compat/` spells."""
    nodes = [node for tree in parsed(COMPAT).values() for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    return sorted({node.value for node in nodes if re.fullmatch(r"[a-z_][\w.]*:[A-Za-z_][\w.]*", str(node.value))})


if __name__ == "__main__":
    print("\n".join(outside_compat()))
