"""From a caller's data to a checked request, or to an error that names the parameter."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from liveloop_core.config import describe_problem
from liveloop_core.errors import InvalidRequest

Label = Annotated[str, Field(min_length=1, max_length=256)]


class Checked(BaseModel):
    """A null is an absent field, and a field that is not known is refused rather than ignored."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    # Fields that are not implemented, with the values at which they change nothing. None: any value.
    HARMLESS: ClassVar[dict[str, list[Any] | None]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_what_changes_nothing(cls, data: Any) -> Any:
        def matters(name: str, value: Any) -> bool:
            harmless = cls.HARMLESS.get(name, [])
            return value is not None and harmless is not None and value not in harmless

        return {k: v for k, v in data.items() if matters(k, v)} if isinstance(data, dict) else data

    @classmethod
    def check(cls, data: Any, place: str = "") -> Self:
        if not isinstance(data, dict):
            raise InvalidRequest(f"{place or 'the body'} must be a JSON object")
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            problem = error.errors()[0]
        path = [str(part)[:80] for part in (*filter(None, [place]), *problem["loc"])]
        param, code = ".".join(path) or None, None
        if problem["type"] == "extra_forbidden":
            message, code = f"{param} is not supported", "unsupported_parameter"
        else:
            message = describe_problem({**problem, "loc": tuple(path)})
        raise InvalidRequest(message, param=param, code=code)
