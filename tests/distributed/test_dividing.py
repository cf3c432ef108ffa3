"""How answers, states and messages are divided among ranks. No second process is needed."""

import json
import random
from hashlib import sha256
from itertools import combinations, pairwise
from pathlib import Path

import pytest
import safetensors.torch
import torch

from liveloop_core.errors import BadVersion, UnknownFormat
from liveloop_core.versions.store import Store
from liveloop_policies.interfaces import Answer
from liveloop_policies.micro_batches import Cost, positions, total
from liveloop_proto.v1.record_pb2 import Record
from liveloop_proto.v1.tensor_pb2 import Blob
from liveloop_trainer.distributed import messages
from liveloop_trainer.distributed.balance import deal
from liveloop_trainer.distributed.launch import is_distributed, is_follower
from liveloop_trainer.learner.shards import read_shards, write_shard
from tests.trainer.serving import assert_identical


def largest_of_every_cut(costs, pieces):
    for cuts in combinations(range(1, len(costs)), pieces - 1):
        runs = [costs[start:stop] for start, stop in pairwise([0, *cuts, len(costs)])]
        yield max(run[0].alone + sum(cost.added for cost in run[1:]) for run in runs)


@pytest.mark.parametrize("ranks", [2, 3])
def test_no_other_cut_has_fewer_rounds_or_a_smaller_largest_micro_batch(ranks):
    chance = random.Random(0)
    for _ in range(50):
        sizes = [chance.randint(1, 30) for _ in range(chance.randint(1, 9))]
        shared = [0, *(chance.randrange(min(pair)) for pair in pairwise(sizes))]
        costs = [Cost(at, size, size - shared[at], 1) for at, size in enumerate(sizes)]
        rounds, limit = deal(costs, 40, ranks), 40
        batches = [batch for each in rounds for batch in each]
        assert sorted(at for batch in batches for at in positions(batch)) == list(range(len(costs)))
        best = [min(largest_of_every_cut(costs, min(len(costs), ranks * count))) for count in range(1, 6)]
        assert len(rounds) == 1 + next(at for at, largest in enumerate(best) if largest <= limit)
        assert max(map(total, batches)) == best[len(rounds) - 1]


def test_answers_to_one_prompt_stay_on_one_rank():
    costs = [Cost(at, 105, 5 if at % 4 else 105, 1) for at in range(8)]
    assert [list(map(positions, each)) for each in deal(costs, 2048, 2)] == [[[0, 1, 2, 3], [4, 5, 6, 7]]]


def test_answers_that_make_other_passes_never_meet_and_long_ones_do():
    costs = [
        Cost(at, size, None, passes) for at, (size, passes) in enumerate([(90, 1), (1, 1), (1, 2), (80, 1)])
    ]
    assert [list(map(positions, each)) for each in deal(costs, 10, 2)] == [[[0], [3]], [[1]], [[2]]]


STATE = {"wide": torch.arange(22.0).view(11, 2), "short": torch.ones(1, 3), "step": torch.tensor(7.0)}


def rows_of(rank, ranks):
    """By torch.chunk, as FSDP has it."""

    def rows(tensor):
        return [*tensor.chunk(ranks), *[tensor[:0]] * ranks][rank].clone() if tensor.ndim else tensor

    return {name: rows(tensor) for name, tensor in STATE.items()}


def write(store, ranks):
    return [write_shard(store, "a", rows_of(rank, ranks), {"wide": 11, "short": 1}) for rank in range(ranks)]


@pytest.mark.parametrize("writers", [2, 3, 8])
def test_any_number_of_ranks_reads_what_any_number_wrote(store, writers):
    shards = write(store, writers)
    for readers in (1, 2, 3, 5, 13):
        for rank in range(readers):
            assert_identical(read_shards(store, shards, rank, readers), rows_of(rank, readers))


def test_shards_of_format_1_open_for_good():
    """Never write the files in `golden/` again: add to them."""
    folder = Path(__file__).with_name("golden")
    files = [(path.name, path.read_bytes()) for path in sorted(folder.glob("*-of-3.safetensors"))]
    shards = [Blob(path=name, size=len(data), sha256=sha256(data).hexdigest()) for name, data in files]
    assert_identical(read_shards(Store(str(folder)), shards), STATE)


def test_a_rank_reads_only_the_shards_that_it_needs_and_names_a_bad_one(store):
    shards = write(store, 4)
    with pytest.raises(BadVersion, match="is not shard 0 of 4"):
        read_shards(store, shards[::-1])
    store.delete(shards[0].path)
    assert_identical(read_shards(store, shards, 1, 2), rows_of(1, 2))
    with pytest.raises(BadVersion, match="is missing"):
        read_shards(store, shards, 0, 2)
    with pytest.raises(BadVersion, match="is not a shard"):
        read_shards(store, [store.put("a", safetensors.torch.save(STATE), "")])
    later = safetensors.torch.save(STATE, {"format": "2", "rows": json.dumps({})})
    with pytest.raises(UnknownFormat):
        read_shards(store, [store.put("a", later, "")])


def test_a_message_holds_a_shared_record_once_and_nothing_that_would_need_a_pickle():
    record = Record(id="x" * 10_000)
    sent = [[Answer(record, at) for at in range(8)], STATE | {"half": torch.ones(0, 2).bfloat16()}, Record()]
    answers, tensors, blank = messages.decode(data := messages.encode(sent))
    assert (answers, blank) == (sent[0], Record()) and len(data) < 12_000
    assert_identical(tensors, sent[1])
    with pytest.raises(TypeError, match="a Random cannot be sent"):
        messages.encode(random.Random())


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"WORLD_SIZE": "2", "RANK": "1"}, (False, False)),
        ({"WORLD_SIZE": "1", "RANK": "0", "TORCHELASTIC_RUN_ID": "a"}, (False, False)),
        ({"WORLD_SIZE": "2", "RANK": "0", "TORCHELASTIC_RUN_ID": "a"}, (True, False)),
        ({"WORLD_SIZE": "2", "RANK": "1", "TORCHELASTIC_RUN_ID": "a"}, (True, True)),
    ],
)
def test_only_several_processes_of_torchrun_are_ranks(monkeypatch, environment, expected):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert (is_distributed(), is_follower()) == expected
