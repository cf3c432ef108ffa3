"""`doctor`, from top to bottom: the machine, the plan, and then a trial."""

import json
import platform
import sys
import time
from argparse import Namespace
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass, field
from typing import Any

import psutil

from liveloop import LiveloopError
from liveloop_cli.doctor import machine
from liveloop_cli.doctor.media_trial import MediaTrials
from liveloop_cli.doctor.trial import Examined, Trial, TrialFailed, run_trial, trial_config
from liveloop_cli.sandbox import config_place, running
from liveloop_cli.startup import read_config
from liveloop_core.config import Config, LanguageConfig, parse_config
from liveloop_core.errors import ConfigError
from liveloop_core.redaction import redact
from liveloop_policies.diffusion.memory.needs import Base
from liveloop_policies.folders import locate
from liveloop_policies.language.checkpoint import read_config as read_model_config
from liveloop_policies.memory.cards import GIB, gib, imagined_machine
from liveloop_policies.memory.plan import Plan, find_plan, smallest_plan
from liveloop_policies.memory.refusal import explain
from liveloop_policies.memory.start import make_wish


@dataclass
class Report:
    """Its fields are the JSON's."""

    fits: bool = False
    serving_gib: float = 0.0
    training_gib: float = 0.0
    max_context: int = 0
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    plan: list[str] = field(default_factory=list)
    trials: dict[str, dict[str, Any]] = field(default_factory=dict)
    peak_gib: dict[str, float] = field(default_factory=dict)

    def note(self, text: str) -> None:
        self.notes.append(redact(text))
        _say(f"Note: {text}.")


def doctor(arguments: Namespace) -> None:
    started = time.monotonic()
    if arguments.config:
        arguments.config = arguments.config.absolute()  # its paths must hold in a copy that lies elsewhere
    config = read_config(arguments)
    report = Report()
    with redirect_stdout(sys.stderr if arguments.json else sys.stdout):
        try:
            if not arguments.config:
                config = _as_its_family(config)
            _examine(config, arguments.gpu_memory, report)
        except (ConfigError, LiveloopError, TrialFailed) as error:
            report.problems.append(redact(str(error)))
        for problem in report.problems:
            _say(f"Problem: {problem}")
        if not report.problems:
            _say("No problem was found.")
    if arguments.json:
        print(json.dumps(asdict(report) | {"seconds": round(time.monotonic() - started, 1)}))
    if report.problems:
        raise SystemExit(1)


def _as_its_family(config: Config) -> Config:
    """A model that is only named is taken for a language model, unless it has a pipeline's index."""
    ((name, policy),) = config.policies.items()
    assert isinstance(policy, LanguageConfig)
    folder = locate(policy.model, policy.revision, ["model_index.json", "config.json"], [])
    if not (folder / "model_index.json").is_file():
        return config
    table = policy.model_dump(mode="json", exclude_unset=True, exclude={"aliases"}) | {"kind": "diffusion"}
    return parse_config({"policies": {name: table}}, f"{policy.model} is a pipeline")


def _examine(config: Config, gpu_memory: float | None, report: Report) -> None:
    cards = [] if gpu_memory else machine.card_states()
    report.versions = machine.versions() | ({"driver": cards[0].driver} if cards else {})
    _say(", ".join(f"{name} {version}" for name, version in report.versions.items()))
    if not gpu_memory:
        _describe_machine(cards)

    examined = {name: own for name, own in config.policies.items() if isinstance(own, Examined)}
    if not examined:
        raise ConfigError("only language and diffusion policies are examined, and the config has none")
    for name in sorted(config.policies.keys() - examined.keys()):
        report.note(f"{name} is a control policy, so it is neither planned nor tried")
    plan = _plan(config, gpu_memory, report)
    if gpu_memory:
        if plan is None:
            raise ConfigError("--gpu-memory plans for a card, and the config's `device` keeps off one")
        return
    if plan:
        _note_what_is_taken(plan, cards, report)
    else:
        _say("No policy is on a card, so there is no plan, and memory is measured.")
        for policy in examined.values():
            if isinstance(policy, LanguageConfig):
                read_model_config(policy)  # a refusal need not wait for the daemons
    _try(examined, plan, bool(cards), report)


def _describe_machine(cards: list[machine.CardState]) -> None:
    memory = psutil.virtual_memory()
    system = f"{platform.system()} on {platform.machine()}"
    _say(f"{system}, {psutil.cpu_count()} cores, {gib(memory.available)} of {gib(memory.total)} available")
    for at, card in enumerate(cards):
        _say(f"GPU {at}: {card.name}, {gib(card.used)} of {gib(card.total)} in use")
    if not cards:
        _say("nvidia-smi finds no GPU.")


def _plan(config: Config, gpu_memory: float | None, report: Report) -> Plan | None:
    wish = make_wish(config.policies, imagined_machine(gpu_memory) if gpu_memory else None)
    if wish is None:
        return None
    plan = find_plan(wish)
    shown = plan or smallest_plan(wish)
    report.serving_gib = _in_gib(shown.budget.serving_bytes().total())
    report.training_gib = _in_gib(shown.budget.training_bytes().total())
    if plan is None:
        raise ConfigError(explain(wish))
    report.fits = True
    report.max_context = min((engine.context for engine in plan.language.engines), default=0)
    report.plan = plan.describe()
    for line in report.plan:
        _say(line)
    for pipeline in plan.pipelines:
        name = pipeline.wish.name
        if pipeline.base is Base.ROUNDED and pipeline.wish.config.quantization == "auto":
            report.note(f"{name} fits only with its denoiser rounded to 4 bits, which changes its pictures")
        if pipeline.holding.tiles:
            report.note(f"{name} fits only with its VAE in tiles, which changes pixels")
    return plan


def _note_what_is_taken(plan: Plan, cards: list[machine.CardState], report: Report) -> None:
    """A plan counts on the whole of each card, and on the host's holding what is moved off one."""
    for at, card in enumerate(cards):
        if card.used > GIB // 4:
            report.note(f"other programs use {gib(card.used)} of GPU {at}, which the plan does not allow for")
    moved = sum(trainer.host for trainer in plan.language.trainers)
    moved += sum(pipeline.host for pipeline in plan.pipelines)
    available = psutil.virtual_memory().available
    if moved > available:
        report.note(f"the plan keeps {gib(moved)} in host memory, of which {gib(available)} is available")


def _try(policies: dict[str, Examined], plan: Plan | None, has_cards: bool, report: Report) -> None:
    on_cards = {trainer.name for trainer in plan.language.trainers} if plan else set()
    pipelines = MediaTrials(policies, plan)
    contexts = []
    _say("Starting Redis, a server and the trainer, in a temporary folder.")
    with (
        config_place(None, "doctor.toml") as place,
        machine.watching_memory(has_cards) as peaks,
        running(place, trial_config(policies)) as sandbox,
    ):
        report.fits = True
        for name, policy in policies.items():
            if isinstance(policy, LanguageConfig):
                # On a CPU a whole context would take many minutes, and there is no plan for it to prove.
                trial = run_trial(sandbox, name, policy, fills_context=name in on_cards)
                report.trials[name] = asdict(trial)
                contexts.append(trial.max_context)
                _describe_trial(name, trial)
            else:
                made = pipelines.run(sandbox, name)
                report.trials[name] = asdict(made)
                _say(f"{name}: {made.describe()}")
    report.max_context = min(contexts, default=0)
    report.peak_gib = {"server": _in_gib(peaks.host["serve"]), "trainer": _in_gib(peaks.host["train"])}
    report.peak_gib |= {f"GPU {at}": _in_gib(used) for at, used in sorted(peaks.cards.items())}
    _say("Peak memory in GiB: " + ", ".join(f"{name} {size}" for name, size in report.peak_gib.items()))
    if plan is None:
        report.serving_gib = report.peak_gib["server"]
        report.training_gib = report.peak_gib["trainer"]


def _describe_trial(name: str, trial: Trial) -> None:
    _say(f"{name}: swapped to version {trial.version}, trained on requests of up to {trial.longest:,} tokens")
    speeds = f"{trial.generated_per_second:,.0f} generated and {trial.trained_per_second:,.0f} trained"
    _say(f"{name}: tokens a second: {speeds}")
    _say(f"{name}: " + ", ".join(f"{figure} {value:.1e}" for figure, value in trial.figures.items()))


def _in_gib(size: int) -> float:
    return round(size / GIB, 2)


def _say(line: str) -> None:
    print(redact(line), flush=True)
