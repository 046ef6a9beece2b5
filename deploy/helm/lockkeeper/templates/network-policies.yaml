{{- /* Each selects every pod, so that a missing label opens nothing. None allows the cluster's DNS, which would carry data out. */}}
{{- $sandboxPorts := include "lockkeeper.sandboxPorts" . }}
{{- $apiPorts := "[{protocol: TCP, port: 3129}]" }}
{{- range $kind, $namespaces := dict "sandboxes" .Values.sandboxNamespaces "workers" .Values.workerNamespaces }}
{{- range $namespaces }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $.Release.Name }}-{{ $kind }}
  namespace: {{ quote . }}
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
  ingress: []
  egress:
    - to:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ $.Release.Namespace | quote }}}
          podSelector:
            matchLabels: {{ include "lockkeeper.pods" $ }}
      ports: {{ ternary $sandboxPorts $apiPorts (eq $kind "sandboxes") }}
---
{{- end }}
{{- end }}
# The other side of those, so that one deleted policy does not give sandboxes the API.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}
  {{- include "lockkeeper.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{ include "lockkeeper.pods" . }}
  policyTypes: [Ingress]
  ingress:
    {{- range .Values.sandboxNamespaces }}
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote . }}}
      ports: {{ $sandboxPorts }}
    {{- end }}
    - from:
        {{- range .Values.workerNamespaces }}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote . }}}
        {{- end }}
        {{- if not .Values.apiNamespaceLabels }}{{ fail "apiNamespaceLabels is empty, which would open the API to every namespace" }}{{ end }}
        - namespaceSelector:
            matchLabels: {{ toJson .Values.apiNamespaceLabels }}
      ports: {{ $apiPorts }}
