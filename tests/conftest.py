"""Every test runs with a 4,000 MiB software card, which `import torch` picks up from the rig."""

import collections
import functools
import gc
import importlib
import inspect
import os
import shutil
import subprocess
import sys
import zlib
from pathlib import Path
from unittest import mock

RIG = Path(__file__).parent / "rig"
sys.path[:0] = [str(RIG), str(Path(__file__).parent)]

import server  # noqa: E402

assert "torch" not in sys.modules, "the software card must be set up before torch is imported"
os.environ.update(server.environment(card_mib=4000) | {"TQDM_MININTERVAL": "60"})
if "PYTEST_XDIST_WORKER" in os.environ:  # threads that spin on a shared core are slower than one
    os.environ["OMP_NUM_THREADS"] = "1"
# Inductor would import torch again for a pool of compilers, and once more for each instruction set that it tries.
os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", TORCHINDUCTOR_VEC_ISA_OK="1")

# Each test gets a cache folder of its own. The libraries that also look there keep theirs.
for name, folder in {"HF_HOME": "huggingface", "VLLM_CACHE_ROOT": "vllm"}.items():
    os.environ.setdefault(name, str(Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), folder)))

if hasattr(startup := sys.modules.get("sitecustomize"), "stop_freezing"):
    startup.stop_freezing()  # This file does the job of rig/startup, with more care for what is on the card.
gc.disable()  # until the tests are collected, since nearly all that the imports make lives on

import pytest  # noqa: E402
import torch  # noqa: E402
from filelock import FileLock  # noqa: E402
from hypothesis import settings  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


# Parameters whose values name a family or a format.
REPEATS = {"family", "format", "quantization", "dit", "encoder"}


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also repeat the checks for every family and format")


def without_repeats(items):
    """Of a long test's cases that differ only in `REPEATS`, one. Each test takes another, by its name."""
    cases = collections.defaultdict(list)
    for item in items:
        given = item.callspec.params if hasattr(item, "callspec") else {}
        is_long = item.get_closest_marker("slow") or item.get_closest_marker("long")
        others = {name: value for name, value in given.items() if not (is_long and name in REPEATS)}
        key = (item.path, item.originalname, repr(others)) if others.keys() != given.keys() else item.nodeid
        cases[key].append(item)
    return {alike[zlib.crc32(alike[0].originalname.encode()) % len(alike)] for alike in cases.values()}


def pytest_collection_modifyitems(config, items):
    """Files that start vLLM go last: it keeps tensors on the card, which would upset the tests with tight budgets.

    Among those the longest goes first, or one worker would finish it alone.
    """
    if not config.getoption("--all"):
        usual = [item for item in items if not item.get_closest_marker("exhaustive")]
        kept = without_repeats(usual)
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    slow.discard(Path(__file__).parent / "quant/test_real_weights.py")  # It starts no vLLM, and is one long test.
    items.sort(key=lambda item: (item.path in slow, item.path.name != "test_server.py"))


def pytest_collection_finish(session):
    """vLLM collects garbage five times in each start, and walking its imports takes a second each time."""
    if any(item.get_closest_marker("slow") for item in session.items):
        from lowvram_init.integrations import patch_points

        patch_points.moved()
        for module in ("vllm_omni.entrypoints.omni", "lowvram_init.integrations.omni.runner"):
            importlib.import_module(module)
    gc.collect()
    gc.freeze()
    gc.enable()


@pytest.fixture
def card():
    return torch.device("softcard", 0)


@pytest.fixture(autouse=True)
def user_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder := tmp_path_factory.mktemp("user-cache")))
    return folder / "lowvram"


@pytest.fixture(autouse=True)
def gradients():
    """diffusers' modular pipelines import retinaface, which turns them off for good."""
    torch.set_grad_enabled(True)


@pytest.fixture(autouse=True)
def uncapped_card():
    yield
    torch.get_device_module().set_per_process_memory_fraction(1.0)
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    torch._C._accelerator_setAllocatorSettings("")


@pytest.fixture(autouse=True, scope="module")
def no_leftovers():
    """Compiled graphs hold their modules, and diffusers holds Qwen-Image's rotary tables for good.

    What stays on the card keeps a whole segment reserved, which a later test's tight budget cannot spare.
    """
    yield
    if "torch._dynamo" in sys.modules:
        torch._dynamo.reset()
    if qwen := sys.modules.get("diffusers.models.transformers.transformer_qwenimage"):
        for method in (qwen.QwenEmbedRope._get_device_freqs, qwen.QwenEmbedRope._compute_video_freqs):
            inspect.getclosurevars(method).nonlocals["cached"].cache_clear()
    gc.collect()
    # Later collections then skip what this module imported. A model that is frozen might never be freed.
    if torch.accelerator.memory_allocated() < 2**20:
        gc.freeze()


@pytest.fixture(scope="module")
def one_streaming_check():
    """For a module with many loads. The check takes a third of a tiny one, and its answer does not change."""
    from lowvram_init.loading import kernels

    with mock.patch.object(kernels, "check_streaming", functools.cache(kernels.check_streaming)):
        yield


@pytest.fixture
def other_program():
    """Starts one that takes all of the card but `leaving_mib`, and gives its size. None ends it."""

    def run(leaving_mib):
        torch.ops.softcard.set_other_program(0)
        gc.collect()
        torch.accelerator.empty_cache()
        torch.accelerator.reset_peak_memory_stats()
        size = 0 if leaving_mib is None else torch.accelerator.get_memory_info()[0] - int(leaving_mib * 2**20)
        torch.ops.softcard.set_other_program(size)
        return size

    yield run
    torch.ops.softcard.set_other_program(0)


@pytest.fixture
def clean_card():
    """The bytes that earlier tests have left on the card, with its peak reset."""
    gc.collect()
    torch.accelerator.empty_cache()
    torch.accelerator.reset_peak_memory_stats()
    return torch.accelerator.memory_allocated()


@pytest.fixture(scope="session")
def families(tmp_path_factory):
    import make_family

    class Folders(dict):
        def __missing__(self, name):
            self[name] = make_family.write(name, tmp_path_factory.mktemp("family") / name)
            return self[name]

    return Folders()


@pytest.fixture(scope="session")
def flux(families):
    return families["flux"]


@pytest.fixture(scope="session")
def deep(flux, tmp_path_factory):
    """FLUX with 13 blocks, most of them 6.5 MiB in int8, so that weights outweigh a small request."""
    import diffusers

    folder = shutil.copytree(flux, tmp_path_factory.mktemp("deep") / "flux")
    torch.manual_seed(0)
    config = diffusers.FluxTransformer2DModel.load_config(flux / "transformer")
    sizes = {"num_layers": 1, "num_single_layers": 12, "num_attention_heads": 4}
    diffusers.FluxTransformer2DModel.from_config(config, **sizes).bfloat16().save_pretrained(folder / "transformer")
    return folder


@pytest.fixture(scope="session")
def deep_image(deep):
    """In int8, on a roomy card."""
    from engines import paint_pipeline

    from lowvram_init import load_pipeline

    image = paint_pipeline(load_pipeline(deep, quantization="int8"))
    gc.collect()
    return image


@pytest.fixture(scope="session")
def qwen_image_21(tmp_path_factory):
    """A folder with three sizes of it, written once for all workers, and by one process, whose imports take longest."""
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "qwen-image-2.1"
    script = (
        "import pathlib, sys; from make_pipeline import write; out = pathlib.Path(sys.argv[1]);"
        "write(out / 'tiny', 'tiny', blocks=6); write(out / 'small', 'small'); write(out / 'full', 'full', hollow=True)"
    )
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            command = [sys.executable, "-c", script, f"{folder}.partial"]
            subprocess.run(command, env=server.environment(next_diffusers=True), cwd=RIG, check=True)
            os.rename(f"{folder}.partial", folder)
    return folder


@pytest.fixture(scope="session")
def tiny(qwen_image_21):
    return qwen_image_21 / "tiny"


@pytest.fixture(scope="session")
def small(qwen_image_21):
    return qwen_image_21 / "small"


@pytest.fixture(scope="session")
def full(qwen_image_21):
    return qwen_image_21 / "full"


@pytest.fixture
def lm(tmp_path):
    import checkpoints

    return checkpoints.write_lm(tmp_path / "lm")


@pytest.fixture
def reads(monkeypatch):
    """Each read of weights, as (tensor, first byte in the file, length)."""

    from lowvram_init.checkpoint.stored import StoredTensor

    seen, stock = [], StoredTensor.read_into

    def read_into(tensor, buffer, start=0):
        seen.append((tensor, tensor.offset + start, len(buffer)))
        stock(tensor, buffer, start)

    monkeypatch.setattr(StoredTensor, "read_into", read_into)
    return seen


@pytest.fixture
def cli(capsys):
    """Runs `lowvram` in this process, and gives its status, stdout and stderr."""
    from lowvram_init.cli.main import main

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run
