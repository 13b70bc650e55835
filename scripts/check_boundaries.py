"""Lint: private torch only in ``_compat``; transformers and diffusers only in their own folders.

Run it as ``python scripts/check_boundaries.py [PACKAGE_FOLDER]``. Comments and docstrings may
mention anything.
"""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

PRIVATE_TORCH = re.compile(r"torch(\.\w+)*\._(?!_)")
LIBRARIES = re.compile("transformers|diffusers", re.IGNORECASE)
DOTTED_PATH = re.compile(r"[\w*]+([.:][\w*]+)*")
ACCESS_BY_NAME = re.compile(r"(get|has|set|del)attr|vars\(.*\)\.(get|pop|setdefault)")
MAY_NAME_LIBRARIES = ("integrations/", "backends/hf/", "_compat/versions.py")
# These reach into the private attributes of their own framework, which cannot be told from torch's.
HAVE_A_FRAMEWORK = ("integrations/", "backends/bmt/")
ALLOWED_ATTRIBUTES = {
    # nn.Module's tables. No public method reads one entry of them without gathering or recursing.
    *("_buffers", "_modules", "_non_persistent_buffers_set", "_parameters"),
    # Python's own.
    *("_asdict", "_getframe", "_initializing", "_make", "_replace"),
    # Any model may ship its plan under this name.
    "_cp_plan",
    # PEFT asks any model for its tied weights under this name.
    "_tied_weights_keys",
}


def own_names(trees: list[ast.Module]) -> set[str]:
    """Return the names of the methods and attributes that the package defines."""
    names = set()
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.ClassDef):
            for member in node.body:
                target = getattr(member, "target", None) or getattr(member, "targets", [member])[0]
                names.add(getattr(target, "id", None) or getattr(target, "name", ""))
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            names.update([node.attr] if ast.unparse(node.value) in ("self", "cls") else [])
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(".update"):
            names.update(keyword.arg or "" for keyword in node.keywords)
    return names


def references(tree: ast.Module) -> Iterator[tuple[int, str]]:
    """Yield the line and text of each import, name, attribute and dotted path in a string."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((node.lineno, prefix + alias.name) for alias in node.names)
        elif isinstance(node, ast.Attribute | ast.Name):
            yield node.lineno, ast.unparse(node)
        elif isinstance(node, ast.Constant) and DOTTED_PATH.fullmatch(str(node.value)):
            yield node.lineno, str(node.value)


def attributes(tree: ast.Module) -> Iterator[tuple[int, str]]:
    """Yield the line and name of each attribute, also one that a string names."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.lineno, node.attr
        elif isinstance(node, ast.Call) and ACCESS_BY_NAME.fullmatch(ast.unparse(node.func)):
            names = (each.value for each in node.args[:2] if isinstance(each, ast.Constant))
            yield from ((node.lineno, name) for name in names if isinstance(name, str))


def violations(path: str, tree: ast.Module, own: set[str]) -> Iterator[tuple[int, str]]:
    for line, text in references(tree):
        if PRIVATE_TORCH.match(text) and not path.startswith("_compat/"):
            yield line, f"{text} is private to torch. Wrap it in _compat/."
        # Which layers may reach the integrations is import-linter's to say.
        is_ours = text.startswith(("backendmap.integrations", "integrations."))
        if LIBRARIES.search(text) and not (is_ours or path.startswith(MAY_NAME_LIBRARIES)):
            yield line, f"{text} names a model library. Move that to integrations/."
    if path.startswith(("_compat/", *HAVE_A_FRAMEWORK)):
        return
    for line, name in attributes(tree):
        if re.match("_(?!_|backendmap)", name) and name not in own | ALLOWED_ATTRIBUTES:
            yield line, f"{name} is another library's attribute. Wrap it in _compat/."


def main() -> None:
    root = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[1] / "backendmap"
    trees = {
        file.relative_to(root).as_posix(): ast.parse(file.read_bytes())
        for file in sorted(root.rglob("*.py"))
    }
    own = own_names([tree for path, tree in trees.items() if not path.startswith(HAVE_A_FRAMEWORK)])
    found = {
        f"{root / path}:{line}: {message}"
        for path, tree in trees.items()
        for line, message in violations(path, tree, own)
    }
    sys.exit("\n".join(sorted(found)) or None)


if __name__ == "__main__":
    main()
