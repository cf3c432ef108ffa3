"""Reward functions for the gates' tests. They run in workers of their own."""

import json


def scripted(answer):
    """Keeps what it is given, and does what the row says."""
    with open(answer["metadata"]["log"], "a", encoding="utf-8") as log:
        log.write(json.dumps(answer) + "\n")
    return eval(answer["metadata"].get("do", "1"), {"answer": answer})


def ten(answer):
    return 10
