"""The names under `lora_dir`, and the tags in a prompt."""

import pytest

from lowvram_init import OptionError
from lowvram_init.adapters.folder import LoraFolder
from lowvram_init.integrations.omni.named_loras import split_tags

FILES = ["ink.safetensors", "v1.5.SAFETENSORS", "a/oil.safetensors", "b/oil.safetensors", "a/wash.safetensors",
         "peft/adapter_model.safetensors", "._ink.safetensors", "old.ckpt"]  # fmt: skip


@pytest.fixture
def root(tmp_path):
    for name in FILES:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a/loop").symlink_to(tmp_path)
    (tmp_path / "broken.safetensors").symlink_to(tmp_path / "gone")
    return tmp_path


def test_each_listed_name_and_its_usual_spellings_find_the_file(root):
    folder = LoraFolder(root)
    assert folder.names() == ["a/oil", "a/wash", "b/oil", "ink", "peft", "v1.5"]
    assert {folder.find(name) for name in folder.names()} == {root / name for name in FILES[:6]}
    for name in ("wash", "a\\wash.safetensors", " wash.safetensors "):
        assert folder.find(name) == root / "a/wash.safetensors"


def test_a_name_that_two_files_have_is_refused(root):
    with pytest.raises(OptionError, match=r"'a/oil\.safetensors' or 'b/oil\.safetensors'"):
        LoraFolder(root).find("oil")


@pytest.mark.parametrize(
    ("prompt", "text"),
    [
        ("a fox <lora:ink:0.8>", "a fox"),
        ("<lora:ink:0.8> a fox", "a fox"),
        ("a <lora:ink:0.8> fox", "a fox"),
        ("a <LoRA:ink:0.8>fox", "a fox"),
        ("a fox <lora:ink:0.8>, red", "a fox, red"),
    ],
)
def test_a_tag_leaves_the_prompt_as_it_would_be_written_without(prompt, text):
    assert split_tags(prompt) == (text, [{"name": "ink", "scale": "0.8"}])
