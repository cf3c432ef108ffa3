"""Follows a guide: saves its files, types its commands, runs its Python and compares the output."""

import io
import os
import re
import shlex
import subprocess
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from tests.ports import reserved_port

ROOT = Path(__file__).parents[2]
GUIDES = ROOT / "docs" / "guides"
PORTS = (8000, 8001, 50051, 50052, 9100, 6379)

# The only blocks that are not run, each with the reason and what is checked in its place.
NOT_RUN = {
    'pip install ".[all]"': "it needs an index; the extra must be declared",
    'pip install ".[all]" openai': "the same",
    'pip install ".[vllm]" openai': "the same",
    "pip install . -r examples/recipes/requirements.txt\npython examples/recipes/with_langchain.py": (
        "tests/recipes runs the recipe in the frameworks' own environment; the files must exist"
    ),
    "vllm serve Qwen/Qwen3-8B --enable-lora --lora-modules assistant=./adapter": (
        "tests/engines/test_guides.py runs it in vLLM's own environment; peft must load the adapter"
    ),
}


@dataclass(frozen=True)
class Block:
    language: str
    text: str
    file: str | None  # under which the sentence before it says to save it


def blocks_of(name):
    page = (GUIDES / f"{name}.md").read_text()
    found = re.findall(r"(?:Save\sthis\sas\s`(\S+)`:\n\n)?^```(\w*)\n(.*?)\n```$", page, re.M | re.S)
    assert 2 * len(found) == len(re.findall(r"```|~~~", page)), "a block is indented, or fenced otherwise"
    return [Block(language, text, file or None) for file, language, text in found]


def shape(line):
    """Figures differ between models and between runs, and the words around them must not."""
    return " ".join(re.sub(r"\d[\d,]*(\.\d+)?", "0", line).replace("█", "").split())


class Reader:
    """`swaps` puts tiny models and small sizes in place of the guide's own."""

    def __init__(self, name, machine, swaps):
        self.machine = machine
        self.names = {}  # of the Python session
        self.output = ""  # of the last block that ran
        self._blocks = blocks_of(name)
        self._swaps = swaps
        for old in swaps:
            assert any(old in block.text for block in self._blocks), f"{old!r} is no longer in the guide"

    def through(self, words):
        """Follows the guide up to the next block that has these words, and returns what that prints."""
        while True:
            block = self._blocks.pop(0)
            self._follow(block)
            if words in block.text and block.language != "text":
                return self.output

    def finish(self):
        while self._blocks:
            self._follow(self._blocks.pop(0))

    def leave(self):
        """For a guide that only prepares another."""
        self._blocks.clear()

    @property
    def is_done(self):
        return not self._blocks

    def adapted(self, text):
        for old, new in self._swaps.items():
            text = text.replace(old, str(new))
        ports = self.machine.ports
        return re.sub(
            rf"(?<=[: ])({'|'.join(map(str, PORTS))})\b", lambda port: str(ports[int(port[0])]), text
        )

    def _follow(self, block):
        if block.text in NOT_RUN:
            return
        text = self.adapted(block.text)
        if block.file:
            Path(block.file).write_text(text + "\n", encoding="utf-8")
        elif block.language == "text":
            self._compare(block.text)
        else:
            assert block.language in ("sh", "python"), f"nothing runs this block:\n{block.text}"
            with redirect_stdout(io.StringIO()) as printed:
                try:
                    exec(text, self.names) if block.language == "python" else self._type(text)
                finally:
                    self.output = printed.getvalue()
            print(f"{text.splitlines()[-1]}\n{self.output[-2000:]}")

    def _compare(self, shown):
        printed = set(map(shape, self.output.splitlines()))
        for line in filter(None, shown.splitlines()):
            assert shape(line) in printed, f"the guide shows {line!r}, but the output is:\n{self.output}"

    def _type(self, text):
        for command in re.split(r"(?<![\\|])\n", text):
            program, *words = shlex.split(command.replace("\\\n", ""))
            if program == "liveloop":
                self.machine.liveloop(words)
            elif program == "redis-server":
                self.machine.start_redis(words)
            else:
                self._in_bash(command)
        self.machine.wait_until_started()

    def _in_bash(self, command):
        """The variables that it sets stay for later commands, as in one shell."""
        script = f"set -aeo pipefail\n{command}\nenv -0 > .variables"
        done = subprocess.run(["bash", "-c", script], capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, f"{command}\n{done.stderr}"
        print(done.stdout, end="")
        os.environ.update(
            pair.split("=", 1) for pair in Path(".variables").read_text(encoding="utf-8").split("\0") if pair
        )


def free_ports():
    return {port: reserved_port() for port in PORTS}
