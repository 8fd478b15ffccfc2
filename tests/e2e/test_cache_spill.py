"""The exact savers on Qwen-Image-2.1, through vLLM-Omni and through `load_pipeline`."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import server
import torch
from engines import engine, offload_everything, stream_everything
from forcing import forced, phase_budget, spill_budget, split_into
from softcard.out_of_memory import FORMS

from lowvram_init.model.kinds import Granularity, Kind
from lowvram_init.offload.spill import SpillStore
from lowvram_init.system.sizes import GIB, MIB

pytestmark = pytest.mark.slow
GUIDED = {"size": 64, "steps": 3, "negative_prompt": "blurred, grey", "true_cfg_scale": 4.0}
HOMES = {"pinned": (GIB, GIB), "ordinary": (GIB, 0), "file": (0, 0), "all three": (400_000, 200_000)}


def store_of(running):
    return running.runner.loaded.requests._workspace.spill


@contextlib.contextmanager
def spilling(running, home="pinned", **fields):
    """Gives the homes that the cache really went to."""
    homes, stock = set(), SpillStore.spill

    def spill(store, tensor):
        spilled = stock(store, tensor)
        segment = spilled.rows[0].segments[0]
        homes.add("pinned" if segment.pinned else "ordinary" if isinstance(segment.data, torch.Tensor) else "file")
        assert sum(store.held.values()) <= HOMES[home][0]
        return spilled

    store_of(running).prefetcher.moved.clear()
    with (
        forced(cache_spill=fields),
        spill_budget(store_of(running), *HOMES[home]),
        mock.patch.object(SpillStore, "spill", spill),
    ):
        yield homes


def open_files(folder):
    links = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
    return [link for link in links if str(link.readlink()).startswith(str(folder))]


@pytest.fixture(scope="module")
def roomy_image(small):
    """On `small`. It is painted once, by the engine that is given, or else by one of its own."""
    painted = []

    def image(running=None):
        if not painted:
            with contextlib.nullcontext(running) if running else engine(small) as roomy:
                painted.append(roomy.paint(**GUIDED).tobytes())
        return painted[0]

    return image


class TestOnSmall:
    @pytest.fixture(scope="class")
    @staticmethod
    def roomy(small):
        with engine(small) as running:
            yield running

    @pytest.fixture(scope="class")
    @staticmethod
    def expected(roomy, roomy_image):
        return roomy_image(roomy)

    @pytest.mark.parametrize(("home", "blocks"), [("pinned", 16), ("ordinary", 5), ("file", 16), ("all three", 11)])
    def test_the_spill_is_exact_and_leaves_nothing_behind(self, home, blocks, roomy, expected, caplog):
        store = store_of(roomy)
        torch.accelerator.empty_host_cache()
        locked = torch.ops.softcard.locked_bytes()
        with spilling(roomy, home, blocks=blocks) as homes:
            assert roomy.paint(**GUIDED).tobytes() == expected
        assert homes == ({"pinned", "ordinary", "file"} if home == "all three" else {home})
        assert len(store.prefetcher.moved) == blocks
        assert f"The conditioning cache of {blocks} of 16 blocks is kept off the card." in caplog.text
        assert (len(store.held), store.prefetcher.nbytes, open_files(store._folder)) == (0, 0, [])
        assert torch.ops.softcard.locked_bytes() == locked

    def test_the_image_shows_a_cache_that_came_back_wrong(self, roomy, expected):
        stock = SpillStore.spill
        with forced(cache_spill={"blocks": 1}), mock.patch.object(SpillStore, "spill", lambda s, t: stock(s, -t)):
            assert roomy.paint(**GUIDED).tobytes() != expected

    @pytest.mark.parametrize(("room", "streamed"), [(GIB, [0]), (30 * MIB, range(1, 16)), (0, [16])])
    def test_groups_that_are_onloaded_for_a_phase_are_exact(self, room, streamed, roomy, expected):
        offload_everything(roomy.residency)
        moved = roomy.residency.prefetcher.moved
        moved.clear()
        roomy.runner.pipeline._prompt_embedding_cache.clear()
        with phase_budget(room):
            assert roomy.paint(**GUIDED).tobytes() == expected
        trips = {group.name: moved.get(group.name, 0) // group.nbytes for group in roomy.residency.groups}
        assert trips["vae.non_block"] == trips["transformer.non_block"] == trips["text_encoder.non_block"] == 1
        assert sum(count > 1 for name, count in trips.items() if name.startswith("transformer.")) in streamed


def test_layers_as_groups_are_exact_alone_and_with_every_other_exact_saver(small, roomy_image):
    expected = roomy_image()
    with split_into(Granularity.LAYERS), engine(small) as running:
        names = [group.name for group in running.residency.groups if group.kind is Kind.BLOCK]
        assert "transformer.transformer_blocks.0.attn" in names
        stream_everything(running.residency)
        assert running.paint(**GUIDED).tobytes() == expected
        offload_everything(running.residency)
        running.runner.pipeline._prompt_embedding_cache.clear()
        with phase_budget(30 * MIB), spilling(running, "all three", blocks=11) as homes:
            assert running.paint(**GUIDED).tobytes() == expected
        assert len(homes) == 3


def test_the_spill_lowers_the_cards_peak(tiny):
    def peak():
        dit, peaks = running.runner.pipeline.transformer, []
        with (
            dit.register_forward_pre_hook(lambda *call: torch.accelerator.reset_peak_memory_stats()),
            dit.register_forward_hook(lambda *call: peaks.append(torch.accelerator.max_memory_allocated())),
        ):
            running.paint(**GUIDED | {"negative_prompt": "x" * 500})
        return max(peaks)

    with engine(tiny) as running:
        plain, block_cache = peak(), 500 * 2 * 128 * 2
        with spilling(running):
            assert plain - peak() > 4 * block_cache  # of six blocks


@pytest.mark.parametrize("format", ["fp8", "fp8_v"])
def test_a_quantized_cache_is_spilled_with_its_scales(format, tiny):
    with engine(tiny, extras={"prefix_kv_cache_dtype": format}) as running:
        assert running.runner.pipeline.transformer.prefix_kv_cache_dtype
        expected = running.paint(**GUIDED).tobytes()
        for home in ("pinned", "file"):
            with spilling(running, home) as homes:
                assert running.paint(**GUIDED).tobytes() == expected
            assert homes == {home}


def test_compiled_blocks_take_a_spilled_cache_and_share_their_graphs(tiny):
    from torch._dynamo.testing import CompileCounter
    from vllm_omni.diffusion.compile import regionally_compile

    with engine(tiny) as running:
        counter = CompileCounter()
        regionally_compile(running.runner.pipeline.transformer, backend=counter, dynamic=True)
        expected, graphs = running.paint(64, steps=3).tobytes(), counter.frame_count
        with spilling(running) as homes:
            assert running.paint(64, steps=3).tobytes() == expected
    torch.compiler.reset()
    assert homes
    assert 0 < graphs <= counter.frame_count <= graphs + 1


PROMPTS = {"fox": "a red fox", "owl": "a snow owl", "heron": "a heron in a pond, in autumn", "elk": "a lone elk"}
STEPS = {"fox": 3, "owl": 5, "heron": 4, "elk": 3}
# The elk's cache is written alone, at the length of the fox's and the owl's, so it joins theirs.
WAVES = [["elk"], ["fox", "owl"], ["heron"], ["owl", "heron", "elk", "fox"], ["fox", "elk", "owl"],
         ["heron", "owl"], ["owl", "heron"]]  # fmt: skip


def step_through(running, before_wave=lambda index: None):
    """The pixels of each request. The engine's own scheduler would batch them by the time of their arrival."""
    from vllm_omni.diffusion.request import OmniDiffusionRequest
    from vllm_omni.diffusion.sched.interface import CachedRequestData, DiffusionSchedulerOutput, NewRequestData
    from vllm_omni.inputs.data import OmniDiffusionSamplingParams

    def admitted(name):
        params = OmniDiffusionSamplingParams(
            seed=len(name), height=64, width=64, num_inference_steps=STEPS[name], true_cfg_scale=4.0
        )
        prompt = {"prompt": PROMPTS[name], "negative_prompt": "blurred"}
        return NewRequestData(name, OmniDiffusionRequest(prompt, params, name))

    started, images = set(), {}
    for index, wave in enumerate(WAVES):
        before_wave(index)
        new, cached = [admitted(name) for name in wave if name not in started], [n for n in wave if n in started]
        started.update(wave)
        scheduled = DiffusionSchedulerOutput(index, new, CachedRequestData(cached), set(), len(wave), 0)
        for output in running.runner.execute_stepwise(scheduled).runner_outputs:
            if output.finished:
                assert not output.result.error
                images[output.request_id] = output.result.output.cpu()
    assert images.keys() == PROMPTS.keys()
    return [images[name].float().numpy().tobytes() for name in PROMPTS]


class TestInSteps:
    @pytest.fixture(scope="class")
    @staticmethod
    def running(tiny):
        with engine(tiny, step_execution=True, max_num_seqs=4) as running:
            yield running

    @pytest.fixture(scope="class")
    @staticmethod
    def expected(running):
        return step_through(running)

    @pytest.mark.parametrize("home", ["pinned", "file"])
    def test_batches_that_join_and_split_keep_each_requests_cache(self, home, running, expected):
        with spilling(running, home) as homes:
            assert step_through(running) == expected
        store = store_of(running)
        assert (homes, len(store.held), open_files(store._folder)) == ({home}, 0, [])

    def test_the_spill_may_begin_and_end_while_requests_are_under_way(self, running, expected):
        def before_wave(index):
            if index == 1:
                homes.append(stack.enter_context(spilling(running, blocks=4)))
            elif index == 2:
                stack.close()

        with contextlib.ExitStack() as stack:
            homes = []
            assert step_through(running, before_wave) == expected
        assert homes == [{"pinned"}]

    @pytest.mark.parametrize("call", [1, 6], ids=["as the cache is written", "as it is read"])
    def test_a_pass_that_runs_out_of_memory_is_repeated(self, call, running, expected, caplog):
        def fail_once(*hooked):
            calls.append(None)
            if len(calls) == call:
                raise torch.OutOfMemoryError

        calls = []
        with running.runner.pipeline.transformer.transformer_blocks[3].register_forward_hook(fail_once):
            assert step_through(running) == expected
        assert "Trying again from the call that failed" in caplog.text

    def test_running_out_of_memory_in_a_decode_is_tried_again(self, running, expected, caplog):
        def fail_once(*call):
            hook.remove()
            raise FORMS["triton"]()

        hook = running.runner.pipeline.vae.decoder.conv_out.register_forward_pre_hook(fail_once)
        with spilling(running):
            assert step_through(running) == expected
        assert "Trying again from the VAE's input" in caplog.text


THROUGH_DIFFUSERS = """
import json, sys
from pathlib import Path
from unittest import mock
import torch
from PIL import Image
from engines import stream_everything
from forcing import forced, spill_budget
from lowvram_init import BudgetError, load_pipeline

def paint(**given):
    given |= {"prompt": ["a fox", "a grey heron"], "negative_prompt": ["blurred"] * 2, "true_cfg_scale": 4.0}
    images = pipeline(**given, height=64, width=64, num_inference_steps=3, generator=torch.manual_seed(0)).images
    return [image.tobytes() for image in images]

pipeline = load_pipeline(sys.argv[1], quantization="int8")
requests = pipeline._lowvram.requests
expected, store, found = paint(), requests._workspace.spill, []
for blocks, room in [(6, (2**30, 2**30)), (4, (60_000, 0))]:
    store.prefetcher.moved.clear()
    stream_everything(requests.residency)
    with forced(cache_spill={"blocks": blocks}), spill_budget(store, *room):
        found.append([paint() == expected, len(store.prefetcher.moved), len(store.held)])

edit = {"image": [Image.effect_mandelbrot((64, 64), (-2, -1.5, 1, 1.5), 50).convert("RGB")], "output_resolution": 256}
edited = paint(**edit)
store.prefetcher.moved.clear()
with forced(cache_spill={}), spill_budget(store, 60_000, 0):
    found.append([paint(**edit) == edited != expected, len(store.prefetcher.moved), len(store.held)])

def short_unless_spilled(module, args, kwargs, output):  # The hook is global, or nothing would be repeated after it.
    if module is pipeline.transformer and isinstance(kwargs["kv_cache"].layer_caches[0].k, torch.Tensor):
        raise torch.OutOfMemoryError

torch.nn.modules.module.register_module_forward_hook(short_unless_spilled, with_kwargs=True)
with spill_budget(store, 0, 0), mock.patch.object(store, "_folder", Path(sys.argv[1], "model_index.json")):
    try:
        paint()
    except BudgetError as error:
        found.append("model_index.json cannot take it" in str(error))
found.append(paint() == expected)
print(json.dumps(found))
"""


def test_load_pipeline_spills_the_cache_of_diffusers(tiny):
    env = server.environment(card_mib=4000, next_diffusers=True)
    command = [sys.executable, "-c", THROUGH_DIFFUSERS, tiny]
    done = subprocess.run(command, env=env, cwd=server.RIG.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == [[True, 6, 0], [True, 4, 0], [True, 6, 0], True, True]
