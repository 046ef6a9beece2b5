# What the conformance suite requires for this revision and Lockkeeper refuses on purpose.
client: []

server:
  # Lockkeeper brokers tools. Resources, prompts and completions would be text from a server that no admin has reviewed.
  - completion-complete
  - resources-list
  - resources-read-text
  - resources-read-binary
  - resources-templates-read
  - sep-2164-resource-not-found
  - prompts-list
  - prompts-get-simple
  - prompts-get-with-args
  - prompts-get-embedded-resource
  - prompts-get-with-image
  - caching:sep-2549-prompts-list-caching-hints
  - caching:sep-2549-resources-list-caching-hints
  - caching:sep-2549-resources-templates-list-caching-hints
  - input-required-result-non-tool-request

  # A server cannot use the worker's model or read its roots. So no tool needs a capability of the client's.
  - input-required-result-basic-sampling
  - input-required-result-basic-list-roots
  - input-required-result-multiple-input-requests
  - input-required-result-capability-check
  - server-stateless:sep-2575-server-rejects-undeclared-capability
  - server-stateless:sep-2575-missing-capability-http-400

  # These answer a server's form, which is never put before a person. The only input request is an approval's link.
  - input-required-result-basic-elicitation
  - input-required-result-multi-round
  - input-required-result-ignore-extra-params
