apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
  {{- include "lockkeeper.metadata" . | nindent 2 }}
data:
  settings.yaml: |
    {{- include "lockkeeper.settings" . | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
  {{- include "lockkeeper.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{ include "lockkeeper.pods" . }}
  template:
    metadata:
      labels: {{ include "lockkeeper.pods" . }}
      annotations:
        checksum/settings: {{ include "lockkeeper.settings" . | sha256sum | quote }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The pause before the signal, the drain, and the last commits.
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 45 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{ include "lockkeeper.pods" . }}
      containers:
        - name: lockkeeper
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          args: [serve]
          env:
            - {name: LOCKKEEPER_CONFIG, value: /etc/lockkeeper/settings.yaml}
            # As files, so that a new master key arrives with no restart.
            - {name: LOCKKEEPER_MASTER_KEY_FILE, value: /run/lockkeeper/secret/master-key}
            - {name: LOCKKEEPER_OPERATOR_KEY_FILE, value: /run/lockkeeper/secret/operator-key}
            - {name: LOCKKEEPER_DATABASE_URL_FILE, value: /run/lockkeeper/secret/database-url}
          ports:
            - {name: proxy, containerPort: 3128}
            - {name: api, containerPort: 3129}
          {{- $scheme := ternary "HTTP" "HTTPS" (empty .Values.tls.api) }}
          startupProbe:
            httpGet: {path: /healthz, port: api, scheme: {{ $scheme }}}
            periodSeconds: 2
            failureThreshold: 300
          # Not /readyz: a restart would lose the records that are held while the database is away.
          livenessProbe:
            httpGet: {path: /healthz, port: api, scheme: {{ $scheme }}}
            timeoutSeconds: 5
          # When the database is away all are unready, and they can still serve for a minute.
          readinessProbe:
            httpGet: {path: /readyz, port: api, scheme: {{ $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 10
          lifecycle:
            # For the Services to stop sending it connections.
            preStop: {sleep: {seconds: 5}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - {name: settings, mountPath: /etc/lockkeeper, readOnly: true}
            - {name: data, mountPath: /var/lib/lockkeeper}
            {{- $secrets := merge (dict "secret" .Values.secret) .Values.tls }}
            {{- range $name, $secret := $secrets }}{{ if $secret }}
            - {name: {{ $name }}, mountPath: /run/lockkeeper/{{ $name }}, readOnly: true}
            {{- end }}{{ end }}
      volumes:
        - {name: settings, configMap: {name: {{ .Release.Name }}}}
        - {name: data, emptyDir: {}}
        {{- range $name, $secret := $secrets }}{{ if $secret }}
        - {name: {{ $name }}, secret: {secretName: {{ $secret | quote }}, defaultMode: 288}}
        {{- end }}{{ end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .Release.Name }}
  {{- include "lockkeeper.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{ include "lockkeeper.pods" . }}
