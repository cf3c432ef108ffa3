import json

import pytest

from liveloop_core.config import parse_config
from liveloop_core.errors import ConfigError

MODEL = {"kind": "diffusion", "model": "m"}
WORKFLOW = {"kind": "workflow", "stages": ["a", "b"]}


def parse(**tables):
    return parse_config({"policies": {"a": MODEL, "b": MODEL} | tables})


def test_a_workflows_tables_are_defaults_for_its_stages():
    own, shared = (
        {"train": {"learning_rate": 0.5}},
        {"train": {"lora_rank": 0}, "release": {"mode": "manual"}},
    )
    config = parse(a=MODEL | own, w=WORKFLOW | shared)
    assert [config.policies[name].train.learning_rate for name in "ab"] == [0.5, 3e-4]
    assert (config.policies["a"].train.lora_rank, config.policies["b"].release.mode) == (0, "manual")
    assert parse_config(json.loads(config.model_dump_json())) == config


@pytest.mark.parametrize(
    ("tables", "words"),
    [
        ({"w": WORKFLOW | {"stages": ["a", "c"]}}, "'c' of w is no diffusion policy"),
        ({"w": WORKFLOW | {"stages": ["a", "w"]}}, "'w' of w is no diffusion policy"),
        ({"w": WORKFLOW | {"stages": ["a", "a"]}}, "twice"),
        ({"w": WORKFLOW | {"stages": "a"}}, "stages"),
        ({"w": WORKFLOW | {"frozen": ["c"]}}, "not among the stages"),
        ({"w": WORKFLOW | {"train": {"seed": 1}}, "x": WORKFLOW | {"train": {"seed": 2}}}, "train.seed"),
        ({"a": MODEL | {"explore": {"window": [2, 2]}}}, "must hold a step"),
        ({"a": MODEL | {"train": {"layers": "("}}}, "regular expression"),
        ({"a": MODEL | {"train": {"algorithm": "ppo"}}}, "flow_grpo"),
        (
            {"a": MODEL | {"rewards": {"judges": {"j": {"url": "http://h", "model": "m", "rubric": "r"}}}}},
            "judge",
        ),
    ],
)
def test_a_mistake_is_named(tables, words):
    with pytest.raises(ConfigError, match=words):
        parse(**tables)
