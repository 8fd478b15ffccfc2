"""Read a page of `recipes/`."""

import re
import shlex


def read(text):
    """The words of its one command, and its figures in MiB by their labels."""
    (command,) = map(shlex.split, re.findall(r"^vllm serve .*", text, re.MULTILINE))
    figures = {name: int(value.replace(",", "")) for name, value in re.findall(r"\| (.+?) \| ([\d,]+) MiB", text)}
    return command, figures
