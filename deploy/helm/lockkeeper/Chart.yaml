apiVersion: v2
name: lockkeeper
description: The only network route of AI-agent sandboxes, and the broker that holds their credentials
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.30.0-0"
