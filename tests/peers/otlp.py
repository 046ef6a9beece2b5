"""Reads a request to export logs by OpenTelemetry's own definitions, and prints it as JSON."""

import sys
from pathlib import Path

from google.protobuf.json_format import MessageToJson
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

request = ExportLogsServiceRequest.FromString(Path(sys.argv[1]).read_bytes())
size = request.ByteSize()
request.DiscardUnknownFields()
assert request.ByteSize() == size, "it has fields that the definitions do not"
print(MessageToJson(request))
