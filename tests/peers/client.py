"""A worker on the Python SDK. Its person approves whatever link it is asked to show. It prints what it got."""

import asyncio
import json
import os
from typing import Any

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp.types import ElicitResult

API, REVISION = os.environ["LOCKKEEPER_API"], os.environ["REVISION"]
links: list[str] = []


def holding(token: str) -> httpx2.AsyncClient:
    return httpx2.AsyncClient(headers={"Authorization": f"Bearer {os.environ[token]}"}, timeout=30)


async def approve(_: object, params: Any) -> ElicitResult:
    links.append(params.url)
    approval = f"{API}/v1/approvals/{params.url.split('/')[-1]}"
    async with holding("PERSON_TOKEN") as person:
        digest = (await person.get(approval)).json()["digest"]
        (await person.post(approval, json={"decision": "approve", "digest": digest})).raise_for_status()
    return ElicitResult(action="accept")


async def main() -> None:
    transport = streamable_http_client(f"{API}/mcp", http_client=holding("WORKER_TOKEN"))
    mode = "auto" if REVISION == "2026-07-28" else "legacy"
    async with Client(transport, mode=mode, elicitation_callback=approve) as client:
        tools = (await client.list_tools()).tools
        look = await client.call_tool("tools_look", {"text": "é"})
        mails = await client.call_tool("work_mail_search", {"query": "plan"})
        post = await client.call_tool("tools_post", {"text": f"py {REVISION}"})
        got = {
            "revision": client.protocol_version,
            "tools": len(tools),
            "look": look.content[0].text,
            "found": bool(mails.structured_content["items"]),
            "post": post.content[0].text,
            "elicited": bool(links),
        }
        print(json.dumps(got))


asyncio.run(main())
