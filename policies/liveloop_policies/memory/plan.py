"""One plan for all the families. It reads only configs and the cards' sizes, so every process finds it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from liveloop_policies.diffusion.memory import planning as diffusion
from liveloop_policies.diffusion.memory.plan import PipelinePlan
from liveloop_policies.diffusion.memory.plan import Wish as PipelineWish
from liveloop_policies.language.memory import planning as language
from liveloop_policies.language.memory.plan import Plan as LanguagePlan
from liveloop_policies.memory.budget import Budget
from liveloop_policies.memory.cards import Card, Machine


@dataclass(frozen=True)
class Wish:
    language: language.Wish  # which may have no policy
    pipelines: list[PipelineWish]

    @property
    def machine(self) -> Machine:
        return self.language.machine

    def on(self, cards: tuple[Card, ...]) -> "Wish":
        machine = replace(self.machine, cards=cards)
        pipelines = [replace(pipeline, machine=machine) for pipeline in self.pipelines]
        return Wish(replace(self.language, machine=machine), pipelines)


@dataclass(frozen=True)
class Plan:
    language: LanguagePlan
    pipelines: tuple[PipelinePlan, ...]

    @property
    def budget(self) -> Budget:
        return self.language.own_budget + _budget_of(self.pipelines, self.language.machine)

    def describe(self) -> list[str]:
        lines = [part.describe() for part in self.language.engines]
        lines += [part.describe() for part in self.language.trainers]
        lines += [line for pipeline in self.pipelines for line in pipeline.describe()]
        return lines + self.budget.describe()


def find_plan(wish: Wish) -> Plan | None:
    """Pipelines economise until the language policies fit beside them. Both then grow into what is spare."""

    def beside(pipelines: Iterable[PipelinePlan]) -> LanguagePlan | None:
        budget = _budget_of(pipelines, wish.machine)
        return language.find_plan(replace(wish.language, beside=budget)) if budget.fits else None

    pipelines = diffusion.first_that_fit(wish.pipelines, lambda tried: beside(tried) is not None)
    languages = None if pipelines is None else beside(pipelines)
    if pipelines is None or languages is None:
        return None
    for at in range(len(pipelines)):
        others = _budget_of([*pipelines[:at], *pipelines[at + 1 :]], wish.machine)
        pipelines[at] = diffusion.grown(pipelines[at], languages.own_budget + others)
    return Plan(languages, tuple(pipelines))


def smallest_plan(wish: Wish) -> Plan:
    """Whether or not it fits."""
    return Plan(language.smallest_plan(wish.language), tuple(map(diffusion.smallest, wish.pipelines)))


def _budget_of(pipelines: Iterable[PipelinePlan], machine: Machine) -> Budget:
    return sum((pipeline.budget(machine) for pipeline in pipelines), Budget(machine))
