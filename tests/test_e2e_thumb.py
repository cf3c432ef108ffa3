"""The thumb of the benchmark in free text."""

import pytest

from benchmarks.peers.e2e import states_the_facts

FACTS = (
    "name[Zizzi], eatType[pub], customer rating[1 out of 5], familyFriendly[no], near[Raja Indian Cuisine]"
)
RIGHT = "Zizzi, a pub near Raja Indian Cuisine, isn't for children and gets one out of five stars."


@pytest.mark.parametrize(
    ("answer", "complaint"),
    [
        (RIGHT, ""),
        (RIGHT.replace("a pub", "which is"), "It leaves out eatType: pub."),
        (RIGHT.replace("isn't", "is"), "It leaves out familyFriendly: no. It invents familyFriendly: yes."),
        (f"{RIGHT} It serves Indian food.", "It invents food: indian."),
        (RIGHT + " Do come." * 20, "It is too long."),
        (f"[{RIGHT}]", "It copies the list."),
    ],
)
def test_it_is_up_for_every_fact_and_nothing_else(answer, complaint):
    assert states_the_facts(answer, {"mr": FACTS}) == (not complaint, complaint)
