"""A user's edit, as an answer that can be scored."""

from liveloop_policies.interfaces import Answer
from liveloop_policies.language.checkpoint import Checkpoint
from liveloop_policies.language.teacher_forcing import delivered_tokens
from liveloop_proto.v1.record_pb2 import (
    Alternatives,
    LanguageInput,
    LanguageOutput,
    Output,
    Record,
    TokenSampling,
)


def corrected(answer: Answer, correction: str, checkpoint: Checkpoint) -> tuple[Answer, Answer]:
    """The edit and the answer, under the model's own distribution: top-k might have ruled the edit out."""
    request = answer.record.language
    plain = LanguageInput(prompt_token_ids=request.prompt_token_ids, sampling=TokenSampling(temperature=1))
    texts = [
        checkpoint.tokenizer.decode(o.token_ids, skip_special_tokens=True).strip() for o in request.options
    ]
    if correction.strip() in texts:
        plain.options.extend(request.options)
        outputs = [
            _option(at, len(texts)) for at in (texts.index(correction.strip()), answer.output.language.option)
        ]
    else:
        said = list(answer.output.language.token_ids) if texts else delivered_tokens(answer)
        edit = checkpoint.tokenizer.encode(
            correction, add_special_tokens=False, split_special_tokens=True, verbose=False
        )
        outputs = [_tokens(edit + _ending(answer, said, checkpoint)), _tokens(said)]
    record = Record(id=answer.record.id, context=answer.record.context, language=plain, outputs=outputs)
    return Answer(record, 0), Answer(record, 1)


def _ending(answer: Answer, said: list[int], checkpoint: Checkpoint) -> list[int]:
    """As the answer ended, or else as the prompt's last turn did. A completion that was cut off has no end."""
    ends = checkpoint.end_token_ids()
    earlier = [
        *answer.record.language.prompt_token_ids[1:],
        *said[-1:],
    ]  # a first token begins, whatever it is
    return [token for token in earlier if token in ends][-1:]


def _tokens(tokens: list[int]) -> Output:
    return Output(
        logprobs=[0] * len(tokens), delivered=len(tokens), language=LanguageOutput(token_ids=tokens)
    )


def _option(position: int, options: int) -> Output:
    every = Alternatives(ids=range(options), logprobs=[0] * options)
    return Output(logprobs=[0], delivered=1, alternatives=[every], language=LanguageOutput(option=position))
