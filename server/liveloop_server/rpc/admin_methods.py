"""The methods of liveloop.v1.Admin."""

import asyncio
from collections.abc import Callable
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from google.protobuf.message import Message

from liveloop_core.errors import InvalidRequest
from liveloop_core.log.queries import EventKind
from liveloop_proto.rest_json import Json
from liveloop_proto.v1 import admin_pb2 as pb
from liveloop_server import admin, inferences, recent, transfer
from liveloop_server.admin import MAX_VERSIONS_LISTED
from liveloop_server.admin_requests import (
    Delete,
    ExportLog,
    Learn,
    LearnFrom,
    Promote,
    Reload,
    Retrain,
    Rollback,
)
from liveloop_server.comparing.changes import changes
from liveloop_server.comparing.compare import compare
from liveloop_server.comparing.requests import Changes, Compare
from liveloop_server.explore.query import Query
from liveloop_server.explore.reviewing import ReviewRequest, review
from liveloop_server.learning import starting
from liveloop_server.learning.progress import catch_up
from liveloop_server.learning.retraining import retrain
from liveloop_server.privacy.deleting import delete
from liveloop_server.privacy.exporting import export_log
from liveloop_server.privacy.lineage import lineage
from liveloop_server.privacy.retiring import retire_policy
from liveloop_server.release import moving
from liveloop_server.release.conditions import Conditions
from liveloop_server.rpc.calls import Call, Method
from liveloop_server.rpc.errors import TooLarge
from liveloop_server.rpc.messages import CHUNK_BYTES, read, write
from liveloop_server.service import Service

T = TypeVar("T")


def admin_methods(service: Service) -> dict[str, Method]:
    def policies(_: pb.ListPoliciesRequest) -> Json:
        return {"policies": [admin.status(service, name) for name in service.policies]}

    def status(request: pb.GetPolicyRequest) -> Json:
        return admin.status(service, request.policy)

    def versions(request: pb.ListVersionsRequest) -> Json:
        fields = read(request)
        limit = fields.get("limit", MAX_VERSIONS_LISTED)
        if not 1 <= limit <= MAX_VERSIONS_LISTED:
            raise InvalidRequest(f"limit must be from 1 to {MAX_VERSIONS_LISTED}", param="limit")
        return admin.versions(service.find(request.policy), limit, fields.get("before"))

    def events(kind: EventKind, request: pb.ListEventsRequest) -> Json:
        return admin.events(service.find(request.policy), kind, **_options(request))

    def list_inferences(request: pb.ListInferencesRequest) -> Json:
        return recent.list_inferences(service, service.find(request.policy), Query.check(_options(request)))

    async def compare_versions(request: pb.CompareRequest, _: Call) -> Message:
        asked = Compare.check(_options(request))
        reply = await compare(service, service.find(request.policy), asked)
        return await asyncio.to_thread(write, pb.CompareResponse, reply)  # it may hold two videos

    async def changed_answers(request: pb.ListChangesRequest, _: Call) -> Message:
        asked = Changes.check(_options(request))
        return write(pb.ListChangesResponse, await changes(service, service.find(request.policy), asked))

    def version_lineage(request: pb.GetLineageRequest) -> Json:
        return lineage(service.find_stored(request.policy), _version(request))

    def delete_records(request: pb.DeleteRecordsRequest) -> Json:
        asked = Delete.check(_options(request))
        return delete(service, service.find_stored(request.policy), asked.user, asked.episode_id)

    async def learn(first: pb.LearnRequest, call: Call) -> Message:
        policy = service.find(first.policy)
        asked = Learn.check(
            {name: value for name, value in _options(first).items() if name not in ("size", "data")}
        )
        most, too_large = starting.file_limit(policy)
        if first.size > most:
            raise TooLarge(too_large)
        with transfer.scratch_file(policy) as path:
            await _receive(first, call, path)
            return write(pb.CatchUp, await _finish(starting.learn_file, policy, path, asked))

    def learn_from(request: pb.LearnFromRequest) -> Json:
        return starting.learn_from(service.find(request.policy), LearnFrom.check(_options(request)).source)

    def retrain_without(request: pb.RetrainRequest) -> Json:
        return retrain(service, service.find(request.policy), Retrain.check(_options(request)))

    def catch_up_state(request: pb.GetCatchUpRequest) -> Json:
        return catch_up(service.find(request.policy), request.id)

    def retire(request: pb.RetireRequest) -> Json:
        return retire_policy(service, request.policy)

    def pause(request: pb.PauseRequest) -> Json:
        return moving.pause(service.find(request.policy))

    def promote(request: pb.PromoteRequest) -> Json:
        asked = Promote.check(_options(request))
        return moving.promote(service.find(request.policy), asked.version, asked)

    def inference(request: pb.GetInferenceRequest) -> Json:
        return inferences.look_up(service, request.id, request.policy or None)

    def review_inference(request: pb.ReviewInferenceRequest) -> Json:
        fields = read(request)
        return review(service, fields.pop("id", ""), ReviewRequest.check(fields))

    def reload(request: pb.ReloadRequest) -> Json:
        asked = Reload.check(_options(request))
        return moving.reload(service.find(request.policy), asked.version, asked)

    def rollback(request: pb.RollbackRequest) -> Json:
        asked = Rollback.check(_options(request))
        return moving.rollback(service.find(request.policy), asked.to, asked.stage, asked.pin, asked)

    def resume(request: pb.ResumeRequest) -> Json:
        return moving.resume(service.find(request.policy), Conditions.check(_options(request)))

    async def import_version(first: pb.ImportVersionRequest, call: Call) -> Message:
        policy = service.find(first.policy)
        limit = transfer.max_import_bytes(policy)
        if first.size > limit:
            raise TooLarge(f"the archive is larger than {limit} bytes, and so than the model")
        with transfer.scratch_file(policy) as archive:
            await _receive(first, call, archive)
            return write(pb.ImportVersionResponse, await _finish(transfer.import_archive, policy, archive))

    async def export_version(request: pb.ExportVersionRequest, call: Call) -> None:
        policy = service.find(request.policy)
        with transfer.scratch_file(policy) as archive:
            version = _version(request)
            await _finish(transfer.export_archive, policy, version, request.merged, archive, request.onnx)
            with archive.open("rb") as file:
                while data := await _finish(file.read, CHUNK_BYTES):
                    await call.send(pb.ExportVersionChunk(data=data))

    async def log(request: pb.ExportLogRequest, call: Call) -> None:
        policy = await asyncio.to_thread(service.find_stored, request.policy)
        asked = ExportLog.check(_options(request))
        with transfer.scratch_file(policy) as path:
            media_type = await _finish(partial(export_log, service, policy, path, **asked.model_dump()))
            with path.open("rb") as file:
                await _send_file(call, file, media_type)

    async def inference_content(request: pb.DownloadInferenceRequest, call: Call) -> None:
        picture = request.picture if request.HasField("picture") else None
        data, media_type = await asyncio.to_thread(
            inferences.content, service, request.id, request.index, request.policy or None, picture
        )
        await _send_file(call, BytesIO(data), media_type)

    return {
        "ListPolicies": _blocking(policies, pb.ListPoliciesResponse),
        "GetPolicy": _blocking(status, pb.PolicyStatus),
        "ListVersions": _blocking(versions, pb.ListVersionsResponse),
        "ListEvents": _blocking(partial(events, "events"), pb.ListEventsResponse),
        "ListHistory": _blocking(partial(events, "history"), pb.ListHistoryResponse),
        "ListDecisions": _blocking(partial(events, "decisions"), pb.ListDecisionsResponse),
        "ListInferences": _blocking(list_inferences, pb.ListInferencesResponse),
        "DownloadInference": inference_content,
        "Compare": compare_versions,
        "ListChanges": changed_answers,
        "GetLineage": _blocking(version_lineage, pb.Lineage),
        "ExportLog": log,
        "DeleteRecords": _blocking(delete_records, pb.DeleteRecordsResponse),
        "Learn": learn,
        "LearnFrom": _blocking(learn_from, pb.CatchUp),
        "Retrain": _blocking(retrain_without, pb.RetrainResponse),
        "GetCatchUp": _blocking(catch_up_state, pb.CatchUp),
        "Retire": _blocking(retire, pb.RetireResponse),
        "Pause": _blocking(pause, pb.ReleaseStatus),
        "Promote": _blocking(promote, pb.ReleaseStatus),
        "GetInference": _blocking(inference, pb.LoggedInference),
        "ReviewInference": _blocking(review_inference, pb.LoggedInference),
        "Reload": _blocking(reload, pb.ReleaseStatus),
        "Rollback": _blocking(rollback, pb.ReleaseStatus),
        "Resume": _blocking(resume, pb.ReleaseStatus),
        "ImportVersion": import_version,
        "ExportVersion": export_version,
    }


def _blocking(work: Callable[[Any], Json], reply: type[Message]) -> Method:
    async def method(request: Message, _: Call) -> Message:
        return await asyncio.to_thread(lambda: write(reply, work(request)))

    return method


def _options(request: Message) -> Json:
    return {name: value for name, value in read(request).items() if name != "policy"}


async def _send_file(call: Call, file: BinaryIO, media_type: str) -> None:
    await call.send(pb.FileChunk(media_type=media_type))
    while data := await _finish(file.read, CHUNK_BYTES):
        await call.send(pb.FileChunk(data=data))


def _version(request: pb.ExportVersionRequest | pb.GetLineageRequest) -> int:
    if not request.HasField("version"):
        raise InvalidRequest("version is required", param="version")
    return request.version


async def _receive(first: pb.ImportVersionRequest | pb.LearnRequest, call: Call, path: Path) -> None:
    """A cancelled stream can look as if it had ended, so only the size tells that all of it came."""
    message = first
    received = 0
    with path.open("wb") as file:
        while message is not None:
            received += len(message.data)
            if received > first.size:
                break
            await _finish(file.write, message.data)
            message = await call.receive()
    if received != first.size:
        found = f"{received} bytes" if received < first.size else "more"
        raise InvalidRequest(f"size is {first.size}, but the stream held {found}", param="size")


async def _finish(work: Callable[..., T], *arguments: Any) -> T:
    """In a thread, which even a cancelled call waits for, so that its files are not removed under it."""
    task = asyncio.ensure_future(asyncio.to_thread(work, *arguments))
    try:
        return await asyncio.shield(task)
    finally:
        await asyncio.gather(task, return_exceptions=True)
