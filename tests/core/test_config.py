import re

import pytest

from liveloop_core.config import MAX_CONFIG_BYTES, config_for_model, load_config, parse_config
from liveloop_core.errors import ConfigError
from liveloop_core.redis.connection import connect, without_password
from liveloop_core.units import format_duration, parse_duration

MINIMAL = '[policies.assistant]\nkind = "language"\nmodel = "owner/name"\n'
FULL = (
    MINIMAL
    + '[policies.assistant.rewards]\nwindow = "90m"\nmissing = -1\nweights = { "größe" = 2, cost = -0.5 }\n'
    + '[policies.assistant.train]\nalgorithm = "grpo"\nlearning_rate = 0\n'
)


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "liveloop.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path)

    return load


def test_only_kind_and_model_are_required(load):
    policy = load(MINIMAL).policies["assistant"]
    assert (policy.model, policy.train.algorithm, policy.release.mode) == ("owner/name", "auto", "auto")
    assert (policy.rewards.window, policy.rewards.missing) == (3600, "drop")


def test_values_are_read(load):
    policy = load(FULL).policies["assistant"]
    assert (policy.rewards.window, policy.rewards.missing) == (5400, -1)
    assert policy.rewards.weights == {"größe": 2, "cost": -0.5}
    assert (policy.train.algorithm, policy.train.learning_rate) == ("grpo", 0)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_bom_or_crlf_reads_like_a_clean_file(load, encoding, newline):
    assert load(FULL.replace("\n", newline).encode(encoding)) == load(FULL)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_refused_with_the_remedy(load, encoding):
    with pytest.raises(ConfigError, match="save it as UTF-8"):
        load(FULL.encode(encoding))


@pytest.mark.parametrize(
    ("section", "line", "message"),
    [
        (
            "train",
            "learning_rte = 1",
            "assistant.train: unknown key 'learning_rte'; did you mean 'learning_rate'?",
        ),
        ("release", "xyz = 1", "unknown key 'xyz'; it takes mode"),
        ("trian", "seed = 1", "did you mean 'train'?"),
        ("train", 'algorithm = "dpo"', "'cispo' or 'gspo', not 'dpo'"),
        ("train", "learning_rate = nan", "train.learning_rate"),
        ("train", "learning_rate = -1.0", "train.learning_rate"),
        ("train", 'batch_size = "32"', "train.batch_size"),
        ("train", "batch_size = 1", "train.batch_size"),
        ("rewards", 'window = "1 hour"', "'1 hour' is not a duration"),
        ("rewards", 'window = "-5s"', "'-5s' is not a duration"),
        ("rewards", 'window = "0s"', "rewards.window"),
        ("rewards", 'window = "400d"', "rewards.window"),
        ("rewards", "window = true", "rewards.window"),
        ("rewards", 'missing = "zero"', "must be \"drop\" or a number, not 'zero'"),
        ("rewards", "missing = true", 'must be "drop" or a number'),
        ("rewards", "missing = inf", "rewards.missing"),
        ("rewards", "weights = { a = nan }", "rewards.weights.a"),
    ],
)
def test_a_wrong_setting_is_named(load, section, line, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        load(f"{MINIMAL}[policies.assistant.{section}]\n{line}\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "policies: Field required"),
        ("[policies]\n", "policies"),
        ("policies = 3\n", "policies"),
        (MINIMAL.replace("assistant", '"a/b"'), "the policy name 'a/b'"),
        (MINIMAL + "oops\n", "not valid TOML.*line 4"),
        pytest.param("a = " + "[" * 100_000, "not valid TOML", id="endless nesting"),
        pytest.param("a = " + "9" * 10_000, "not valid TOML", id="endless integer"),
        pytest.param(MINIMAL + "#" * MAX_CONFIG_BYTES, "is larger than", id="too large"),
    ],
)
def test_a_wrong_file_is_named(load, content, message):
    with pytest.raises(ConfigError, match=rf"liveloop\.toml.*{message}"):
        load(content)


def test_a_file_of_exactly_the_limit_is_read(load):
    assert load(MINIMAL.ljust(MAX_CONFIG_BYTES, "#")) == load(MINIMAL)


def test_a_missing_file_or_a_folder_is_named(tmp_path):
    for path in (tmp_path / "absent.toml", tmp_path):
        with pytest.raises(ConfigError, match=re.escape(f"cannot read {path}")):
            load_config(path)


def test_a_relative_model_folder_is_found_beside_the_config(load, tmp_path):
    (tmp_path / "owner" / "name").mkdir(parents=True)
    assert load(MINIMAL).policies["assistant"].model == str((tmp_path / "owner" / "name").resolve())


@pytest.mark.parametrize("model", ["~no-such-user/model", "x" * 300], ids=["unknown user", "overlong"])
def test_a_model_that_cannot_be_a_folder_is_left_as_it_is(load, model):
    assert load(MINIMAL.replace("owner/name", model)).policies["assistant"].model == model


@pytest.mark.parametrize(
    ("model", "name"),
    [("owner/Small-1.5B", "Small-1.5B"), ("models/my model/", "my-model"), ("模型", "model")],
)
def test_a_bare_model_names_its_policy(model, name):
    assert list(config_for_model(model).policies) == [name]


def test_the_printed_config_reads_back(load):
    config = load(FULL)
    assert parse_config(config.model_dump(mode="json")) == config


@pytest.mark.parametrize(
    ("text", "seconds", "printed"),
    [
        ("0s", 0, "0s"),
        ("250ms", 0.25, "0.25s"),
        ("0.01ms", 1e-5, "0.00001s"),
        ("90s", 90, "90s"),
        (" 10 m ", 600, "10m"),
        ("1.5h", 5400, "90m"),
        ("48h", 172800, "2d"),
    ],
)
def test_durations(text, seconds, printed):
    assert parse_duration(text) == pytest.approx(seconds)
    assert format_duration(seconds) == printed
    assert parse_duration(printed) == pytest.approx(seconds)


def test_a_wrong_redis_url_is_named_without_its_password():
    with pytest.raises(ConfigError, match=r"'http://127\.0\.0\.1:1' is not a Redis URL") as raised:
        connect("http://user:secret@127.0.0.1:1")
    assert "secret" not in str(raised.value)
    assert without_password("redis://:p@ss@host:1/0?password=secret") == "redis://host:1/0"
