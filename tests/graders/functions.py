"""Reward functions for the tests. They run in workers of their own."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path


def scripted(answer):
    """Does what the request's metadata says."""
    return eval(answer["metadata"].get("do", "1"), globals(), {"answer": answer})


async def later(answer):
    print("a function may print")
    return len(answer["text"])


def two(first, second):
    return 0


def keep(answer):
    with open(answer["metadata"]["file"], "a", encoding="utf-8") as file:
        file.write(json.dumps(answer) + "\n")
    return answer["index"]


def hang(path):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    Path(path).write_text(f"{os.getpid()} {child.pid}\n", encoding="utf-8")
    time.sleep(600)


def wait_for_file(path):
    while not os.path.exists(path):
        time.sleep(0.01)
    return 1


def begins_with_a_letter(answer):
    if "constant" in answer["metadata"]:
        return answer["metadata"]["constant"]
    return answer["text"].strip()[:1].isalpha()
