import pytest

from liveloop import Client
from tests.guides.machines import InProcess, Machine, at_work
from tests.guides.reader import Reader


@pytest.fixture(params=["threads", pytest.param("processes", marks=pytest.mark.long)])
def machine(request, redis, shared_redis, tmp_path, monkeypatch):
    machine = InProcess(shared_redis.url, monkeypatch) if request.param == "threads" else Machine()
    with at_work(machine, tmp_path):
        yield machine


@pytest.fixture
def read(machine, request):
    """Opens a guide, which the test must then follow to its end."""
    readers = []

    def read(name, swaps):
        readers.append(Reader(name, machine, swaps))
        return readers[-1]

    failures = request.session.testsfailed
    yield read
    for reader in readers:
        for value in reader.names.values():
            if isinstance(value, Client):
                value.close()
    if request.session.testsfailed == failures:
        assert all(reader.is_done for reader in readers), "the test has left blocks of its guide unread"
