import pytest


@pytest.fixture(autouse=True)
def quick_cloning(monkeypatch, request):
    """These tasks are so easy that a few long steps learn them."""
    if not request.node.get_closest_marker("long"):
        monkeypatch.setattr("liveloop_policies.control.demonstrations.cloning._RATE", 0.03)
        monkeypatch.setattr("liveloop_policies.control.demonstrations.cloning._MOST_ROUNDS", 4)
