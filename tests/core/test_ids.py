import pytest

from liveloop_core.log.ids import InferenceId


@pytest.mark.parametrize("policy", ["a", "Small-1.5B_x", "a-" + "0" * 40, "p" * 64])
@pytest.mark.parametrize(("choices", "captured", "greedy"), [(1, True, False), (255, False, True)])
def test_an_id_describes_itself(policy, choices, captured, greedy):
    made = InferenceId(policy, choices, captured, greedy)
    assert InferenceId.parse(str(made)) == made


def test_ids_made_in_one_millisecond_differ():
    assert len({str(InferenceId("a", created_ms=1)) for _ in range(1000)}) == 1000


def test_any_changed_or_lost_character_is_noticed():
    text = str(InferenceId("assistant"))
    for at, character in enumerate(text):
        assert InferenceId.parse(text[:at] + ("1" if character == "0" else "0") + text[at + 1 :]) is None
        assert InferenceId.parse(text[:at] + text[at + 1 :]) is None


@pytest.mark.parametrize(
    "text", ["", "chatcmpl-123", "ll1-", "\ud800", str(InferenceId("a", 1, created_ms=0, nonce=b"")) + "\n"]
)
def test_other_text_is_no_id(text):
    assert InferenceId.parse(text) is None
