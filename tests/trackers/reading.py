"""What a tracker has, by its own classes. As a program it prints that, since the clients patch a process."""

import json
import struct
import sys
from collections import defaultdict
from pathlib import Path

_BLOCK = 32768  # W&B's file is a log in LevelDB's format
_HEADER = struct.Struct("<IHB")
_WHOLE, _LAST = 1, 4


def tensorboard(folder):
    """Each gives {run: {figure: [[step, time in ms, value], ...]}}."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    runs = {}
    for run in Path(folder).iterdir():
        events = EventAccumulator(str(run)).Reload()
        runs[run.name] = {
            name: [[own.step, round(own.wall_time * 1000), own.value] for own in events.Scalars(name)]
            for name in events.Tags()["scalars"]
        }
    return runs


def mlflow(folder):
    from mlflow import MlflowClient

    client = MlflowClient(Path(folder).as_uri())
    runs = {}
    for run in client.search_runs([client.get_experiment_by_name("liveloop").experiment_id]):
        assert run.info.status == "FINISHED"
        runs[f"{run.info.run_name}-{run.info.run_id}"] = {
            name: [
                [own.step, own.timestamp, own.value]
                for own in client.get_metric_history(run.info.run_id, name)
            ]
            for name in run.data.metrics
        }
    return runs


def wandb(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    runs = defaultdict(lambda: defaultdict(list))
    for path in Path(folder).glob("offline-run-*/*.wandb"):
        records = [Record.FromString(data) for data in _entries(path.read_bytes())]
        kinds = {record.WhichOneof("record_type") for record in records}
        assert not kinds & {"environment", "stats", "output", "output_raw", "artifact"}, kinds
        run = next(record.run for record in records if record.HasField("run"))
        assert (run.project, run.host, run.git.commit, run.git.remote_url) == ("liveloop", "", "", "")
        for record in filter(lambda record: record.HasField("history"), records):
            row = {
                item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item
            }
            for name in filter(lambda name: not name.startswith("_"), row):
                point = [record.history.step.num, round(row["_timestamp"] * 1000), row[name]]
                runs[f"{run.display_name}-{run.run_id}"][name].append(point)
    return {run: {name: sorted(points) for name, points in curves.items()} for run, curves in runs.items()}


def _entries(data):
    at = len(b":W&B") + 3
    entry = b""
    while at + _HEADER.size <= len(data):
        _, size, kind = _HEADER.unpack_from(data, at)
        at += _HEADER.size + size
        entry += data[at - size : at]
        if kind in (_WHOLE, _LAST):
            yield entry
            entry = b""
        if -at % _BLOCK < _HEADER.size:
            at += -at % _BLOCK


if __name__ == "__main__":
    print(json.dumps({"mlflow": mlflow, "wandb": wandb}[sys.argv[1]](sys.argv[2])))
