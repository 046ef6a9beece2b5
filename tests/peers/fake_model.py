"""A fake model that speaks the APIs of Anthropic, OpenAI and Gemini over HTTPS.

When the latest prompt is `RUN: COMMAND`, the model has the agent write `note.txt` with its editing tool and
run COMMAND with its shell tool. It then answers `DONE: ` and the command's output. The model keeps no state:
it finds its next step by counting the tool results that follow that prompt. Each request is logged as one
line of JSON.
"""

import argparse
import json
import re
import ssl
import threading
import uuid
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

Json = dict[str, Any]

NOTE = "note.txt"
NOTE_TEXT = "Written by the agent.\n"


@dataclass
class Turn:
    """The latest command that the user asked for, and the tool results that have come back since."""

    command: str | None
    results: list[str]

    def read_prompt(self, text: str) -> None:
        if found := re.search(r"^RUN: (.+)", text, re.MULTILINE):
            self.command, self.results = found[1], []

    def answer(self) -> str:
        return f"DONE: {self.results[-1]}" if self.results else "Hello."


def text_of(content: str | list[Json]) -> str:
    """Return the text of a message, which is either a string or a list of blocks."""
    return content if isinstance(content, str) else "\n".join(block.get("text", "") for block in content)


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


def anthropic_block(request: Json) -> Json:
    """Choose the next block of content for Claude Code."""
    turn = Turn(None, [])
    for message in request["messages"]:
        content = message["content"]
        for block in [{"type": "text", "text": content}] if isinstance(content, str) else content:
            if block["type"] == "tool_result":
                turn.results.append(text_of(block.get("content", "")))
            elif message["role"] == "user":
                turn.read_prompt(block.get("text", ""))
    # A request without tools is a side job, such as finding a title for the conversation.
    if not (turn.command and request.get("tools")) or len(turn.results) > 1:
        return {"type": "text", "text": turn.answer()}
    if turn.results:
        name, arguments = "Bash", {"command": turn.command}
    else:
        name, arguments = "Write", {"file_path": NOTE, "content": NOTE_TEXT}
    return {"type": "tool_use", "id": new_id("toolu"), "name": name, "input": arguments}


def anthropic(request: Json) -> Json | list[Json]:
    """Answer a request to the Messages API, as events if it asks for a stream."""
    block = anthropic_block(request)
    if block["type"] == "text":
        stop, empty = "end_turn", {"text": ""}
        delta = {"type": "text_delta", "text": block["text"]}
    else:
        stop, empty = "tool_use", {"input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": new_id("msg"), "type": "message", "role": "assistant", "model": request["model"]}
    if not request.get("stream"):
        return message | {"content": [block], "stop_reason": stop, "usage": usage}
    return [
        {"type": "message_start", "message": message | {"content": [], "usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": block | empty},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage},
        {"type": "message_stop"},
    ]


def openai_item(request: Json) -> Json:
    """Choose the next item of output for Codex."""
    turn = Turn(None, [])
    for item in request["input"]:
        if item.get("type") == "custom_tool_call_output":
            turn.results.append(text_of(item["output"]))
        elif item.get("role") == "user":
            turn.read_prompt(text_of(item["content"]))
    if not turn.command or len(turn.results) > 1:
        content = [{"type": "output_text", "text": turn.answer()}]
        return {"type": "message", "id": new_id("msg"), "role": "assistant", "content": content}
    # Codex offers its tools as functions that the model calls from a script.
    if turn.results:
        arguments = json.dumps({"cmd": turn.command, "login": False})
        script = f"text((await tools.exec_command({arguments})).output);"
    else:
        patch = f"*** Begin Patch\n*** Add File: {NOTE}\n+{NOTE_TEXT}*** End Patch\n"
        script = f"text(await tools.apply_patch({json.dumps(patch)}));"
    return {"type": "custom_tool_call", "call_id": new_id("call"), "name": "exec", "input": script}


def openai(request: Json) -> list[Json]:
    """Answer a request to the Responses API with a stream of events."""
    response = {"id": new_id("resp")}
    usage = {"input_tokens": 1, "output_tokens": 1, "total_tokens": 2}
    return [
        {"type": "response.created", "response": response},
        {"type": "response.output_item.done", "output_index": 0, "item": openai_item(request)},
        {"type": "response.completed", "response": response | {"usage": usage}},
    ]


def gemini_part(request: Json) -> Json:
    """Choose the next part of content for Gemini CLI."""
    turn = Turn(None, [])
    for message in request["contents"]:
        for part in message["parts"]:
            if "functionResponse" in part:
                turn.results.append("\n".join(map(str, part["functionResponse"]["response"].values())))
            elif message.get("role") == "user":
                turn.read_prompt(part.get("text", ""))
    # Before a turn, Gemini CLI asks for the task's difficulty as JSON, in order to choose a model.
    if request.get("generationConfig", {}).get("responseMimeType") == "application/json":
        return {"text": json.dumps({"complexity_reasoning": "It is simple.", "complexity_score": 1})}
    if not (turn.command and request.get("tools")) or len(turn.results) > 1:
        return {"text": turn.answer()}
    if turn.results:
        return {"functionCall": {"name": "run_shell_command", "args": {"command": turn.command}}}
    return {"functionCall": {"name": "write_file", "args": {"file_path": NOTE, "content": NOTE_TEXT}}}


def gemini(request: Json) -> Json:
    """Answer a request to generate content."""
    content = {"role": "model", "parts": [gemini_part(request)]}
    return {
        "candidates": [{"content": content, "finishReason": "STOP"}],
        "usageMetadata": {"promptTokenCount": 1, "candidatesTokenCount": 1, "totalTokenCount": 2},
    }


def reply_to(path: str, request: Json) -> Json | list[Json] | None:
    """Return a JSON document, a list of server-sent events, or None if the path is unknown."""
    if path == "/v1/messages":
        return anthropic(request)
    if path == "/v1/messages/count_tokens":
        return {"input_tokens": 1}
    if path == "/v1/responses":
        return openai(request)
    if path.endswith(":streamGenerateContent"):
        return [gemini(request)]
    if path.endswith(":generateContent"):
        return gemini(request)
    if path.endswith(":countTokens"):
        return {"totalTokens": 1}
    return None


def event_text(event: Json) -> str:
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    log_file: Path
    log_lock = threading.Lock()

    def do_GET(self) -> None:
        self.record("")
        if "Upgrade" in self.headers:
            # Codex tries a WebSocket first. Status 426 makes it turn to plain requests without retrying.
            self.send(426, "application/json", "{}")
        else:
            # Claude Code asks for `/api/hello` and `/v1/oauth/hello` before its first interactive use.
            self.send(200 if self.path.endswith("/hello") else 404, "application/json", "{}")

    def do_POST(self) -> None:
        body = self.read_body().decode(errors="replace")
        self.record(body)
        is_json = self.headers.get_content_type() == "application/json"
        reply = reply_to(self.path.partition("?")[0], json.loads(body)) if is_json else None
        if reply is None:
            self.send(404, "application/json", "{}")
        elif isinstance(reply, list):
            self.send(200, "text/event-stream", "".join(map(event_text, reply)))
        else:
            self.send(200, "application/json", json.dumps(reply))

    def read_body(self) -> bytes:
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size)
            self.rfile.readline()
        self.rfile.readline()
        return body

    def record(self, body: str) -> None:
        headers = {name.lower(): value for name, value in self.headers.items()}
        entry = {"host": headers.get("host"), "method": self.command, "path": self.path}
        with self.log_lock, self.log_file.open("a") as log:
            print(json.dumps(entry | {"headers": headers, "body": body}), file=log)

    def send(self, status: int, content_type: str, text: str) -> None:
        body = text.encode()
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--certificate", type=Path, required=True)
    parser.add_argument("--key", type=Path, required=True)
    parser.add_argument("--address", required=True)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--log", type=Path, required=True)
    options = parser.parse_args()

    Handler.log_file = options.log
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(options.certificate, options.key)
    with ThreadingHTTPServer((options.address, options.port), Handler) as server:
        # Each connection shakes hands in its own thread, so that a silent client holds up no other.
        server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        server.serve_forever()


if __name__ == "__main__":
    main()
