"""How a policy's spaces may differ from those that its version 0 was made for.

Version 0's hashes name the policy for good. Each later version says which spaces it was trained for.
"""

import hashlib
import json
import logging
from collections.abc import Iterator
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from liveloop_core.config import CandidatesConfig, ControlConfig, SpaceConfig
from liveloop_core.errors import BadVersion, ConfigError
from liveloop_core.formats import FORMAT, require_known
from liveloop_policies.control.spaces import Flat, Leaf, Spaces

logger = logging.getLogger(__name__)

_KEYS = ("env", "observation_space", "action_space", "critic_observation_space", "candidates")
_INPUTS = {
    "observation": "observation_space",
    "critic_observation": "critic_observation_space",
    "candidate": "candidates.features",
}


class StoredSpaces(BaseModel):
    """The keys of a config that give its spaces, as a version or the store holds them."""

    format: int = FORMAT
    digest: str = ""  # of the spaces themselves, which different keys can give
    takes_pictures: bool = True  # false for a policy whose uint8 box was once read as numbers
    env: str | None = None
    observation_space: SpaceConfig | None = None
    action_space: SpaceConfig | None = None
    critic_observation_space: SpaceConfig | None = None
    candidates: CandidatesConfig | None = None

    @classmethod
    def of(cls, config: ControlConfig, spaces: Spaces, takes_pictures: bool) -> Self:
        keys = {key: getattr(config, key) for key in _KEYS}
        return cls(digest=digest_of(spaces.describe()), takes_pictures=takes_pictures, **keys)

    @classmethod
    def parse(cls, text: str | bytes) -> Self:
        """Raises BadVersion or UnknownFormat."""
        try:
            stored = json.loads(text)
            require_known("a description of spaces", stored["format"])
            return cls.model_validate(stored)
        except (ValidationError, ValueError, KeyError, TypeError) as error:
            raise BadVersion(f"the description of its spaces cannot be read: {error!s:.200}") from None

    def as_json(self) -> str:
        # Through Python's json, which keeps an infinite bound.
        return json.dumps({"format": self.format} | self.model_dump(exclude_defaults=True))

    def applied_to(self, config: ControlConfig) -> ControlConfig:
        return config.model_copy(update={key: getattr(self, key) for key in _KEYS})

    def spaces(self, config: ControlConfig) -> Spaces:
        return Spaces(self.applied_to(config), self.takes_pictures)


def digest_of(description: Any) -> str:
    return hashlib.sha256(json.dumps(description).encode()).hexdigest()


def require_carried(name: str, config: ControlConfig, today: Spaces, first: Spaces, head: Spaces) -> None:
    """Raises ConfigError unless what was learned can go on. `head` are the latest version's spaces.

    What was added after version 0 may go again, since a replica may yet start with the earlier config.
    """
    reasons = [*_changes(first, today, is_first=True), *_changes(head, today, is_first=False)]
    if not reasons and (config.has_own_network or config.network == "decision_transformer"):
        reasons = [f"its spaces have changed, and only an mlp, lstm or gru can grow, not {config.network}"]
    if reasons:
        listed = "; ".join(list(dict.fromkeys(reasons))[:5])
        raise ConfigError(
            f"policy {name!r} cannot keep what it has learned: {listed}. "
            "Undo that, or give the policy a new name to start afresh"
        )
    if lacking := features_lacking(head, today):
        logger.warning("%s was trained with %s, which this config lacks", name, ", ".join(lacking))


def features_lacking(trained: Spaces, today: Spaces) -> list[str]:
    """Those that a version reads, and today's steps cannot bring whole."""
    lacking = []
    for attribute, key in _INPUTS.items():
        widths = {leaf.name: leaf.width for leaf in getattr(today, attribute).leaves}
        leaves = getattr(trained, attribute).leaves
        lacking += [_place(key, leaf) for leaf in leaves if widths.get(leaf.name, 0) < leaf.width]
    return lacking


def _changes(old: Spaces, new: Spaces, is_first: bool) -> Iterator[str]:
    """Those that cannot be carried over, in words."""
    if bool(old.candidate.leaves) != bool(new.candidate.leaves):
        yield (
            "it chose among candidates" if old.candidate.leaves else "it had an action_space, not candidates"
        )
        return
    if not old.candidate.leaves:
        if old.action.describe() != new.action.describe():
            yield f"action_space was {old.action.space}, and is now {new.action.space}"
        elif (old.low.tolist(), old.high.tolist()) != (new.low.tolist(), new.high.tolist()):
            yield f"the bounds of action_space were {old.low.tolist()!s:.80} to {old.high.tolist()!s:.80}"
    if bool(old.critic_observation.leaves) != bool(new.critic_observation.leaves):
        yield f"it had {'a' if old.critic_observation.leaves else 'no'} critic_observation_space"
        return
    for attribute, key in _INPUTS.items():
        yield from _changed_features(key, getattr(old, attribute), getattr(new, attribute), is_first)


def _changed_features(key: str, old: Flat, new: Flat, is_first: bool) -> Iterator[str]:
    before = {leaf.name: leaf for leaf in old.leaves}
    now = {leaf.name: leaf for leaf in new.leaves}
    for leaf in new.leaves:
        if leaf.kind == "picture" and leaf.name not in before:
            yield f"{_place(key, leaf)} is a picture, which cannot be added"
    for leaf in old.leaves:
        place = _place(key, leaf)
        own = now.get(leaf.name)
        if own and not _goes_on_as(leaf, own, may_shrink=not is_first):
            yield f"{place} was {_form(leaf)}, and is now {_form(own)}"
        elif own or not is_first:
            continue
        elif not leaf.path:
            yield f"{place} was {_form(leaf)}, which must stay in the table under the name `unnamed`"
        else:
            yield f"{place} is gone, and a feature cannot be removed or renamed"


def _goes_on_as(old: Leaf, new: Leaf, may_shrink: bool) -> bool:
    if old.is_optional != new.is_optional:  # one network has weights for its absence, and the other has none
        return False
    if old.kind == new.kind == "numbers" and old.shape[1:] == new.shape[1:]:
        return may_shrink or old.width <= new.width
    return old.describe()[1:] == new.describe()[1:]


def _place(key: str, leaf: Leaf) -> str:
    return ".".join((key, *leaf.path))[:200]


def _form(leaf: Leaf) -> str:
    match leaf.kind:
        case "numbers":
            return f"{'optional ' if leaf.is_optional else ''}numbers of the shape {list(leaf.shape)}"
        case "choices":
            start = f" from {list(leaf.starts)!s:.80}" if any(leaf.starts) else ""
            return f"discrete with {list(leaf.sizes)!s:.80} values{start}"
        case "category":
            return f"a category of the shape {list(leaf.shape)} with {leaf.buckets} buckets"
        case "picture":
            return f"a picture of the shape {list(leaf.shape)}"
