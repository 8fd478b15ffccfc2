"""Rules for the package as a whole. import-linter holds the direction of imports."""

import ast
import re
from collections import Counter
from pathlib import Path

import pytest

from lowvram_init.integrations import patch_points
from lowvram_init.integrations.families import FAMILIES

PACKAGE = Path(__file__).parents[1] / "lowvram_init"
SOURCES = {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in sorted(PACKAGE.rglob("*.py"))}
# PyTorch's own public means, and what we set on our own objects.
NOT_UPSTREAMS = {
    "data",
    "atexit",
    "repository",
    "notes",
    "best_mapped",
    "loaded",
    "_lowvram",
    "_lowvram_guided",
    "_lowvram_prompts",
    "_version",
    "_parameters",
    "_replace",
    "_asdict",
    "_cdata",
    "_non_persistent_buffers_set",
}


def test_the_top_holds_only_the_public_modules():
    assert {path.stem for path in PACKAGE.glob("*.py")} == {"__init__", "__main__", "api", "errors"}


def test_few_module_names_stand_twice():
    counts = Counter(Path(name).stem for name in SOURCES)
    assert {stem for stem, count in counts.items() if count > 1} <= {"__init__", "base", "export", "plan"}


def test_every_public_class_says_what_it_is():
    classes = [(name, node) for name, text in SOURCES.items() for node in ast.walk(ast.parse(text))]
    public = [(name, node) for name, node in classes if isinstance(node, ast.ClassDef) and node.name[0] != "_"]
    assert len(public) > 60
    assert [f"{name}: {node.name}" for name, node in public if not ast.get_docstring(node)] == []


def test_only_integrations_name_a_model_or_import_a_framework():
    knowing = re.compile(r"(?i:qwen|flux|lm_head|embed_tokens)|(from|import) (vllm|diffusers|transformers|peft)")
    assert [name for name, text in SOURCES.items() if knowing.search(text) and "integrations/" not in name] == []


def leaned_on(text):
    """The attributes of other objects that the code replaces, and the private ones that it uses."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value).split(".")[0] not in ("self", "torch", "Tensor"):
            if isinstance(node.ctx, ast.Store) or node.attr.startswith("_"):
                yield node.attr
        elif isinstance(node, ast.Call) and len(node.args) > 1 and ast.unparse(node.args[0]) != "self":
            function, name = ast.unparse(node.func), str(getattr(node.args[1], "value", ""))
            replaces = function in ("patched", "setattr") and name.isidentifier()
            if replaces or (function in ("getattr", "hasattr") and name.startswith("_")):
                yield name
        elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            yield from re.findall(r"^vars\(.*\['(\w+)'\]$", ast.unparse(node))


def unchecked(text):
    checked = {name for _, path, parameters in patch_points.PATCH_POINTS for name in (*path.split("."), *parameters)}
    mentions = [patch_points.MENTIONS, patch_points.HUGGINGFACE_MENTIONS, *(one.patch_points for one in FAMILIES)]
    checked |= {name for by_file in mentions for names in by_file.values() for name in names}
    return {name for name in leaned_on(text) if not name.endswith("__")} - checked - NOT_UPSTREAMS


def test_every_patch_of_upstream_is_among_the_checked_patch_points():
    found = {name: unchecked(text) for name, text in SOURCES.items() if name.startswith("integrations/")}
    assert {name: names for name, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "patch",
    ["vae.decode = ours", "patched(vae, 'decode', ours)", "setattr(vae, 'decode', 1)", "vars(vae)['decode'] = 1"],
)
def test_a_new_patch_is_noticed(patch):
    assert unchecked(patch) == {"decode"}
