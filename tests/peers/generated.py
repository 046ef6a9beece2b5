"""Validates the API's document, generates a client from it, and calls every route through that client.

Its argument is JSON: the API's address, keys, and what only a browser or a sandbox could have prepared.
"""

import importlib
import io
import json
import pkgutil
import subprocess
import sys
import tempfile
import typing
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlparse

import httpx
from openapi_spec_validator import validate

given = json.loads(sys.argv[1])
document = httpx.get(f"{given['api']}/v1/openapi.json").json()
validate(document)

folder = tempfile.TemporaryDirectory()
Path(folder.name, "api.json").write_text(json.dumps(document))
Path(folder.name, "config.json").write_text('{"post_hooks": []}')
generate = ["generate", "--path", "api.json", "--config", "config.json", "--meta", "none", "--output-path", "made"]
made = subprocess.run(
    [sys.executable, "-m", "openapi_python_client", *generate], cwd=folder.name, capture_output=True, text=True
)
# It leaves out a second content type that it cannot parse, and says so. It must leave out nothing else.
assert made.returncode == 0 and "Unable to" not in made.stdout + made.stderr, made.stdout + made.stderr
sys.path.insert(0, folder.name)
package = importlib.import_module("made")
modules = {found.name.split(".")[-1]: found.name for found in pkgutil.walk_packages(package.__path__, "made.")}
uncalled = {operation["operationId"] for path in document["paths"].values() for operation in path.values()}


def caller(key: str) -> Any:
    client = package.AuthenticatedClient(base_url=given["api"], token=key, timeout=httpx.Timeout(30))

    def call(operation: str, *path: Any, body: Any = None, **query: Any) -> Any:
        function = importlib.import_module(modules[operation]).sync_detailed
        if isinstance(body, dict):
            hint = typing.get_type_hints(function)["body"]
            body = (typing.get_args(hint) or [hint])[0].from_dict(body)
        reply = function(*path, client=client, **({} if body is None else {"body": body}), **query)
        assert reply.status_code < 300, (operation, reply.content)
        assert type(reply.parsed).__name__ != "Problem", operation
        assert reply.parsed is not None or reply.status_code == 204, operation
        uncalled.discard(operation)
        if hasattr(reply.parsed, "to_dict"):
            assert not getattr(reply.parsed, "additional_properties", None), (operation, reply.parsed)
            assert reply.parsed.to_dict().keys() == json.loads(reply.content).keys(), operation
        return reply.parsed

    return call


operator, admin, service, person, worker = (
    caller(given[name]) for name in ("operator", "admin", "service", "person", "worker")
)

for operation in ("healthz", "readyz", "metrics", "get_master_key", "rotate_master_key", "list_orgs"):
    operator(operation)
operator("create_org", body={"name": "other"})
operator("get_org", "other")
operator("change_org", "other", body={"quotas": {"sessions": 5}})
first = operator("list_authorities", "other").items[0]
operator("add_authority", "other", body={})
operator("remove_authority", "other", first.id)
operator("revoke_org_key", "other", operator("create_org_key", "other", body={"role": "auditor"}).id)
operator("list_org_keys", "other")
operator("create_org_link", "other", body={"role": "admin"})
operator("delete_org", "other")

admin("revoke_key", admin("create_key", body={"role": "auditor", "expires_in": "1h"}).id)
admin("put_list", "mirrors", body={"rules": ["a.test", {"host": "b.test", "methods": ["GET"]}]})
admin("get_list", "mirrors")
admin("list_lists")
configuration = admin("export_configuration").to_dict()
admin("apply_configuration", body={**configuration, "lists": {"more": ["c.test"]}}, dry_run=True)
admin("delete_list", "mirrors")
policy = admin("get_policy").to_dict()
admin("put_policy", body={**policy, "limits": {"upload": "1MiB"}})
admin("replay_policy", body={"egress": {"mode": "off"}})
admin("check_url", body={"url": "https://a.test/"})
admin("list_allowed_hosts")
admin("get_policy_version", 1)
admin("restore_policy", 1)
for place in ({}, {"username": "robot"}, {"query": "key"}, {"anywhere": True, "env": "KEY"}):
    admin("put_secret", "api", body={"value": "a-secret-value", "hosts": ["a.test"], **place})
    admin("get_secret", "api")
    admin("list_secrets")
admin("test_secret", "api")
admin("delete_secret", "api")
admin("put_webhook", "hook", body={"url": given["webhook"]})
for operation in ("get_webhook", "test_webhook", "list_deliveries"):
    admin(operation, "hook")
admin("list_webhooks")
admin("delete_webhook", "hook")

session = service("create_session", body={"actor": {"kind": "agent", "id": "bot"}, "labels": {"job": "1"}}).id
operator("bind_address", "127.0.0.77", body={"session": session})
operator("get_address", "127.0.0.77")
operator("list_addresses")
operator("release_address", "127.0.0.77")
service("restrict_session", session, body={"private": True})
for operation in ("session_packages", "session_bom", "get_session", "rest_session", "resume_session", "end_session"):
    service(operation, session)
service("list_sessions")
service("create_person_token", body={"person": "bo"})
service("create_link", body={"person": "bo"})
admin("list_sign_ins")
admin("sign_out", "admin")

content = bytes(range(256))
upload = importlib.import_module("made.types").File(io.BytesIO(content))
handle = worker("upload_file", body=upload, name="a.bin").handle
assert worker("download_file", handle).payload.read() == content
worker("list_tools")
letter = {"to": ["bo@example.org"], "subject": "Hello", "attachments": [handle]}
call = worker("make_call", body={"tool": "work_mail_send", "arguments": letter}).id
person("list_approvals")
assert person("get_approval_attachment", call, handle).payload.read() == content
person("answer_approval", call, body={"decision": "approve", "digest": person("get_approval", call).digest})
assert worker("get_call", call).status == "done"
worker("delete_file", handle)

admin("put_connector", "wiki", body={"kind": "mcp", "url": given["mcp"]})
waiting = admin("refresh_tools", "wiki", body={})
admin("review_server", "wiki", body={"digest": waiting.digest, "effect": "read"})
tool = admin("list_server_tools", "wiki").items[0]
admin("review_tool", "wiki", tool.name, body={"digest": tool.digest, "effect": "write"})
admin("withdraw_tool", "wiki", tool.name)
admin("forget_definition", "wiki", tool.name, tool.digest)
admin("put_connector", "wiki", body={"kind": "mcp", "url": given["mcp"], "actor_headers": ["X-Api-Key"]})
person("put_own_headers", "wiki", body={"headers": {"X-Api-Key": "the-key-of-ana"}})
for name in ("wiki", "work"):
    admin("get_connector", name)
admin("list_connectors")
admin("test_connector", "work", body={})
state = parse_qs(urlparse(admin("begin_admin_consent", "work", body={}).authorize_url).query)["state"][0]
admin("complete_admin_consent", "work", body={"callback_url": f"https://a.test/?admin_consent=True&state={state}"})
admin("put_agent_connection", "bot", "work", body={"mailbox": "reports@example.org"})
admin("get_agent_connection", "bot", "work")
admin("list_connections_to", "work")
admin("delete_agent_connection", "bot", "work")
person("complete_connection", body=given["callback"])
person("begin_connection", body={"connector": "work"})
person("list_connector_options")
person("list_own_connections")
person("disconnect", "wiki")
admin("list_connections_of_person", "ana")
admin("disconnect_person", "ana")
admin("delete_connector", "wiki")

alert = admin("list_alerts").items[0].id
admin("acknowledge_alert", alert, body={"note": "A drill"})
admin("get_alert", alert)
authors = {record.by.kind for record in admin("search_audit", limit=1000).items if record.by}
assert authors == {"operator", "key", "person", "user", "janitor"}, authors
admin("search_packages", package="numpy", version="2.0")
for operation in ("export_audit", "sign_audit", "total_audit", "get_report", "get_usage", "list_keys"):
    admin(operation)
admin("list_policy_versions")

print(json.dumps({"uncalled": sorted(uncalled)}))
