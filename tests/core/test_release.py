import pytest

from liveloop_core.config import ReleaseConfig
from liveloop_core.errors import Conflict
from liveloop_core.versions.release import MAX_HISTORY, pin, previous, publish, resume, roll_back
from liveloop_proto.v1.version_pb2 import Release

AUTO, MANUAL = ReleaseConfig(), ReleaseConfig(mode="manual")


def published(count, config=AUTO):
    release = Release()
    for version in range(1, count + 1):
        release = publish(release, version, config)
    return release


def test_new_versions_are_followed():
    assert published(3) == Release(version=3, head=3, latest=3, history=[0, 1, 2], stored=[1, 2, 3])


def test_in_manual_mode_only_a_pin_moves_serving():
    release = published(2, MANUAL)
    assert release == Release(version=0, head=2, latest=2, stored=[1, 2])
    assert resume(pin(release, 1), MANUAL) == Release(version=1, head=2, latest=2, history=[0], stored=[1, 2])


def test_a_pin_holds_serving_while_training_goes_on():
    release = publish(pin(published(2), 1), 3, AUTO)
    assert (release.version, release.head, release.pinned) == (1, 3, True)
    release = resume(release, AUTO)
    assert (release.version, release.pinned, previous(release)) == (3, False, 1)


def test_each_rollback_goes_further_back_and_rewinds_training():
    release = published(2)
    for rewinds, version in enumerate([1, 0], 1):
        release = roll_back(release, previous(release))
        assert (release.version, release.head, release.latest, release.rewinds) == (
            version,
            version,
            2,
            rewinds,
        )
    with pytest.raises(Conflict, match="nothing was released before version 0"):
        previous(release)


def test_a_version_that_was_rolled_back_is_not_returned_to():
    release = publish(roll_back(published(3), 2), 4, AUTO)
    assert (release.version, previous(release)) == (4, 2)
    assert resume(roll_back(release, 2), AUTO).version == 2


def test_a_rollback_may_name_a_version_that_was_never_served():
    release = roll_back(pin(published(3, MANUAL), 3), 2)
    assert (release.version, release.head, release.pinned, list(release.history)) == (2, 2, True, [0])


def test_the_history_is_bounded():
    assert list(published(MAX_HISTORY + 10).history) == list(range(10, MAX_HISTORY + 10))


def test_decisions_leave_their_input_alone():
    release = published(2)
    publish(release, 3, AUTO), pin(release, 1), resume(release, AUTO), roll_back(release, 0)
    assert release == published(2)
