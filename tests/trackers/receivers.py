"""Servers on loopback for the real clients to send to. Each keeps all that it is sent."""

import gzip
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import add_TraceServiceServicer_to_server


class Receiver:
    """By itself it refuses everything, and serves as the proxy that shows what else a client would call."""

    def __init__(self):
        self.requests = []  # paths and bodies
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def answer(self):
                body = self.rfile.read(int(self.headers.get("content-length", 0)))
                body = gzip.decompress(body) if self.headers.get("content-encoding") == "gzip" else body
                receiver.requests.append((self.path, body))
                status, reply = receiver.answer(self.path, body)
                self.send_response(status)
                self.send_header("content-length", str(len(reply)))
                self.end_headers()
                self.wfile.write(reply)

            do_CONNECT = do_GET = do_POST = do_PUT = answer

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()

    def answer(self, path, body):
        return 403, b""

    @property
    def everything(self):
        return b"".join(path.encode() + body for path, body in self.requests)

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class Collector(Receiver):
    """OTLP, over HTTP at `url` and over gRPC at `grpc_url`."""

    def __init__(self):
        super().__init__()
        self._grpc = grpc.server(ThreadPoolExecutor(1))
        add_TraceServiceServicer_to_server(self, self._grpc)
        self.grpc_url = f"http://127.0.0.1:{self._grpc.add_insecure_port('127.0.0.1:0')}"
        self._grpc.start()

    def answer(self, path, body):
        return (200 if path == "/v1/traces" else 404), b""

    def Export(self, request, context):
        self.requests.append(("grpc", request.SerializeToString()))
        return otlp.ExportTraceServiceResponse()

    def spans(self, name=None):
        sent = [otlp.ExportTraceServiceRequest.FromString(body) for _, body in self.requests]
        return [
            SimpleNamespace(
                name=span.name,
                kind=span.kind,
                at=(span.trace_id.hex(), span.span_id.hex()),
                parent=(span.trace_id.hex(), span.parent_span_id.hex()) if span.parent_span_id else None,
                links=[(link.trace_id.hex(), link.span_id.hex()) for link in span.links],
                attributes=_table(span.attributes),
                service=_table(resource.resource.attributes)["service.name"],
                has_failed=span.status.code == span.status.STATUS_CODE_ERROR,
                seconds=(span.end_time_unix_nano - span.start_time_unix_nano) / 1e9,
            )
            for request in sent
            for resource in request.resource_spans
            for scope in resource.scope_spans
            for span in scope.spans
            if name in (None, span.name)
        ]

    def close(self):
        self._grpc.stop(0).wait()
        super().close()


def _table(attributes):
    return {attribute.key: _value(attribute.value) for attribute in attributes}


def _value(given):
    kind = given.WhichOneof("value")
    return list(map(_value, given.array_value.values)) if kind == "array_value" else getattr(given, kind)


class WandbServer(Receiver):
    """As much of the service as its client needs to start, resume and finish one run."""

    def __init__(self):
        super().__init__()
        self.history = []
        self.summary = "{}"
        self.run_ids = set()

    def answer(self, path, body):
        reply = {}
        if path == "/graphql":
            request = json.loads(body)
            operation = re.search(r"(?:query|mutation) (\w+)", request["query"])[1]
            reply = {"data": self._resolve(operation, request.get("variables") or {})}
        elif path.endswith("/file_stream"):
            files = json.loads(body).get("files") or {}
            self.history += map(json.loads, files.get("wandb-history.jsonl", {}).get("content", []))
            self.summary = files.get("wandb-summary.json", {}).get("content", [self.summary])[-1]
        return 200, json.dumps(reply).encode()

    def _resolve(self, operation, variables):
        project = {"id": "1", "name": "liveloop", "entity": {"id": "1", "name": "team"}}
        if operation == "UpsertBucket":
            self.run_ids.add(variables["name"])
            run = {"id": "1", "name": variables["name"], "displayName": "run", "project": project}
            return {"upsertBucket": {"bucket": run}}
        if operation == "RunResumeStatus":
            run = {
                "id": "1",
                "summaryMetrics": self.summary,
                "historyTail": json.dumps([json.dumps(row) for row in self.history[-1:]]),
                "historyLineCount": len(self.history),
                "eventsTail": "[]",
                "eventsLineCount": 0,
                "logLineCount": 0,
                "config": "{}",
                "wandbConfig": '{"t": 1}',
            }
            return {"model": project | {"bucket": run if variables["name"] in self.run_ids else None}}
        if operation == "CreateRunFiles":
            files = [{"name": name, "uploadUrl": f"{self.url}/files/{name}"} for name in variables["files"]]
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
        if "Viewer" in operation:
            return {"viewer": {"id": "1", "entity": "team", "username": "someone", "flags": "{}"}}
        return {}
