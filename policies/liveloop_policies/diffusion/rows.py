"""Which of a denoiser's arguments have a row for each latent, and how calls are joined and split by rows."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch.nn.functional import pad

Arguments = dict[str, Any]  # a positional one is named by its number

_LATENTS = ("0", "hidden_states", "sample", "x")
# Qwen-Image's. It has an entry for each row, and takes the positions of all rows from the first.
_SHAPES = "img_shapes"
_TEXT = "encoder_hidden_states"
_TEXT_MASK = "encoder_hidden_states_mask"


def is_per_row(name: str, shape: Sequence[int], rows: int) -> bool:
    """Of a tensor. One that is not holds for the whole batch, so it must be equal in calls that are joined.

    Those are tables of positions. FLUX.2's do have rows, but it reads only the first.
    """
    is_table = name.endswith("_ids") and not name.endswith("time_ids")
    return not shape or (shape[0] == rows and not is_table)


def rows_of(arguments: Arguments) -> int:
    return len(_latents(arguments))


def layout(arguments: Arguments) -> Hashable:
    """Equal for calls that can be joined: it holds all that a row would take over from another."""
    rows = rows_of(arguments)
    has_lists = isinstance(_latents(arguments), list)

    def of(name: str, value: Any) -> Hashable:
        if isinstance(value, torch.Tensor):
            if is_per_row(name, value.shape, rows):
                return value.dtype, value.device, value.shape[1:]
            content = value.cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
            return value.dtype, value.device, value.shape, content
        if isinstance(value, dict):
            return tuple((key, of(str(key), own)) for key, own in value.items())
        if has_lists and _is_list_of_rows(value, rows):
            # The first axis is a prompt's length, which the model pads and masks itself.
            return frozenset((row.dtype, row.device, row.shape[1:]) for row in value)
        if name == _SHAPES and value:
            return frozenset(of("", row) for row in value)
        if isinstance(value, list | tuple):
            return tuple(of(name, own) for own in value)
        if value is None or isinstance(value, str | int | float):
            return repr(value)
        return id(value)

    if not _can_pad(arguments):
        return of("", arguments)
    return of("", arguments | {_TEXT: arguments[_TEXT][:, :0], _TEXT_MASK: None})


def join(calls: Sequence[Arguments]) -> Arguments:
    """Calls of one layout, as one."""
    if len(calls) == 1:
        return calls[0]
    rows = [rows_of(call) for call in calls]
    has_lists = isinstance(_latents(calls[0]), list)
    # DDIM's timestep is on the host, and a U-Net moves it to the card only while it is a lone number.
    device = None if has_lists else _latents(calls[0]).device

    def of(name: str, values: Sequence[Any]) -> Any:
        first = values[0]
        if isinstance(first, torch.Tensor) and is_per_row(name, first.shape, rows[0]):
            parts = zip(values, rows, strict=True)
            return torch.cat([own if own.ndim else own.to(device).expand(count) for own, count in parts])
        if isinstance(first, dict):
            return {key: of(str(key), [value[key] for value in values]) for key in first}
        if (name == _SHAPES and first) or (has_lists and _is_list_of_rows(first, rows[0])):
            return [row for value in values for row in value]
        if isinstance(first, list | tuple):
            return type(first)(of(name, column) for column in zip(*values, strict=True))
        return first

    joined: Arguments = of("", _padded(calls) if _can_pad(calls[0]) else calls)
    return joined


def split(output: Any, rows: Sequence[int]) -> list[Any]:
    """What each of the joined calls would have returned."""
    if len(output) != 1 or len(output[0]) != sum(rows):
        raise ValueError("the denoiser does not give one output for each row")
    parts = []
    start = 0
    for count in rows:
        own = output[0][start : start + count]
        parts.append((own,) if isinstance(output, tuple) else type(output)(sample=own))
        start += count
    return parts


def call_with(model: Any, arguments: Arguments) -> Any:
    positional = sorted(filter(str.isdecimal, arguments), key=int)
    named = {name: value for name, value in arguments.items() if name not in positional}
    return model(*(arguments[name] for name in positional), **named)


def _latents(arguments: Arguments) -> Any:
    """A tensor, or Z-Image's list of one for each row."""
    for name in _LATENTS:
        if name in arguments:
            return arguments[name]
    raise ValueError("the denoiser is given no latent")


def _is_list_of_rows(value: Any, rows: int) -> bool:
    return isinstance(value, list) and len(value) == rows and all(map(torch.is_tensor, value))


def _can_pad(arguments: Arguments) -> bool:
    """Other pipelines bring every prompt to one length themselves, and their models attend to the padding."""
    return {_SHAPES, _TEXT, _TEXT_MASK} <= arguments.keys()


def _padded(calls: Sequence[Arguments]) -> Sequence[Arguments]:
    """With texts of one length, and masks that hide what was added."""
    lengths = {call[_TEXT].shape[1] for call in calls}
    if len(lengths) == 1 and all(call[_TEXT_MASK] is None for call in calls):
        return calls  # attention is faster with no mask
    padded = []
    for call in calls:
        text = call[_TEXT]
        mask = text.new_ones(text.shape[:2]) if call[_TEXT_MASK] is None else call[_TEXT_MASK]
        lacking = max(lengths) - text.shape[1]
        own = {_TEXT: pad(text, (0, 0, 0, lacking)), _TEXT_MASK: pad(mask.bool(), (0, lacking))}
        padded.append(call | own)
    return padded
