"""The real `vllm serve`, over HTTP. Each start takes most of a minute, so these are few."""

import functools
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
from engines import engine
from server import Server, environment, image_of
from softcard.out_of_memory import FORMS

from lowvram_init.cli.main import main
from lowvram_init.cli.probes.images import psnr

pytestmark = pytest.mark.slow
OURS = ["--load-format", "lowvram", "--enforce-eager"]


def test_the_demo_runs_out_of_memory_with_the_stock_loader_and_paints_with_ours(tmp_path):
    command = [sys.executable, Path(__file__).parents[2] / "scripts/demo.py", "--out", tmp_path]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [path.parent.name for path in tmp_path.glob("*/image.png")] == ["lowvram"]


@pytest.mark.parametrize("count", [10, pytest.param(50, marks=pytest.mark.exhaustive)])
def test_mixed_requests_leave_memory_where_it_was_and_running_out_changes_no_image(count, small, tmp_path):
    statuses = {"64x64": 200, "128x128": 200, "192x128": 200, "448x448": 200, "4096x4096": 400}
    each = '{"transformer": {"method": "int8"}, "text_encoder": "int8"}'
    flags = [
        *OURS,
        "--quantization",
        each,
        "--gpu-memory-utilization",
        "0.034",
        "--additional-config",
        '{"lowvram": {"size": "128x128"}}',
    ]
    # By default, up to 64 MiB of freed memory stays on top of a thread's heap, which would pass for a leak or hide one.
    heap = {"MALLOC_TRIM_THRESHOLD_": str(1 << 20), "MALLOC_MMAP_THRESHOLD_": str(32 << 20)}
    with Server(small, flags, 4000, tmp_path, env=heap) as running:
        assert running.wait_until_ready(), running.first_error()
        closing = running.log.partition("Waiting for application startup")[2]
        assert re.search(r"Serving .*transformer in int8.*\n.*For 128x128.*\n.*Largest request", closing)
        send = functools.partial(running.send, steps=1)
        first = {size: send(size) for size in statuses}
        assert {size: response.status_code for size, response in first.items()} == statuses
        assert "4096x4096 does not fit" in first["4096x4096"].text
        send("64x64")
        card, host = running.card().allocated, running.host_mib()
        for size in random.Random(0).choices(list(statuses), weights=(8, 8, 4, 1, 3), k=count):
            response = send(size)
            assert response.status_code == statuses[size]
            assert not response.is_success or image_of(response) == image_of(first[size])
        send("64x64")
        print(f"card {card} -> {running.card().allocated} MiB, host {host} -> {running.host_mib()} MiB")
        assert running.card().allocated == card
        assert running.host_mib() <= 1.03 * host
        assert running.card().most_reserved <= 136
        assert "Streamed for 448x448" in running.log
        for form in FORMS:
            running.fail_next_attention(form)
            logged = len(running.log)
            assert image_of(send("128x128")) == image_of(first["128x128"])
            assert "Trying again" in running.log[logged:]


class TestOneServerOfAnExport:
    @pytest.fixture(scope="class")
    @staticmethod
    def export(small, tmp_path_factory):
        folder = tmp_path_factory.mktemp("export") / "out"
        assert main(["export", str(small), str(folder), "-q", "int8-convrot"]) == 0
        return folder

    @pytest.fixture(scope="class")
    @staticmethod
    def running(export):
        flags = [*OURS, "--additional-config", '{"lowvram": {"size": "256x256"}}']
        with Server(export, flags, 800, export.parent, env={"SOFTCARD_POISON": "1"}) as running:
            assert running.wait_until_ready(), running.first_error()
            yield running

    def test_another_program_takes_a_fifth_of_the_card_between_requests(self, running):
        expected, alone = image_of(running.send("256x256", steps=1)), running.card()
        assert alone.fullest <= 800 - 512
        running.run_other_program(160)
        assert image_of(running.send("256x256", steps=1)) == expected
        assert running.card().reserved < alone.reserved
        running.run_other_program(0)
        assert image_of(running.send("256x256", steps=1)) == expected
        assert running.card().allocated == alone.allocated

    def test_nan_and_a_changed_file_are_errors_that_the_server_outlives(self, running, export, small):
        """It comes last, since it destroys the export."""

        def fails_with(cause, file=""):
            logged, response = len(running.log), running.send("64x64", steps=1, prompt=cause)
            assert (response.status_code, cause in response.text) == (500, True), response.text
            return f"{file} {cause}" in running.log[logged:]  # vLLM takes paths out of its responses

        places = {
            "text_encoder": "Qwen3VLModel",
            "transformer": "QwenImage21Transformer2DModel",
            "vae": "QwenImage21Decoder3d",
        }
        with engine(small, quantization="int8-convrot") as one:
            expected = one.paint(64, steps=1).tobytes()
        for component, module_class in places.items():
            running.poison_next(module_class)
            assert fails_with(f"{component} gave NaN or infinity")
            assert image_of(running.send("64x64", steps=1)).tobytes() == expected
        path = export / "transformer/lowvram.safetensors"
        path.write_bytes(bytes(path.stat().st_size))
        assert fails_with("was overwritten or cut off", path)
        os.truncate(path, 8192)
        assert fails_with("was overwritten or cut off", path)
        assert running.client.get("/health").is_success


def test_tensor_parallel_ranks_hold_their_slices_and_give_one_cards_image(small, monkeypatch, capfd):
    formats = {"transformer": "int4", "text_encoder": "int8"}
    with engine(small, quantization=formats) as one:
        expected = one.paint()
        whole = next(c.device_bytes for c in one.runner.loaded.report.components if c.name == "transformer") >> 20
    monkeypatch.setenv("SOFTCARD_COUNT", "2")
    capfd.readouterr()
    with engine(small, quantization=formats | {"default": "auto"}, tensor_parallel_size=2) as two:
        decibels = psnr(expected, two.paint())
    lines = "".join(capfd.readouterr()).splitlines()
    rows = [line.split() for line in lines if "transformer " in line and "reference" in line]
    print(f"{decibels:.1f} dB")
    assert decibels >= 43
    assert [int(row[-6]) < 0.6 * whole for row in rows] == [True, True]


@pytest.mark.parametrize("degree", ["ulysses_degree", pytest.param("cfg_parallel_size", marks=pytest.mark.exhaustive)])
def test_sequence_and_cfg_parallelism_give_one_cards_image(degree, small, monkeypatch, capfd):
    guidance = {"true_cfg_scale": 4.0, "negative_prompt": "blurry"} if degree == "cfg_parallel_size" else {}
    with engine(small, quantization="int8") as one:
        expected = one.paint(**guidance)
    monkeypatch.setenv("SOFTCARD_COUNT", "2")
    capfd.readouterr()
    with engine(small, quantization="int8", lowvram={"vram": "100MiB", "size": "128x128"}, **{degree: 2}) as two:
        assert psnr(expected, two.paint(**guidance)) >= 43
    assert "".join(capfd.readouterr()).count("Loaded in") == 2
