# What the conformance suite requires for this revision and Lockkeeper refuses on purpose.
client:
  # It has the client fill in a server's form. A server gets nothing of a person's but the call's arguments.
  - elicitation-sep1034-client-defaults

server:
  # Lockkeeper brokers tools. Resources, prompts and completions would be text from a server that no admin has reviewed.
  - completion-complete
  - resources-list
  - resources-read-text
  - resources-read-binary
  - resources-templates-read
  - resources-subscribe
  - resources-unsubscribe
  - prompts-list
  - prompts-get-simple
  - prompts-get-with-args
  - prompts-get-embedded-resource
  - prompts-get-with-image

  # A server's log messages are dropped, as unreviewed text.
  - logging-set-level
  - tools-call-with-logging

  # A server cannot use the worker's model, or put a form before its person.
  - tools-call-sampling
  - tools-call-elicitation
  - elicitation-sep1034-defaults
  - elicitation-sep1330-enums
