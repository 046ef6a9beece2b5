{{- define "lockkeeper.pods" -}}
{app.kubernetes.io/name: lockkeeper, app.kubernetes.io/instance: {{ .Release.Name | quote }}}
{{- end }}

{{- define "lockkeeper.metadata" -}}
namespace: {{ .Release.Namespace | quote }}
labels: {{ include "lockkeeper.pods" . }}
{{- end }}

{{- define "lockkeeper.sandboxPorts" -}}
[{protocol: TCP, port: 3128}, {protocol: TCP, port: 3130}, {protocol: TCP, port: 5353}, {protocol: UDP, port: 5353}]
{{- end }}

{{- define "lockkeeper.settings" -}}
{{- $url := printf "%s://%s:3128" (ternary "http" "https" (empty .Values.tls.proxy)) .Values.egressAddress }}
{{- $own := dict "data_dir" "/var/lib/lockkeeper" "public_url" .Values.publicUrl "log" (dict "format" "json") "tls" dict }}
{{- $_ := set $own "sandbox" (dict "proxy_url" $url "stub_range" .Values.egressAddress) }}
{{- $_ := set $own "timeouts" (dict "drain" (int .Values.drainSeconds)) }}
{{- range $listener, $secret := .Values.tls }}
{{- if $secret }}
{{- $folder := printf "/run/lockkeeper/%s" $listener }}
{{- $_ := set $own.tls $listener (dict "cert_file" (print $folder "/tls.crt") "key_file" (print $folder "/tls.key")) }}
{{- end }}
{{- end }}
{{- $listen := dict "proxy" "0.0.0.0:3128" "api" "0.0.0.0:3129" "transparent" "0.0.0.0:3130" "dns" "0.0.0.0:5353" }}
{{- set (mergeOverwrite $own .Values.settings) "listen" $listen | toYaml }}
{{- end }}
