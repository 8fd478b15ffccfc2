"""Constructors and `load_weights` methods that cannot simply be deferred, through vLLM-Omni's own loader."""

import json

import diffusers
import pytest
import torch
import transformers
from checkpoints import TOKENS, write_lm
from safetensors.torch import load_file, save_file
from torch import nn

from lowvram_init import CheckpointError
from lowvram_init.checkpoint.repository import Repository
from lowvram_init.integrations.omni import in_process

pytestmark = pytest.mark.slow
CARD = torch.device("softcard", 0)


def blocks():
    return nn.ModuleList(nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512)) for _ in range(2))


class Plain(nn.Module):
    def __init__(self, od_config):
        from vllm_omni.diffusion.model_loader.diffusers_loader import DiffusersPipelineLoader

        super().__init__()
        self.folder = od_config.model
        self.weights_sources = [
            DiffusersPipelineLoader.ComponentSource(self.folder, "transformer", None, "transformer.")
        ]
        self.transformer = nn.ModuleDict({"blocks": blocks()}).to(CARD)
        self.text_encoder = transformers.AutoModelForCausalLM.from_pretrained(self.folder, subfolder="text_encoder").to(
            CARD
        )
        self.table = torch.arange(4.0).sin()
        self.extend()
        self.peak = torch.accelerator.max_memory_allocated()

    def extend(self):
        pass

    def put(self, parameter, name, tensor):
        parameter.data.copy_(tensor)

    def load_weights(self, weights):
        for name, tensor in weights:
            self.put(self.get_parameter(name), name, tensor)

    def result(self):
        x = self.text_encoder.model(TOKENS.to(CARD))[0].repeat(1, 1, 8)
        for block in self.transformer.blocks:
            x = block(x)
        return (self.extra(x) * self.table.to(CARD).sum()).float().cpu()

    def extra(self, x):
        return x


class Transposes(Plain):
    def put(self, parameter, name, tensor):
        parameter.data.copy_(tensor.t() if name.endswith("0.0.weight") else tensor)


class ReadsValues(Plain):
    def put(self, parameter, name, tensor):
        parameter.data.copy_(tensor / tensor.abs().max().item() if name.endswith("1.1.bias") else tensor)


class Assigns(Plain):
    def put(self, parameter, name, tensor):
        parameter.data = tensor.to(parameter.device, parameter.dtype)


class ScalesAfterwards(Plain):
    def load_weights(self, weights):
        super().load_weights(weights)
        self.transformer.blocks[1][0].weight.data.mul_(2)


class LoadsAFileItself(Plain):
    def extend(self):
        self.vae = nn.Linear(512, 512)
        self.vae.load_state_dict(load_file(f"{self.folder}/extra.safetensors"))
        self.vae.to(CARD)

    def extra(self, x):
        return self.vae(x)


class HidesAModule(LoadsAFileItself):
    def extend(self):
        super().extend()
        self.hidden = [self._modules.pop("vae")]

    def extra(self, x):
        return self.hidden[0](x)


class UsesPretrainedValues(Plain):
    def extend(self):
        self.register_buffer("gain", self.text_encoder.model.norm.weight.detach().float().sum())
        self.text_encoder.model.layers[0].mlp.up_proj.weight.data.mul_(3)

    def extra(self, x):
        return x * self.gain.to(CARD)


class RunsAModel(Plain):
    def extend(self):
        self.gain = self.text_encoder(TOKENS.to(self.text_encoder.device)).logits.float().abs().max().item()

    def extra(self, x):
        return x * round(self.gain)


def both_from_pretrained():
    return [vars(base)["from_pretrained"] for base in (diffusers.ModelMixin, transformers.PreTrainedModel)]


class Unpickles(Plain):
    def extend(self):
        Unpickles.seen = both_from_pretrained()
        torch.load(f"{self.folder}/extra.pth")


class TrustsRemoteCode(Plain):
    def extend(self):
        transformers.AutoConfig.from_pretrained(f"{self.folder}/custom", trust_remote_code=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unusual")
    write_lm(folder / "text_encoder")
    (folder / "transformer").mkdir()
    save_file(nn.ModuleDict({"blocks": blocks()}).bfloat16().state_dict(), folder / "transformer/model.safetensors")
    save_file(nn.Linear(512, 512).state_dict(), folder / "extra.safetensors")
    (folder / "transformer/config.json").write_text("{}")
    (folder / "model_index.json").write_text(json.dumps({"_class_name": "FluxPipeline"}))
    return folder


def loaded(cls, folder, stock=False, **config):
    with in_process.open_worker(
        Repository(folder), stock, dtype=torch.bfloat16, enforce_eager=True, **config
    ) as worker:
        worker.load_model(load_format="custom_pipeline", custom_pipeline_name=cls)
        runner = worker.model_runner
        with torch.no_grad():
            return runner.pipeline.result(), runner.pipeline, None if stock else runner.loaded.report


def test_a_constructor_that_moves_to_the_card_allocates_nearly_nothing(folder, clean_card):
    _, pipeline, report = loaded(Plain, folder)
    assert pipeline.peak - clean_card < 4096
    assert pipeline.table.device == CARD
    assert not [note for note in report.notes if "ordinary way" in note]


@pytest.mark.parametrize(
    ("cls", "note"),
    [
        (Transposes, "transformer: 1 of 8"),
        (ReadsValues, "transformer: 1 of 8"),
        (Assigns, "transformer: 8 of 8"),
        (ScalesAfterwards, "transformer: 1 of 8"),
        (LoadsAFileItself, "vae: 2 of 2"),
        (HidesAModule, "unlisted: 2 of 2"),
        (UsesPretrainedValues, "text_encoder: 2 of 39"),
        (RunsAModel, "text_encoder: 39 of 39"),
    ],
)
def test_what_cannot_be_deferred_loads_the_ordinary_way(cls, note, folder):
    expected = loaded(cls, folder, stock=True)[0]
    got, _, report = loaded(cls, folder)
    assert torch.equal(got, expected)
    assert any(line.startswith(note) for line in report.notes), report.notes
    quantized, _, report = loaded(cls, folder, quantization_config="int8")
    assert [len(c.quantized) for c in report.components if c.name == "transformer"] == [4]
    assert 0 < (quantized - expected).norm() < 0.05 * expected.norm()


def test_a_pipeline_that_unpickles_is_refused_and_from_pretrained_is_put_back(folder):
    before = both_from_pretrained()
    with pytest.raises(CheckpointError, match=r"unpickle .*extra\.pth"):
        loaded(Unpickles, folder)
    assert [during is stock for during, stock in zip(Unpickles.seen, before, strict=True)] == [False, False]
    assert both_from_pretrained() == before


def test_a_models_own_code_runs_only_when_the_user_asks(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path))
    (folder / "custom").mkdir()
    (folder / "custom/config.json").write_text(json.dumps({"auto_map": {"AutoConfig": "mine.Mine"}}))
    code = "from transformers import PreTrainedConfig\nclass Mine(PreTrainedConfig): pass\n"
    code += f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
    (folder / "custom/mine.py").write_text(code)
    with pytest.raises(CheckpointError, match=r"Mine in mine\.py.*--trust-remote-code"):
        loaded(TrustsRemoteCode, folder)
    assert not (tmp_path / "ran").exists()
    loaded(TrustsRemoteCode, folder, trust_remote_code=True)
    assert (tmp_path / "ran").exists()
