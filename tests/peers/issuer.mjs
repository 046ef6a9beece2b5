// An OpenID provider that we did not write. Any password will do, and a name's first part is its group.
import { generateKeyPairSync } from "node:crypto";
import { createServer } from "node:http";
import Provider from "oidc-provider";

const server = createServer();
await new Promise((resolve) => server.listen(0, "127.0.0.1", resolve));
const { port } = server.address();

const key = (kind, options) => generateKeyPairSync(kind, options).privateKey.export({ format: "jwk" });
const provider = new Provider(`http://issuer.test:${port}`, {
  clients: [
    {
      client_id: "lockkeeper",
      client_secret: process.env.SECRET,
      redirect_uris: ["http://console.test/sign-in/callback"],
      id_token_signed_response_alg: process.env.ALG,
    },
    { client_id: "platform", token_endpoint_auth_method: "none", redirect_uris: ["http://app.test/back"] },
  ],
  jwks: { keys: [key("rsa", { modulusLength: 2048 }), key("ec", { namedCurve: "P-256" }), key("ed25519")] },
  cookies: { keys: ["for-a-test"] },
  pkce: { required: () => true },
  conformIdTokenClaims: false,
  claims: { email: ["email", "email_verified"], profile: ["groups", "company"] },
  findAccount: (_, sub) => ({
    accountId: sub,
    claims: () => ({ sub, email: `${sub}@example.org`, email_verified: true, groups: [sub.split("-")[0]], company: "Acme Ltd" }),
  }),
});
server.on("request", provider.callback());
console.log(String(port));
