"""The blocking client."""

import os
import threading
import time
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, Unpack

from liveloop._carried import Carried
from liveloop._catching_up import Progress, learn_file, learn_from, retrain
from liveloop._connecting import (
    PASSING,
    RETRY_PAUSES,
    connect,
    download_bytes,
    download_log,
    download_version,
    upload_version,
)
from liveloop._paging import Pager
from liveloop._transport import Call, Target
from liveloop._types import (
    Acted,
    Answer,
    CompareOptions,
    Conditions,
    Delta,
    Filters,
    Images,
    Json,
    LiveloopError,
    MediaOptions,
    Messages,
    Named,
    Options,
    Receipt,
    RewardItem,
    Step,
    Video,
)
from liveloop._wire import (
    call,
    chat_call,
    compare_call,
    complete_call,
    edit_call,
    media_call,
    read_acted,
    read_answer,
    read_comparison,
    read_deltas,
    read_images,
    read_receipts,
    read_video,
    reward_calls,
    reward_item,
    target_of,
    video_pauses,
)


class Client:
    """Speaks REST, or gRPC to a grpc:// URL. Threads may share one.

    Arguments default to the variables named after them: LIVELOOP_URL, LIVELOOP_API_KEY and so on.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        admin_key: str | None = None,
        reward_key: str | None = None,
        ca_file: str | Path | None = None,
        timeout: float = 600.0,
    ) -> None:
        target = Target(url, api_key, admin_key, timeout, reward_key, ca_file)
        self._transport, self._carried = connect(target), Carried()

    def chat(self, model: str, messages: Messages, **options: Unpack[Options]) -> Answer:
        return read_answer(self._transport.send(chat_call(model, messages, options)))

    def complete(self, model: str, prompt: str | Sequence[int], **options: Unpack[Options]) -> Answer:
        return read_answer(self._transport.send(complete_call(model, prompt, options)))

    def stream_chat(
        self, model: str, messages: Messages, **options: Unpack[Options]
    ) -> Generator[Delta, None, None]:
        """Closing the generator stops the generation."""
        return self._stream(chat_call(model, messages, options))

    def stream_complete(
        self, model: str, prompt: str | Sequence[int], **options: Unpack[Options]
    ) -> Generator[Delta, None, None]:
        return self._stream(complete_call(model, prompt, options))

    def act(
        self, policy: str, steps: Sequence[Step], *, capture: bool = True, timeout: float | None = None
    ) -> Acted:
        """A step that is refused raises nothing: its answer holds the error."""
        request = call("Act", policy=policy, steps=self._carried.attach(policy, steps), capture=capture)
        request = replace(request, timeout=timeout)
        return self._carried.keep(policy, steps, read_acted(self._transport.send(request)))

    def generate_images(self, model: str, prompt: str = "", **options: Unpack[MediaOptions]) -> Images:
        return read_images(self._transport.send(media_call("GenerateImages", model, prompt, options)))

    def edit_images(
        self,
        model: str,
        image: bytes | Sequence[bytes],
        prompt: str = "",
        *,
        mask: bytes | None = None,
        **options: Unpack[MediaOptions],
    ) -> Images:
        """Of one file or several. `mask` is transparent where the first is to be painted anew."""
        return read_images(self._transport.send(edit_call(model, image, prompt, mask, options)))

    def create_video(self, model: str, prompt: str = "", **options: Unpack[MediaOptions]) -> Video:
        """Starts a job, and returns at once."""
        return read_video(self._transport.send(media_call("CreateVideo", model, prompt, options)))

    def video(self, id: str, *, wait: bool = False) -> Video:
        """With `wait`, once the job has ended."""
        pauses = video_pauses()
        while not (job := read_video(self._transport.send(call("GetVideo", id=id)))).has_ended and wait:
            time.sleep(next(pauses))
        return job

    def cancel_video(self, id: str) -> Video:
        return read_video(self._transport.send(call("CancelVideo", id=id)))

    def video_content(self, id: str, *, index: int = 0) -> bytes:
        """The MP4 file of a job that has completed."""
        return download_bytes(self._transport, threading.Event(), call("DownloadVideo", id=id, index=index))

    def reward(
        self,
        id: str | Named,
        value: float | None = None,
        *,
        feedback: str | None = None,
        name: str | None = None,
        index: int | None = None,
    ) -> Receipt:
        """A value, written feedback or both. One that cannot count raises nothing: its receipt says so."""
        return self._reward(**target_of(id), value=value, feedback=feedback, name=name, index=index)

    def reward_episode(
        self,
        policy: str,
        episode_id: str,
        value: float | None = None,
        *,
        feedback: str | None = None,
        name: str | None = None,
    ) -> Receipt:
        return self._reward(policy=policy, episode_id=episode_id, value=value, feedback=feedback, name=name)

    def pick(self, id: str | Named, chosen: int, *, shown: Sequence[int] | None = None) -> Receipt:
        return self._reward(**target_of(id), chosen=chosen, shown=shown)

    def accept(
        self, id: str | Named, accepted_chars: int, *, name: str | None = None, index: int | None = None
    ) -> Receipt:
        """So many characters of a suggestion's start were taken. 0 rejects it."""
        return self._reward(**target_of(id), accepted_chars=accepted_chars, name=name, index=index)

    def correct(self, id: str | Named, correction: str, *, index: int | None = None) -> Receipt:
        """The answer's text as its user fixed it."""
        return self._reward(**target_of(id), correction=correction, index=index)

    def discard(self, id: str | Named, *, index: int | None = None) -> Receipt:
        """The answer was never shown, so its silence means nothing."""
        return self._reward(**target_of(id), discard=True, index=index)

    def replaced(self, id: str, *, index: int | None = None) -> Receipt:
        """A rule showed something else in place of a lone step's action, or of one position of its list."""
        return self._reward(id=id, replaced=True, index=index)

    def rewards(self, items: Sequence[RewardItem]) -> list[Receipt]:
        replies = [self._send_until_heard(request) for request in reward_calls(items)]
        return [receipt for reply in replies for receipt in read_receipts(reply)]

    def policies(self) -> list[Json]:
        """The status of every policy."""
        return list((self._transport.send(call("ListPolicies")))["policies"])

    def status(self, policy: str) -> Json:
        return dict(self._transport.send(call("GetPolicy", policy=policy)))

    def versions(self, policy: str, *, limit: int | None = None, before: int | None = None) -> list[Json]:
        request = call("ListVersions", policy=policy, limit=limit, before=before)
        return list((self._transport.send(request))["versions"])

    def events(
        self, policy: str, *, after: str | None = None, before: str | None = None, limit: int | None = None
    ) -> list[Json]:
        """The optimiser's steps, oldest first: those after or before an event's id, or else the newest."""
        request = call("ListEvents", policy=policy, after=after, before=before, limit=limit)
        return list(self._transport.send(request)["events"])

    def history(
        self, policy: str, *, after: str | None = None, before: str | None = None, limit: int | None = None
    ) -> list[Json]:
        """The points of the dashboard's charts, one for each batch, listed as events are."""
        request = call("ListHistory", policy=policy, after=after, before=before, limit=limit)
        return list(self._transport.send(request)["history"])

    def inferences(
        self, policy: str, *, limit: int | None = None, **filters: Unpack[Filters]
    ) -> Generator[Json, None, None]:
        """All that match in the log and the archive, or the first `limit`. Pages are fetched as needed."""
        pager = Pager(policy, limit, filters)
        while pager.has_more:
            yield from pager.take(self._transport.send(pager.request()))

    def inference(self, id: str, *, policy: str | None = None) -> Json:
        """`policy` is for one that was imported, whose id names another policy."""
        return dict(self._transport.send(call("GetInference", id=id, policy=policy)))

    def inference_content(
        self, id: str, *, index: int = 0, picture: int | None = None, policy: str | None = None
    ) -> bytes:
        """The picture or video of a choice, or with `picture` one of a chat's own."""
        request = call("DownloadInference", id=id, index=index, picture=picture, policy=policy)
        return download_bytes(self._transport, threading.Event(), request)

    def review(
        self,
        id: str,
        value: float | None = None,
        *,
        correction: str | None = None,
        feedback: str | None = None,
        withdraw: bool = False,
        index: int | None = None,
        policy: str | None = None,
    ) -> Json:
        """Rate, correct or withdraw an answer as its operator: at any age, and over its user's word."""
        verdict = {"value": value, "correction": correction, "feedback": feedback, "withdraw": withdraw}
        request = call("ReviewInference", id=id, index=index, policy=policy, **verdict)
        return dict(self._transport.send(request))

    def compare(self, policy: str, prompt: str | None = None, **options: Unpack[CompareOptions]) -> Json:
        """Put one prompt to two versions. `pick` takes the reply's id, and the better answer's position."""
        return read_comparison(self._transport.send(compare_call(policy, prompt, options)))

    def changes(self, policy: str, *, a: int = 0, b: int | None = None) -> Json:
        """The recent answers that changed most from version `a` to `b`, by default the live one."""
        return dict(self._transport.send(call("ListChanges", policy=policy, a=a, b=b)))

    def reload(self, policy: str, version: int, **conditions: Unpack[Conditions]) -> Json:
        request = call("Reload", policy=policy, version=version, **conditions)
        return dict(self._transport.send(request))

    def rollback(
        self,
        policy: str,
        *,
        to: int | None = None,
        stage: str | None = None,
        pin: bool = False,
        **conditions: Unpack[Conditions],
    ) -> Json:
        """With `pin` it stays there until `resume`. Otherwise the next version may replace it."""
        request = call("Rollback", policy=policy, to=to, stage=stage, pin=pin or None, **conditions)
        return dict(self._transport.send(request))

    def resume(self, policy: str, **conditions: Unpack[Conditions]) -> Json:
        return dict(self._transport.send(call("Resume", policy=policy, **conditions)))

    def promote(self, policy: str, version: int | None = None, **conditions: Unpack[Conditions]) -> Json:
        """Serve the candidate, or else the newest version, to everyone."""
        request = call("Promote", policy=policy, version=version, **conditions)
        return dict(self._transport.send(request))

    def pause(self, policy: str) -> Json:
        """Stop training until `resume`."""
        return dict(self._transport.send(call("Pause", policy=policy)))

    def decisions(
        self, policy: str, *, after: str | None = None, before: str | None = None, limit: int | None = None
    ) -> list[Json]:
        """The audit log, oldest first: what came after or before an entry's id, or else the newest."""
        request = call("ListDecisions", policy=policy, after=after, before=before, limit=limit)
        return list((self._transport.send(request))["decisions"])

    def lineage(self, policy: str, version: int) -> Json:
        """The inferences that a version was trained on."""
        return dict(self._transport.send(call("GetLineage", policy=policy, version=version)))

    def delete(self, policy: str, *, user: str | None = None, episode_id: str | None = None) -> Json:
        """Remove a user's or an episode's records. The reply names the versions that learned from them."""
        request = call("DeleteRecords", policy=policy, user=user, episode_id=episode_id)
        return dict(self._transport.send(request))

    def learn(
        self,
        policy: str,
        file: str | os.PathLike[str],
        *,
        input: str | None = None,
        output: str | None = None,
        reward: str | None = None,
        correction: str | None = None,
        user: str | None = None,
        system: str | None = None,
        on_progress: Progress | None = None,
    ) -> Json:
        """Learn from old logs or a Minari dataset, and return once done. A table needs its columns named."""
        columns = {"input": input, "output": output, "reward": reward, "correction": correction, "user": user}
        request = call("Learn", policy=policy, name=Path(file).absolute().name, system=system, **columns)
        return learn_file(self._transport, threading.Event(), request, Path(file), on_progress)

    def learn_from(self, policy: str, source: str, *, on_progress: Progress | None = None) -> Json:
        """Learn what is new in another policy's archive, and return once that is done."""
        request = call("LearnFrom", policy=policy, source=source)
        return learn_from(self._transport, threading.Event(), request, on_progress)

    def retrain(
        self,
        policy: str,
        *,
        user: str | None = None,
        episode_id: str | None = None,
        accept_loss: bool = False,
        on_progress: Progress | None = None,
    ) -> Json:
        """As `delete`, and return once a version that never learned from them is served."""
        request = call("Retrain", policy=policy, user=user, episode_id=episode_id, accept_loss=accept_loss)
        return retrain(self._transport, threading.Event(), request, on_progress)

    def retire(self, policy: str) -> Json:
        """Remove for good all that a policy has stored, once it has left the config."""
        return dict(self._transport.send(call("Retire", policy=policy)))

    def export_log(
        self,
        policy: str,
        file: str | os.PathLike[str],
        *,
        since_ms: int | None = None,
        until_ms: int | None = None,
        user: str | None = None,
    ) -> Path:
        """Write the log to a new file, whose name ends in .jsonl or .parquet."""
        return download_log(self._transport, threading.Event(), policy, Path(file), since_ms, until_ms, user)

    def import_version(self, policy: str, folder: str | os.PathLike[str]) -> Json:
        """Store a PEFT adapter or a checkpoint as the policy's next version."""
        return upload_version(self._transport, threading.Event(), policy, Path(folder))

    def export_version(
        self,
        policy: str,
        version: int,
        folder: str | os.PathLike[str],
        *,
        merged: bool = False,
        onnx: bool = False,
    ) -> list[Path]:
        """Write a version into a new or empty folder, and return its files."""
        return download_version(
            self._transport, threading.Event(), policy, version, Path(folder), merged, onnx
        )

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _reward(self, **fields: Any) -> Receipt:
        return (self.rewards([reward_item(**fields)]))[0]

    def _send_until_heard(self, request: Call) -> Any:
        for pause in RETRY_PAUSES:
            try:
                return self._transport.send(request)
            except LiveloopError as error:
                if error.status not in PASSING:
                    raise
            time.sleep(pause)
        return self._transport.send(request)

    def _stream(self, request: Call) -> Generator[Delta, None, None]:
        with closing(self._transport.stream(request)) as chunks:
            for chunk in chunks:
                yield from read_deltas(chunk)
