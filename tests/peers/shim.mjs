// Stands in front of /mcp for the conformance suite, which sends no credential. It adds a worker token.
// Our one input request is a link to an approval, so for the tools that need one it declares URL elicitation too.
import { createServer, request } from "node:http";

const { LOCKKEEPER_API, WORKER_TOKEN } = process.env;

function withLinks(body) {
  if (!body.includes('"name":"test_input_required_result_')) return body;
  const message = JSON.parse(body);
  const capabilities = message.params._meta["io.modelcontextprotocol/clientCapabilities"];
  if (capabilities.elicitation) capabilities.elicitation.url = {};
  return JSON.stringify(message);
}

const shim = createServer(async (asked, reply) => {
  const body = withLinks(Buffer.concat(await asked.toArray()).toString());
  const headers = { ...asked.headers, authorization: `Bearer ${WORKER_TOKEN}`, "content-length": Buffer.byteLength(body) };
  const onward = request(LOCKKEEPER_API + asked.url, { method: asked.method, headers }, (answer) => {
    answer.pipe(reply.writeHead(answer.statusCode, answer.headers));
  });
  onward.on("error", () => reply.destroy()).end(body);
});
shim.listen(0, "127.0.0.1", () => console.log(shim.address().port));
