"""A request's user and `metadata`: where it stands among the others, for training."""

import json
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from liveloop_core.config import PolicyConfig
from liveloop_proto.v1.record_pb2 import Context, EpisodeEnd
from liveloop_server.exploration import is_logged
from liveloop_server.label_headers import LabelHeaders
from liveloop_server.validation import Checked, Label

Lowered = BeforeValidator(lambda value: str(value).lower() if isinstance(value, bool | str) else value)

_MAX_OWN_METADATA = 64 << 10  # bytes of JSON
_ENDINGS = {
    "false": EpisodeEnd.EPISODE_END_NONE,
    "true": EpisodeEnd.EPISODE_END_TERMINATED,
    "truncated": EpisodeEnd.EPISODE_END_TRUNCATED,
}


class Metadata(Checked):
    """Numbers and booleans may come as strings, as OpenAI demands. Other keys are the caller's own."""

    model_config = ConfigDict(extra="allow", strict=False, coerce_numbers_to_str=True)

    episode_id: Label | None = None
    episode_end: Annotated[Literal["false", "true", "truncated"], Lowered] = "false"
    group_id: Label | None = None
    group_size: int | None = Field(None, ge=1, le=1024)
    task: Label | None = None
    capture: Annotated[Literal["false", "true"], Lowered] = "true"

    @model_validator(mode="after")
    def _check_pairs(self) -> Self:
        if self.episode_end != "false" and not self.episode_id:
            raise ValueError("episode_end needs an episode_id")
        if self.group_size and not self.group_id:
            raise ValueError("group_size needs a group_id")
        return self

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if self.model_extra:
            text = self.own_json()
            if re.search("[\ud800-\udfff]", text):  # JSON can spell what UTF-8 cannot
                raise ValueError("there is half a surrogate pair in its own keys")
            if (size := len(text.encode())) > _MAX_OWN_METADATA:
                raise ValueError(f"its own keys take {size} bytes as JSON, and may take {_MAX_OWN_METADATA}")
        return self

    def own_json(self) -> str:
        """The caller's own keys, as they are logged. Empty if there are none."""
        if not self.model_extra:
            return ""
        finite = json.loads(
            json.dumps(self.model_extra), parse_constant=lambda _: None
        )  # 1e999 is read as inf
        return json.dumps(finite, ensure_ascii=False, separators=(",", ":"))

    def is_captured(self, policy: str, config: PolicyConfig) -> bool:
        """Drawn afresh for a request that stands alone, so it is asked once."""
        return self.capture == "true" and is_logged(policy, config, self.episode_id or self.group_id)


class LabelledRequest(Checked):
    """What every request for text, pictures or videos says of itself."""

    user: str = Field("", max_length=256)
    safety_identifier: str = Field("", max_length=256)
    request_id: str = Field("", max_length=256, description="The caller's own name for it, for its reward.")
    metadata: Metadata = Metadata()

    @classmethod
    def check_labelled(cls, data: Any, headers: LabelHeaders) -> Self:
        """As `check`, with what the headers say where the body is silent."""
        request = cls.check(_with_metadata(data, headers))
        headers.require_agreement(request.metadata.episode_id, request.user, request.metadata.task)
        request.user = request.user or headers.user
        request.request_id = request.request_id or headers.request_id
        return request

    @model_validator(mode="after")
    def _name_user(self) -> Self:
        """OpenAI's newer clients send `safety_identifier` in place of `user`."""
        self.user = self.user or self.safety_identifier
        return self

    def context(self) -> Context:
        labels = self.metadata.model_dump(include={"episode_id", "group_id", "group_size", "task"})
        alias = "" if self.safety_identifier == self.user else self.safety_identifier
        ending = _ENDINGS[self.metadata.episode_end]
        return Context(
            **labels,
            episode_end=ending,
            user=self.user,
            user_alias=alias,
            request_id=self.request_id,
            metadata=self.metadata.own_json(),
        )


def _with_metadata(data: Any, headers: LabelHeaders) -> Any:
    """Before the body is checked, since its `episode_end` may be for the header's episode."""
    if not isinstance(data, dict) or not (headers.episode_id or headers.task or not headers.capture):
        return data
    own = data.get("metadata")
    if not isinstance(own, dict | None):
        return data
    metadata = dict(own or {})
    for name, value in (("episode_id", headers.episode_id), ("task", headers.task)):
        if value and metadata.get(name) is None:
            metadata[name] = value
    if not headers.capture:
        metadata["capture"] = "false"
    return data | {"metadata": metadata}
