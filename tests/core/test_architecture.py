import ast
from collections import Counter

from helpers import ROOT, start_python, wait_for_output

# Each module may import from its own level and from those below it.
LEVELS = [
    "__init__",
    "plots datasets",
    "tables",
    "vae almond posterior classifiers",
    "callbacks",
    "losses",
    "layers",
    "inference",
    "distributions",
    "_data",
    "_networks",
    "_saving",
    "_backends",
]


def get_level(name):
    return next((i for i, names in enumerate(LEVELS) if name in names.split()), len(LEVELS))


def walk_runtime_nodes(node):
    """Yield every descendant of `node` outside `if TYPE_CHECKING` blocks."""
    for child in ast.iter_child_nodes(node):
        if not (isinstance(child, ast.If) and ast.unparse(child.test) == "TYPE_CHECKING"):
            yield child
            yield from walk_runtime_nodes(child)


def test_imports_follow_layer_order():
    for path in (ROOT / "keras_pmd").rglob("*.py"):
        package = path.relative_to(ROOT / "keras_pmd").parts[0].removesuffix(".py")
        assert get_level(package) < len(LEVELS) or package.startswith("_"), path
        for node in walk_runtime_nodes(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("keras_pmd."):
                assert get_level(node.module.split(".")[1]) >= get_level(package), (
                    path,
                    node.module,
                )


def test_import_defers_slow_dependencies():
    code = "import keras, sys\n"
    code += "old = {*sys.modules}; import keras_pmd; print(*{*sys.modules} - old)"
    loaded = {name.split(".")[0] for name in wait_for_output(start_python("-c", code)).split()}
    assert "keras_pmd" in loaded and not loaded & {
        "sklearn",
        "matplotlib",
        "tensorflow_probability",
    }


def test_class_names_are_unique():
    counts = Counter(
        node.name
        for path in (ROOT / "keras_pmd").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ClassDef)
    )
    # The public API has a kernel and a likelihood with this name.
    assert [name for name, count in counts.items() if count > 1] == ["StudentT"]
