"""The pictures that a record names, read back from the store as the model saw them."""

import io
from collections import OrderedDict

from PIL import Image

from liveloop_core.errors import BadVersion, InvalidRequest
from liveloop_core.versions.store import Store
from liveloop_policies.language.sight import Seen, Sight
from liveloop_policies.language.vision import Pictures
from liveloop_proto.v1.record_pb2 import LanguageInput

_KEPT_BYTES = 512 << 20  # of tensors, since an update scores each answer several times
_KEPT_VERDICTS = 16_384
_GONE = "its picture is gone from the store, or damaged"


def read_pictures(sight: Sight, store: Store, request: LanguageInput) -> Seen:
    """Raises ValueError unless they are what the engine saw, and OSError if the store fails."""
    try:
        files = [store.get(picture.file) for picture in request.pictures]
        seen = sight.look([Image.open(io.BytesIO(file), formats=["PNG"]) for file in files])
    except BadVersion:
        raise ValueError(_GONE) from None
    except InvalidRequest as error:
        raise ValueError(str(error)) from None
    if seen.digest != request.pixels_digest:
        raise ValueError("the model's processor makes other pixels of its pictures than the server's did")
    return seen


class StoredPictures:
    """A scorer's. Its methods raise OSError if the store fails."""

    def __init__(self, sight: Sight, store: Store | None) -> None:
        self._sight = sight
        self._store = store
        self._seen: OrderedDict[str, Seen] = OrderedDict()  # by digest, the last used at the end
        self._sound: set[int] = set()  # hashes of requests whose pictures have been read and found to fit

    def fault(self, request: LanguageInput) -> str | None:
        if not request.pictures:
            return None
        if not self._sight.sees:
            return "it has pictures, and this model reads only text"
        paths = [picture.file.path for picture in request.pictures]
        if not (self._store and all(map(self._store.exists, paths))):
            return _GONE
        key = hash((*paths, *request.prompt_token_ids))
        if key not in self._sound:
            try:
                self.of(request)
            except ValueError as error:
                return str(error)
            if len(self._sound) >= _KEPT_VERDICTS:
                self._sound.clear()
            self._sound.add(key)
        return None

    def of(self, request: LanguageInput) -> Pictures | None:
        """Raises ValueError for a request that has a fault."""
        if not request.pictures:
            return None
        try:
            return self._recall(request).within(request.prompt_token_ids)
        except InvalidRequest as error:
            raise ValueError(str(error)) from None

    def _recall(self, request: LanguageInput) -> Seen:
        kept = self._seen
        if request.pixels_digest in kept:
            kept.move_to_end(request.pixels_digest)
            return kept[request.pixels_digest]
        if not self._store:
            raise ValueError(_GONE)
        try:
            seen = read_pictures(self._sight, self._store, request)
        except ValueError:
            self._sound.clear()  # it was damaged after its check, which must now find that
            raise
        kept[seen.digest] = seen
        while len(kept) > 1 and sum(own.size for own in kept.values()) > _KEPT_BYTES:
            kept.popitem(last=False)
        return seen
