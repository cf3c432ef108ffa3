"""Making another policy's examples fit this one."""

from collections.abc import Callable
from functools import singledispatch
from typing import TYPE_CHECKING, Any

from liveloop_core.config import ControlConfig, LanguageConfig, PolicyConfig
from liveloop_core.errors import InvalidRequest
from liveloop_core.formats import QUANTIZATION
from liveloop_core.imports.origins import Origin
from liveloop_proto.v1.record_pb2 import Record
from liveloop_proto.v1.version_pb2 import Base

if TYPE_CHECKING:
    from liveloop_policies.language.composing import Composer

# From a record, one of its choices and that choice's correction, to the first and the last as they fit.
# Raises InvalidRequest if they do not.
Adopt = Callable[[Record, int, str | None], tuple[Record, str | None]]


def as_it_is(record: Record, choice: int, correction: str | None) -> tuple[Record, str | None]:
    return record, correction


def require_fit(own: Base, origin: Origin) -> None:
    """Raises InvalidRequest if none of its records could."""
    other = origin.base
    if other.kind != own.kind:
        raise _unfit(f"{origin.name} is a {other.kind} policy, and this is a {own.kind} policy")
    # A rounded denoiser takes the same latents and conditioning.
    files = {*own.hashes, *other.hashes} - {QUANTIZATION}
    differing = sorted(part for part in files if own.hashes.get(part) != other.hashes.get(part))
    if own.kind == "language":
        if "tokenizer" in differing and _tokenizer_of(origin) is None:
            raise _unfit(
                f"the records of {origin.name} can only be read with the tokenizer of {other.model}, "
                "which is gone or has changed: put its files back, even without the weights"
            )
    elif own.kind == "control":
        if "spaces" in differing:
            raise _unfit(f"{origin.name} has other observation or action spaces")
    elif differing:
        parts = " and ".join(differing)
        raise _unfit(f"{origin.name} has another {parts}, and its records hold what only that model made")


@singledispatch
def make_adopter(config: PolicyConfig, own: Base, origin: Origin) -> Adopt:
    require_fit(own, origin)
    return as_it_is


@make_adopter.register
def _(config: LanguageConfig, own: Base, origin: Origin) -> Adopt:
    from liveloop_policies.language.chat.dialect import Dialect
    from liveloop_policies.language.checkpoint import Checkpoint
    from liveloop_policies.language.composing import Composer
    from liveloop_policies.language.option_encoder import OptionEncoder
    from liveloop_policies.language.prompts import Prompts

    require_fit(own, origin)
    checkpoint = Checkpoint(config)
    prompts = Prompts(checkpoint.tokenizer)
    dialect = Dialect(checkpoint, prompts, config)
    context = config.max_context or checkpoint.context_limit()
    composer = Composer(checkpoint.tokenizer, prompts, dialect, OptionEncoder(checkpoint, prompts), context)
    return text_adopter(checkpoint.tokenizer, composer, _tokenizer_of(origin))


@make_adopter.register
def _(config: ControlConfig, own: Base, origin: Origin) -> Adopt:
    from liveloop_policies.control.blueprint import Blueprint
    from liveloop_policies.control.demonstrations.records import adopted
    from liveloop_policies.control.packing import Unreadable

    require_fit(own, origin)
    blueprint = Blueprint(config)

    def adopt(record: Record, choice: int, correction: str | None) -> tuple[Record, str | None]:
        try:
            return adopted(record, blueprint), correction
        except Unreadable as error:
            raise InvalidRequest(str(error)) from None

    return adopt


def text_adopter(tokenizer: Any, composer: "Composer", earlier: Any) -> Adopt:
    """The ids are kept where both models would have had the same. `earlier` is None only in that case."""
    from liveloop_policies.language.composing import own_text
    from liveloop_policies.language.translating import Translator, writes_alike

    if earlier is None or writes_alike(earlier, tokenizer):
        return as_it_is
    translator = Translator(earlier, composer)

    def adopt(record: Record, choice: int, correction: str | None) -> tuple[Record, str | None]:
        translated = translator.translate(record, choice)
        if correction == own_text(earlier, record.outputs[choice].language.token_ids):  # it is imitated
            correction = own_text(tokenizer, translated.outputs[choice].language.token_ids)
        return translated, correction

    return adopt


def _tokenizer_of(origin: Origin) -> Any:
    from liveloop_policies.language.checkpoint import tokenizer_of  # it takes seconds to import

    return tokenizer_of(origin.base, origin.revision, origin.chat_template)


def _unfit(reason: str) -> InvalidRequest:
    return InvalidRequest(reason, param="source", code="wrong_kind")
