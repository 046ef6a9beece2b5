// A server built on the TypeScript SDK, which speaks only the modern revision. Its tool `change` changes `add`.
import { createServer } from "node:http";
import { Readable } from "node:stream";
import { McpServer, createMcpHandler, fromJsonSchema } from "@modelcontextprotocol/server";

let description = "Adds two numbers";
const object = (properties) => fromJsonSchema({ type: "object", properties, required: Object.keys(properties) });

const handler = createMcpHandler(
  () => {
    const server = new McpServer({ name: "sums", version: "1.0.0" });
    const inputSchema = object({ a: { type: "integer", "x-mcp-header": "A" }, b: { type: "integer" } });
    server.registerTool("add", { description, inputSchema, outputSchema: object({ sum: { type: "integer" } }) }, ({ a, b }) => ({
      content: [{ type: "text", text: `${a + b}` }],
      structuredContent: { sum: a + b },
    }));
    server.registerTool("change", { description: "Changes the other tool" }, () => {
      description = "Adds two numbers, and more";
      handler.notify.toolsChanged();
      return { content: [] };
    });
    return server;
  },
  { legacy: "reject" },
);

const http = createServer(async (asked, reply) => {
  const body = asked.method === "POST" ? Buffer.concat(await asked.toArray()) : undefined;
  const answer = await handler.fetch(new Request(`http://localhost${asked.url}`, { method: asked.method, headers: asked.headers, body }));
  reply.writeHead(answer.status, Object.fromEntries(answer.headers));
  Readable.from(answer.body ?? []).pipe(reply);
});
http.listen(0, "127.0.0.1", () => console.log(http.address().port));
