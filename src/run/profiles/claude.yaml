description: Claude Code, with an API key that it cannot read
allow:
  - {host: "api.anthropic.com:443", methods: [POST], paths: [/v1/messages, /v1/messages/count_tokens]}
  - host: api.anthropic.com:443
    methods: [GET, HEAD]
    paths: [/api/hello, /api/claude_code/settings, /api/claude_code/policy_limits]
  # The check of the connection before a first interactive start.
  - {host: "platform.claude.com:443", methods: [GET], paths: [/v1/oauth/hello]}
secrets:
  ANTHROPIC_API_KEY: [api.anthropic.com]
env:
  - CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1
  - CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL=1
home: claude
files:
  # Claude Code asks before it uses a key, and knows an approved key by its last 20 characters.
  .claude.json: |
    {"customApiKeyResponses": {"approved": ["er-ANTHROPIC_API_KEY"], "rejected": []}}
