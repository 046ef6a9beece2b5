description: Codex, with an API key that it cannot read
allow:
  # With `methods`, the rule would refuse the WebSocket that Codex can use.
  - {host: "api.openai.com:443", paths: [/v1/responses, /v1/responses/compact]}
  # A notice that Codex shows at an interactive start.
  - {host: "raw.githubusercontent.com:443", methods: [GET], paths: [/openai/codex/main/announcement_tip.toml]}
secrets:
  CODEX_API_KEY: {hosts: [api.openai.com], or: [OPENAI_API_KEY]}
home: codex
files:
  # Only with a provider of its own does Codex take its key from a variable in every mode.
  .codex/config.toml: |
    model_provider = "lockkeeper"
    check_for_update_on_startup = false

    [model_providers.lockkeeper]
    name = "OpenAI"
    base_url = "https://api.openai.com/v1"
    env_key = "CODEX_API_KEY"

    [analytics]
    enabled = false

    [features]
    api_key_model_discovery = false
    daemon_auto_start = false
    plugins = false
