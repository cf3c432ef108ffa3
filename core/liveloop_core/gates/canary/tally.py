"""The evidence of an experiment, as it is stored."""

import json
from dataclasses import asdict, dataclass, field

from liveloop_core.formats import FORMAT, require_known
from liveloop_core.gates.canary.outcomes import Metrics
from liveloop_core.gates.canary.sequential import Moments
from liveloop_core.versions.decisions import Json


@dataclass
class Side:
    units: int = 0
    metrics: dict[str, Moments] = field(default_factory=dict)

    def __getitem__(self, metric: str) -> Moments:
        return self.metrics.get(metric) or Moments()


@dataclass
class Tally:
    number: int  # of the trial; for the holdback, the version that was served at the last look
    began_ms: int
    cursor: str  # where to read the records again: every unit that began before it is counted
    through_ms: int = 0  # when the last of those began
    waiting: int = 0
    repeats: int = 0  # requests and steps that were passed over, as their unit had been counted
    treated: Side = field(default_factory=Side)
    control: Side = field(default_factory=Side)
    before: Json | None = None  # what the holdback's last period found

    @classmethod
    def begin(cls, number: int, began_ms: int) -> "Tally":
        return cls(number, began_ms, str(began_ms))

    def add(self, is_treated: bool, began_ms: int, metrics: Metrics) -> None:
        side = self.treated if is_treated else self.control
        self.through_ms = began_ms
        side.units += 1
        for name, value in metrics.items():
            side.metrics.setdefault(name, Moments()).add(value)

    def encode(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)})

    @classmethod
    def decode(cls, text: bytes) -> "Tally":
        fields = json.loads(text)
        require_known("an experiment", fields.pop("format"))
        for name in ("treated", "control"):
            metrics = {metric: Moments(**own) for metric, own in fields[name]["metrics"].items()}
            fields[name] = Side(fields[name]["units"], metrics)
        return cls(**fields)
