from liveloop_core.log.files import files_of, media_of
from liveloop_proto.v1.record_pb2 import Record
from liveloop_proto.v1.tensor_pb2 import Blob, Tensor
from tests.core.helpers import record


def blob(name):
    return Blob(path=name, sha256=name)


def painted(name):
    made = Record()
    picture = made.outputs.add().diffusion
    picture.media.CopyFrom(blob(f"{name}/picture"))
    picture.media_type = "image/png"
    step = picture.steps.add(before=Tensor(blob=blob(f"{name}/latent")), after=Tensor(data=b"inline"))
    step.calls.add(tensors={"0": Tensor(blob=blob(f"{name}/embedding")), "1": Tensor(data=b"inline")})
    return made


def test_every_file_of_a_record_and_of_its_stages_is_found():
    workflow = painted("own")
    workflow.workflow.stages.append(painted("stage"))
    assert sorted(files_of(workflow)) == [
        f"{name}/{part}" for name in ("own", "stage") for part in ("embedding", "latent", "picture")
    ]
    assert media_of(workflow.outputs[0]) == (blob("own/picture"), "image/png")


def test_an_answer_in_text_has_no_files():
    answered = record()
    assert list(files_of(answered)) == []
    assert media_of(answered.outputs[0]) is None
    assert media_of(Record().outputs.add()) is None
