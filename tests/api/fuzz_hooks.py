"""Loaded by schemathesis. Left to itself it would name a model that does not exist, and test only the 404."""

import os

import schemathesis

POLICY = os.environ["FUZZED_POLICY"]


@schemathesis.hook
def before_call(context, case, kwargs):
    for name in {"policy", "model"} & set(case.path_parameters or ()):
        case.path_parameters[name] = POLICY
    if isinstance(body := case.body, dict) and isinstance(body.get("model"), str):
        body["model"] = POLICY
        body.setdefault("max_output_tokens" if case.path == "/v1/responses" else "max_tokens", 4)


schemathesis.serializer.alias("application/x-tar", "application/octet-stream")
