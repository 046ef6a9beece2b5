description: Gemini CLI, with an API key that it cannot read
allow:
  - host: generativelanguage.googleapis.com:443
    methods: [POST]
    paths:
      - "/v1beta/models/*:countTokens"
      - "/v1beta/models/*:generateContent"
      - "/v1beta/models/*:streamGenerateContent"
secrets:
  GEMINI_API_KEY: [generativelanguage.googleapis.com]
env:
  # Without it, Gemini CLI takes a prompt from the command line only in a folder that was trusted by hand.
  - GEMINI_CLI_TRUST_WORKSPACE=true
home: gemini
files:
  .gemini/settings.json: |
    {
      "general": {"enableAutoUpdate": false, "enableAutoUpdateNotification": false},
      "privacy": {"usageStatisticsEnabled": false},
      "security": {"auth": {"selectedType": "gemini-api-key"}}
    }
