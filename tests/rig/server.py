"""The real `vllm serve MODEL --omni` on loopback, with its memory read from outside."""

import base64
import contextlib
import io
import os
import re
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections import namedtuple
from pathlib import Path

import httpx
import psutil
from PIL import Image

RIG = Path(__file__).parent
LOCAL = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
LOADED = re.compile("Model runner: Initialization complete|dummy run to warm up")
Gauge = namedtuple("Gauge", "other allocated reserved most_reserved fullest refusals lost_workspaces")


def environment(card_mib=None, hollow=False, next_diffusers=False):
    """For a child process. With no `card_mib`, it sees the machine's own card, if any."""
    env = {key: value for key, value in os.environ.items() if not key.startswith("SOFTCARD_")} | LOCAL
    paths = [RIG.parents[1]] + [Path(sys.prefix, "diffusers-next")] * next_diffusers + [RIG] * (card_mib is not None)
    paths += [RIG / "startup"] * ("PYTEST_VERSION" in env)
    env["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env["PATH"]])
    env["HUMMING_DISABLE_PARALLEL_BUILD"] = "1"  # or each import of vLLM starts two processes, to build for CUDA
    env.setdefault("TORCH_EXTENSIONS_DIR", str(Path(sys.prefix, "softcard-build")))
    return env | ({"SOFTCARD_MIB": str(card_mib)} if card_mib else {}) | ({"SOFTCARD_HOLLOW": "1"} if hollow else {})


def make_pipeline(out, size, *flags):
    """vLLM-Omni's diffusers lacks Qwen-Image-2.1, so a newer one writes it."""
    command = [sys.executable, RIG / "make_pipeline.py", out, "--size", size, *flags]
    subprocess.run(command, env=environment(next_diffusers=True), check=True)
    return Path(out)


def make_family(out, *arguments):
    subprocess.run([sys.executable, RIG / "make_family.py", out, *arguments], env=environment(), check=True)
    return Path(out)


class Server:
    def __init__(self, model, flags, card_mib, out, hollow=False, env=None, timeout=900):
        self._command = ["vllm", "serve", str(model), "--omni", "--host", "127.0.0.1", *flags]
        self._env = environment(card_mib, hollow) | {"HF_HUB_OFFLINE": "1", "VLLM_LOGGING_COLOR": "0"} | (env or {})
        self._timeout = timeout
        self._children, self._children_found = [], 0
        out.mkdir(parents=True, exist_ok=True)
        self._log = out / "serve.log"
        self.peaks = {"card_mib": 0, "host_mib": 0, "load_card_mib": None, "load_host_mib": None}

    def __enter__(self):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self._gauges = tempfile.TemporaryDirectory()
        with self._log.open("w") as log:
            self._process = psutil.Popen(
                [*self._command, "--port", str(port)], env=self._env | {"SOFTCARD_GAUGES": self._gauges.name},
                stdout=log, stderr=subprocess.STDOUT, start_new_session=True,
            )  # fmt: skip
        self._stop = threading.Event()
        self._watcher = threading.Thread(target=self._watch)
        self._watcher.start()
        self.client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=self._timeout, trust_env=False)
        return self

    def __exit__(self, *error):
        self._stop.set()
        self._watcher.join()
        self._sample()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self.client.close()
        self._gauges.cleanup()

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def first_error(self):
        lines = "\n".join(line for line in self.log.splitlines() if "WARNING" not in line)
        return next(iter(re.findall(r"\w*Error: .*", lines)), "")[:300]

    def wait_until_ready(self):
        deadline = time.monotonic() + self._timeout
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(httpx.TransportError):
                if self.client.get("/health").is_success:
                    return True
            time.sleep(0.5)
        return False

    def _gauge_files(self):
        return [path for path in Path(self._gauges.name).iterdir() if path.name.isdigit() and path.stat().st_size]

    def card(self):
        """The gauge of the fullest software card. Sizes are MiB."""
        gauges = [Gauge(*struct.unpack("<7Q", path.read_bytes())) for path in self._gauge_files()]
        gauge = max(gauges, key=lambda gauge: gauge.most_reserved, default=Gauge(*[0] * 7))
        return Gauge(*(size >> 20 for size in gauge[:5]), *gauge[5:])

    def run_other_program(self, mib):
        """From now on, another program holds this much of the card."""
        for path in self._gauge_files():
            with path.open("r+b") as gauge:
                gauge.write(struct.pack("<Q", mib << 20))

    def fail_next_attention(self, form):
        """With one of `softcard.out_of_memory.FORMS`."""
        Path(self._gauges.name, "out-of-memory").write_text(form)

    def poison_next(self, module_class):
        """Its next output is NaN. The server needs SOFTCARD_POISON in its environment."""
        Path(self._gauges.name, f"poison-{module_class}").touch()

    def host_mib(self):
        """Anonymous memory of the server and its children. Pinned memory counts; the software card does not."""
        statuses = "".join(Path(f"/proc/{process}/status").read_text() for process in self._family())
        return sum(map(int, re.findall(r"RssAnon:\s+(\d+)", statuses))) >> 10

    def _family(self):
        """Finding the children reads all of /proc, so that is done once a second. A child starts far more slowly."""
        if time.monotonic() > self._children_found + 1 or not all(map(psutil.pid_exists, self._children)):
            self._children = [child.pid for child in self._process.children(recursive=True)]
            self._children_found = time.monotonic()
        return [self._process.pid, *self._children]

    def _sample(self):
        with contextlib.suppress(psutil.Error, OSError):
            self.peaks["host_mib"] = max(self.peaks["host_mib"], self.host_mib())
        self.peaks["card_mib"] = self.card().most_reserved
        if self.peaks["load_card_mib"] is None and LOADED.search(self.log):
            self.peaks.update(load_card_mib=self.peaks["card_mib"], load_host_mib=self.peaks["host_mib"])

    def _watch(self):
        while not self._stop.wait(0.1):
            self._sample()

    def send(self, request, steps=2, prompt="a red fox in snow"):
        """`request` is WIDTHxHEIGHT, WIDTHxHEIGHT:N for an edit with N reference images, or WIDTHxHEIGHTxFRAMES."""
        size, _, references = request.partition(":")
        fields = {"prompt": prompt, "size": size, "num_inference_steps": steps, "seed": 2301}
        if size.count("x") == 2:
            size, _, frames = size.rpartition("x")
            return self.client.post("/v1/videos/sync", data=fields | {"size": size, "num_frames": frames})
        if not references:
            return self.client.post("/v1/images/generations", json=fields)
        picture = io.BytesIO()
        Image.effect_mandelbrot((512, 512), (-2, -1.5, 1, 1.5), 50).convert("RGB").save(picture, "PNG")
        files = [("image", (f"{n}.png", picture.getvalue(), "image/png")) for n in range(int(references))]
        return self.client.post("/v1/images/edits", data=fields, files=files)


def image_of(response):
    response.raise_for_status()
    return Image.open(io.BytesIO(base64.b64decode(response.json()["data"][0]["b64_json"])))
