"""Between a policy's rows in memory and its rows as they are logged, today or under earlier spaces."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from liveloop_core.log import step_rows
from liveloop_core.log.chains import NAME_BYTES
from liveloop_core.log.pieces import OFFER_PIECES, PIECES, name_of
from liveloop_core.log.step_rows import OPTIONAL, Steps
from liveloop_policies.control import steps
from liveloop_policies.control.features import INPUTS, Features, move_between, parse
from liveloop_policies.control.planes import Planes
from liveloop_policies.control.spaces import Spaces
from liveloop_policies.control.steps import EXCLUDED, LISTS, OFFER, PICTURES, RowType
from liveloop_proto.v1.record_pb2 import ControlInput, Piece

OTHER_SPACES = "its steps were logged for other spaces, or another network"

_CHOICE_BYTES = 5  # of a candidate in a row's last piece: its log-probability, and whether it is allowed


class Unreadable(ValueError):
    """Rows are damaged, or are another policy's."""


class Reading(NamedTuple):
    room: int = 1  # for candidates, unless a row has more
    any_state: bool = False  # the rows may be another network's, whose state is then left out
    with_pieces: bool = True  # else pictures are black, and there are no candidates


class Packing:
    def __init__(self, spaces: Spaces, row_type: RowType, first: Spaces) -> None:
        """`first` are the spaces of version 0, whose features go without saying."""
        self._row_type = row_type
        self._features = Features.of(spaces)
        self._first_features = Features.of(first)
        self._has_candidates = steps.has_candidates(row_type)
        self._planes = [
            (name, Planes(leaf))
            for name, space in PICTURES.items()
            for leaf in getattr(spaces, space).of_kind("picture")
        ]
        self._plane_count = sum(planes.count for _, planes in self._planes)
        self._piece_count = self._plane_count + OFFER_PIECES * self._has_candidates
        self._in_pieces = {*PICTURES, *(OFFER if self._has_candidates else ())}
        self._logged_type = lru_cache(maxsize=64)(self._without_pieces)
        self._form = lru_cache(maxsize=64)(self._find_form)
        self._label = "" if self._features == self._first_features else self._features.as_json()

    def pack(self, rows: Steps) -> ControlInput:
        logged_type, described = self._logged_type(rows.dtype)
        packed = ControlInput.FromString(described)
        if not self._piece_count:
            packed.rows = rows.tobytes()
            return packed
        logged = np.empty(len(rows), logged_type)
        kept = [name for name in logged_type.names or () if name != PIECES]
        logged[kept] = rows[kept]
        contents = self._cut(rows)
        names = list(map(name_of, contents))
        logged[PIECES] = np.frombuffer(b"".join(names), np.uint8).reshape(logged[PIECES].shape)
        packed.rows = logged.tobytes()
        pieces = dict(zip(names, contents, strict=True))
        packed.pieces.extend(Piece(name=name, data=data) for name, data in pieces.items())
        return packed

    def read(self, packed: Sequence[ControlInput], reading: Reading) -> tuple[Steps, list[int]]:
        """Their rows end to end, and how many each has. Raises Unreadable."""
        try:
            return self._read(packed, reading)
        except Unreadable:
            raise
        except (ValueError, TypeError, KeyError, IndexError, SyntaxError) as error:
            raise Unreadable(f"its steps are damaged: {error!r:.200}") from None

    def _without_pieces(self, kind: RowType) -> tuple[RowType, bytes]:
        """The type of a logged row, and a ControlInput with no rows."""
        if self._piece_count:
            fields: list[Any] = [
                (name, kind[name]) for name in kind.names or () if name not in self._in_pieces
            ]
            kind = np.dtype([*fields, (PIECES, "|u1", (self._piece_count, NAME_BYTES))])
        blank = ControlInput(columns=step_rows.describe(kind), features=self._label)
        own = self._row_type
        blank.piece_bytes = sum(own[name].itemsize for name in own.names or () if name in self._in_pieces)
        return kind, blank.SerializeToString()

    def _cut(self, rows: Steps) -> list[bytes]:
        """Row by row."""
        cut = [planes.cut(rows[name]) for name, planes in self._planes]
        counts = steps.offered(rows).tolist() if self._has_candidates else []
        contents: list[bytes] = []
        for at in range(len(rows)):
            contents += (plane.tobytes() for planes in cut for plane in planes[at])
            if counts:
                candidates, distribution, mask = (rows[name][at, : counts[at]].tobytes() for name in OFFER)
                contents += [candidates, distribution + mask]
        return contents

    def _read(self, packed: Sequence[ControlInput], reading: Reading) -> tuple[Steps, list[int]]:
        alike: dict[bytes, list[int]] = {}
        for at, own in enumerate(packed):
            alike.setdefault(step_rows.described(own), []).append(at)
        if not alike:
            return np.zeros(0, self._row_type), []
        forms = {described: self._form(described, reading.any_state) for described in alike}
        shown = max(
            kind["action"].shape[0] for kind in (self._row_type, *(kind for kind, _ in forms.values()))
        )
        counts = [0] * len(packed)
        parts = []
        for described, members in alike.items():
            kind, features = forms[described]
            data = [packed[at].rows for at in members]
            for at, rows in zip(members, data, strict=True):
                counts[at], rest = divmod(len(rows), kind.itemsize)
                if rest:
                    raise Unreadable(OTHER_SPACES)
            logged = np.frombuffer(b"".join(data), kind)
            parts.append(self._convert(logged, features, [packed[at] for at in members], reading, shown))
        if len(parts) == 1:
            return parts[0], counts
        owners = np.concatenate([np.repeat(own, [counts[at] for at in own]) for own in alike.values()])
        return steps.joined(parts)[owners.argsort(kind="stable")], counts

    def _find_form(self, described: bytes, any_state: bool) -> tuple[RowType, Features]:
        """Raises Unreadable unless rows with these columns can be this policy's."""
        packed = ControlInput.FromString(described)
        kind = step_rows.unpack(packed).dtype
        own = self._row_type
        names = set(kind.names or ())
        expected = set(own.names or ())
        if PIECES in names:
            expected -= self._in_pieces
            if kind[PIECES] != np.dtype(("|u1", (self._piece_count, NAME_BYTES))):
                raise Unreadable(OTHER_SPACES)
        varying = {*INPUTS, *((*OFFER, *LISTS) if self._has_candidates else ())}
        if any_state:
            varying.add("state")
        for name in expected - (OPTIONAL - names):
            if name not in names or (kind[name].base, kind[name].ndim) != (own[name].base, own[name].ndim):
                raise Unreadable(OTHER_SPACES)
            if name not in varying and kind[name] != own[name]:
                raise Unreadable(OTHER_SPACES)
        # Rows that were never logged, as a trainer makes them, have today's features and do not say so.
        was_logged = PIECES in names or not names >= OPTIONAL
        unsaid = [self._first_features] if was_logged else [self._features, self._first_features]
        for features in [parse(packed.features)] if packed.features else unsaid:
            widths = {name: sum(own.width for own in column) for name, column in features.by_column.items()}
            if all(kind[name].shape[-1] == width for name, width in widths.items() if name in names):
                return kind, features
        raise Unreadable(OTHER_SPACES)

    def _convert(
        self, logged: Steps, features: Features, packed: list[ControlInput], reading: Reading, shown: int
    ) -> Steps:
        kind = self._row_type
        if logged.dtype == kind and features == self._features and not self._has_candidates:
            return logged
        names = logged.dtype.names or ()
        columns = {name: logged[name] for name in names if name in (kind.names or ())}
        if logged.dtype["state"] != kind["state"]:
            del columns["state"]
        contents = _contents(logged, packed) if PIECES in names and reading.with_pieces else []
        if self._has_candidates:
            if PIECES in names:
                offers = [row[-OFFER_PIECES:] for row in contents] or [[b"", b""]] * len(logged)
                columns |= _offers(offers, sum(feature.width for feature in features.candidates))
            kind = steps.with_room(kind, max(reading.room, columns["action_mask"].shape[1]), shown)
            shift = (self._features.is_list or shown > 1) - features.is_list
            columns |= {name: np.maximum(columns[name] + shift, 0) for name in LISTS if shift}
        for name, wanted in self._features.by_column.items():
            if getattr(features, name) != wanted:
                columns[name] = move_between(getattr(features, name), wanted)(columns[name])
        rows = steps.filled(kind, columns)
        start = 0
        for name, planes in self._planes if contents else ():
            planes.put([plane for row in contents for plane in row[start : start + planes.count]], rows[name])
            start += planes.count
        return rows


def _contents(logged: Steps, packed: list[ControlInput]) -> list[list[bytes]]:
    """Each row's pieces."""
    known = {piece.name: piece.data for own in packed for piece in own.pieces}
    names = np.ascontiguousarray(logged[PIECES]).view(f"V{NAME_BYTES}")[..., 0].tolist()
    try:
        return [[known[name] for name in row] for row in names]
    except KeyError:
        raise Unreadable("a picture or the candidates of one of its steps are missing") from None


def _offers(pieces: list[list[bytes]], width: int) -> dict[str, Any]:
    """The three columns, with places for the most candidates that a row has."""
    counts = [len(choices) // _CHOICE_BYTES for _, choices in pieces]
    is_offered = np.arange(max(counts, default=0)) < np.array(counts, np.int64)[:, None]
    candidates = np.zeros((*is_offered.shape, width), np.float32)
    distribution = np.full(is_offered.shape, EXCLUDED, np.float32)
    mask = np.zeros(is_offered.shape, np.bool_)
    features = np.frombuffer(b"".join(own for own, _ in pieces), "<f4")
    candidates[is_offered] = features.reshape(sum(counts), width)
    choices = [(own, 4 * count) for (_, own), count in zip(pieces, counts, strict=True)]
    distribution[is_offered] = np.frombuffer(b"".join(own[:end] for own, end in choices), "<f4")
    mask[is_offered] = np.frombuffer(b"".join(own[end:] for own, end in choices), np.bool_)
    return {"candidates": candidates, "distribution": distribution, "action_mask": mask}
