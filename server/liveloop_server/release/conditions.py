"""What a person saw when they chose an action. It is refused if the release is no longer so."""

from typing import Annotated

from pydantic import Field

from liveloop_core.errors import Conflict
from liveloop_core.versions.standings import Standing, standing_of
from liveloop_proto.v1.version_pb2 import Release
from liveloop_server.validation import Checked

Version = Annotated[int, Field(ge=0, lt=2**32)]


class Conditions(Checked):
    """One that is absent always holds."""

    if_live: Version | None = None
    if_candidate: Version | None = None  # 0: that no trial is under way
    if_pinned: bool | None = None
    if_standing: Standing | None = None  # of the version that the action would serve

    @property
    def are_given(self) -> bool:
        return any(getattr(self, name) is not None for name in Conditions.model_fields)

    def require(self, release: Release, target: int) -> Release:
        """Returns the release, or raises Conflict with all that differs."""
        changes: dict[str, str] = {}
        candidate = release.trial.candidate
        standing = standing_of(release, target)
        if self.if_candidate is not None and self.if_candidate != candidate:
            changes["if_candidate"] = (
                f"the candidate has changed from {_name(self.if_candidate)} to {_name(candidate)}"
            )
        if self.if_live is not None and self.if_live != release.version:
            changes["if_live"] = f"the live version has changed from {self.if_live} to {release.version}"
        if self.if_pinned is False and release.pinned:
            changes["if_pinned"] = f"serving has been pinned to version {release.version}"
        if self.if_pinned and not release.pinned:
            changes["if_pinned"] = "the pin has been lifted"
        # A live version has been served too, so that one which `auto` may replace at any moment can be named.
        fitting = {standing, "served"} if standing == "live" else {standing}
        if self.if_standing is not None and self.if_standing not in fitting:
            change = f"version {target} has gone from '{self.if_standing}' to '{standing}'"
            changes["if_standing"] = change.replace("_", " ")
        if changes:
            message = f"nothing was done, as {' and '.join(changes.values())}"
            raise Conflict(message, param=next(iter(changes)), code="release_changed")
        return release


UNCONDITIONAL = Conditions()


def _name(candidate: int) -> str:
    return f"version {candidate}" if candidate else "none"
