"""The methods of liveloop.v1.Inference that make pictures and videos."""

from contextlib import ExitStack
from functools import partial

from google.protobuf.message import Message

from liveloop_proto.v1 import inference_pb2 as pb
from liveloop_server.media.requests import EditRequest, ImageRequest, VideoRequest
from liveloop_server.rpc.calls import Call, Method, unless_heard
from liveloop_server.rpc.messages import CHUNK_BYTES, read_with_metadata, write
from liveloop_server.service import Service


def media_methods(service: Service) -> dict[str, Method]:
    videos = service.videos

    async def draw(kind: type[ImageRequest], message: pb.MediaRequest, call: Call) -> None:
        """A deadline or a cancellation cancels this task, which ends the work."""
        request = kind.check(read_with_metadata(message))
        policy, version = service.resolve_media(request.model)
        with ExitStack() as until_logged:
            async with policy.making(request, version) as making:
                until_logged.enter_context(unless_heard(partial(policy.note_unread, [str(making.order.id)])))
                reply = pb.ImagesResponse(
                    id=str(making.order.id),
                    model=policy.name,
                    policy_version=making.order.version,
                    stage_versions=policy.stage_versions(making.order).get("stage_versions"),
                    created_ms=making.order.id.created_ms,
                    images=await policy.run(making),
                )
                await call.send(reply)
                making.is_delivered = True

    async def create_video(message: pb.MediaRequest, _: Call) -> Message:
        return write(pb.Video, await videos.start(VideoRequest.check(read_with_metadata(message))))

    async def get_video(request: pb.VideoRequest, _: Call) -> Message:
        return write(pb.Video, await videos.get(request.id))

    async def cancel_video(request: pb.VideoRequest, _: Call) -> Message:
        return write(pb.Video, await videos.cancel(request.id))

    async def download_video(request: pb.DownloadVideoRequest, call: Call) -> None:
        file = await videos.content(request.id, request.index)
        for start in range(0, len(file), CHUNK_BYTES):
            await call.send(pb.VideoChunk(data=file[start : start + CHUNK_BYTES]))

    return {
        "GenerateImages": partial(draw, ImageRequest),
        "EditImages": partial(draw, EditRequest),
        "CreateVideo": create_video,
        "GetVideo": get_video,
        "CancelVideo": cancel_video,
        "DownloadVideo": download_video,
    }
