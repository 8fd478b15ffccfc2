import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import server

pytestmark = pytest.mark.slow
SCRIPT = Path(__file__).parents[2] / "scripts/gpu_checks.py"
BARE = """
import runpy, sys
sys.modules.update(dict.fromkeys(["vllm", "diffusers", "transformers", "accelerate", "torchao", "llvmlite", "wrapt"]))
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def verdicts(command, env):
    done = subprocess.run([sys.executable, *command], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return [line.split()[0] for line in done.stdout.splitlines() if line.startswith(("ok", "FAIL"))]


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs an NVIDIA card")
def test_the_gpu_checks_pass():
    assert verdicts([SCRIPT], server.environment()) == ["ok"] * 5


def test_the_gpu_checks_run_with_torch_alone_on_the_software_card():
    assert verdicts(["-c", BARE, SCRIPT, "--width", "128"], server.environment(card_mib=1000)) == ["ok"] * 5
