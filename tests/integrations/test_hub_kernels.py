"""No kernel comes from the Hub because a model's files name one, or because transformers would like one."""

import pytest
import torch
import transformers
from checkpoints import edit_json, logits
from transformers.integrations import hub_kernels

from lowvram_init import load

SIZES = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1}
KERNEL = "kernels-community/flash-attn2"


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch):
    def get_kernel(name, **options):
        pytest.fail(f"{name} would have been downloaded")

    monkeypatch.setattr(hub_kernels, "get_kernel", get_kernel)


@pytest.fixture
def experts(tmp_path):
    """transformers merges this model's tensors, so it goes through `from_pretrained`."""
    transformers.MixtralForCausalLM(transformers.MixtralConfig(**SIZES, num_local_experts=2)).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    "choice",
    [
        {"attn_implementation": KERNEL},
        {"_attn_implementation": KERNEL},
        {"attn_implementation": {"": KERNEL}},
        {"attn_implementation": "flash_attention_2"},
        {"experts_implementation": "sonicmoe"},
    ],
)
def test_a_config_cannot_choose_one(choice, experts):
    expected = logits(load(experts, device="cpu"))
    edit_json(experts / "config.json", **choice)
    assert torch.equal(logits(load(experts, device="cpu")), expected)


def test_nor_can_the_config_of_a_part_and_built_in_choices_stand(tmp_path):
    parts = {"text_config": SIZES, "vision_config": SIZES | {"image_size": 32}}
    transformers.CLIPModel(transformers.CLIPConfig(**parts)).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", attn_implementation={"text_config": KERNEL, "vision_config": "eager"})
    config = load(tmp_path, device="cpu").config
    assert (config.text_config._attn_implementation, config.vision_config._attn_implementation) == ("sdpa", "eager")


def test_from_pretrained_is_told_to_swap_in_none(experts, monkeypatch):
    """Its default is to, in transformers 5.27."""
    stock, asked = transformers.MixtralForCausalLM.from_pretrained, []

    def from_pretrained(*args, **kwargs):
        asked.append(kwargs.get("use_kernels"))
        return stock(*args, **kwargs)

    monkeypatch.setattr(transformers.MixtralForCausalLM, "from_pretrained", from_pretrained)
    load(experts, device="cpu")
    assert asked == [False]
