"""Many swaps under load, through the real server."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from liveloop_policies.language.checkpoint import COMPONENT
from tests.engines.driving import SIZES, files_of, process_of, settings_for
from tests.policies.helpers import start_scorer
from tests.serving import ENDLESS, HELLO, POLICY, largest_gap, plain_version, publish
from tests.tiny_models import build_tiny_model
from tests.waiting import wait_for

SWAPS, CLIENTS = 200, 2
CHECKED = (1, SWAPS // 2, SWAPS)


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    """A version of it has about a megabyte, so that a leak of versions stands out from the noise."""
    return build_tiny_model(tmp_path_factory.mktemp("wide"), **SIZES, intermediate_size=512)


def bytes_under(paths):
    total = 0
    for path in paths:
        with suppress(FileNotFoundError):  # collected meanwhile
            total += bytes_under(list(path.iterdir())) if path.is_dir() else path.stat().st_size
    return total


@pytest.mark.long
@pytest.mark.timeout(600)
@pytest.mark.parametrize("rank", [64, 0], ids=["lora", "full"])
def test_200_swaps_under_streaming_load_fail_no_request_and_level_off(
    engine, rank, wide_model, start_server, tmp_path
):
    train = {"lora_rank": rank}
    server = start_server(model=wide_model, **settings_for(engine, train=train, release={"keep": 4}))
    scorer, sampler = start_scorer(wide_model, train=train), server.policy.sampler
    processes = [psutil.Process(), *([process_of(sampler)] if engine == "vllm" else [])]
    done, answered, latest = threading.Event(), [], {}

    def keep_asking(number):
        options = {
            "max_tokens": 3 + number,
            "seed": number,
            "logit_bias": ENDLESS,
            "extra_body": {"top_k": 20},
        }
        while not done.is_set():
            chunks = list(
                server.openai.chat.completions.create(model=POLICY, messages=HELLO, stream=True, **options)
            )
            assert chunks[-1].choices[0].finish_reason == "length"
            (version,) = {chunk.policy_version for chunk in chunks}
            answered.append(version)
            latest[version] = chunks[0].id

    memory, disk, checked = [], [], {}
    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(keep_asking, number) for number in range(CLIENTS)]
        try:
            for version in range(1, SWAPS + 1):
                weights = publish(server.policy, scorer)
                wait_for(lambda: version in latest or any(c.done() for c in clients), "an answer")  # noqa: B023
                disk.append(bytes_under([tmp_path / "store", *files_of(sampler)]))
                if version in CHECKED:
                    checked[version] = weights
                    gc.collect()
                    memory.append(sum(process.memory_info().rss for process in processes))
        finally:
            done.set()
    for client in clients:
        client.result()

    assert set(answered) >= set(range(1, SWAPS + 1))
    wait_for(lambda: server.books()["logged"] == len(answered), "every answer's record")
    gap = max(
        largest_gap(server.inference(latest[v]), plain_version(wide_model, checked[v])) for v in CHECKED
    )
    size = sum(tensor.nbytes for tensor in weights.components[COMPONENT].tensors.values())
    early, late = max(disk[: SWAPS // 2]), max(disk[SWAPS // 2 :])
    print(
        f"\n{engine}, rank {rank}: {len(answered)} requests, largest gap {gap:.2g}; "
        f"{size / 1e6:.1f} MB a version; "
        f"memory at swaps {CHECKED} {[round(rss / 1e6) for rss in memory]} MB; "
        f"most disk in each half {early / 1e6:.1f} and {late / 1e6:.1f} MB"
    )
    assert gap < 1e-4
    assert memory[2] - memory[1] < size * SWAPS / 2 / 3, "a third of what keeping each version would take"
    assert late <= early + 3 * size
