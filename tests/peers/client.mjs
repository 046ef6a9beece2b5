// A worker on the TypeScript SDK. Its person approves whatever link it is asked to show. It prints what it got.
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";

const { LOCKKEEPER_API, WORKER_TOKEN, PERSON_TOKEN, REVISION } = process.env;
const bearer = (token) => ({ authorization: `Bearer ${token}` });
const revision = REVISION === "2026-07-28" ? { versionNegotiation: { mode: "auto" } } : { supportedProtocolVersions: [REVISION] };
const client = new Client({ name: "worker", version: "1.0.0" }, { capabilities: { elicitation: { url: {} } }, ...revision });
let elicited = false;

async function approve(link) {
  const approval = `${LOCKKEEPER_API}/v1/approvals/${link.split("/").at(-1)}`;
  const { digest } = await (await fetch(approval, { headers: bearer(PERSON_TOKEN) })).json();
  await fetch(approval, { method: "POST", headers: bearer(PERSON_TOKEN), body: JSON.stringify({ decision: "approve", digest }) });
}

client.setRequestHandler("elicitation/create", async ({ params }) => {
  elicited = true;
  await approve(params.url);
  return { action: "accept" };
});
await client.connect(new StreamableHTTPClientTransport(new URL("/mcp", LOCKKEEPER_API), { requestInit: { headers: bearer(WORKER_TOKEN) } }));

const { tools } = await client.listTools();
const look = await client.callTool({ name: "tools_look", arguments: { text: "é" } });
const mails = await client.callTool({ name: "work_mail_search", arguments: { query: "plan" } });
const note = () => client.callTool({ name: "tools_post", arguments: { text: `ts ${REVISION}` } });
let post = await note();
if (post.isError) {
  await approve(post._meta["lockkeeper/call"].approval_url);
  post = await note();
}
const said = (result) => result.content[0].text;
const found = mails.structuredContent.items.length > 0;
console.log(JSON.stringify({ revision: client.getNegotiatedProtocolVersion(), tools: tools.length, look: said(look), found, post: said(post), elicited }));
await client.close();
