# The stub answers every allowed name with this address.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-egress
  {{- include "lockkeeper.metadata" . | nindent 2 }}
spec:
  clusterIP: {{ .Values.egressAddress | quote }}
  selector: {{ include "lockkeeper.pods" . }}
  ports:
    - {name: proxy, port: 3128}
    - {name: http, port: 80, targetPort: 3130}
    - {name: https, port: 443, targetPort: 3130}
    - {name: dns, port: 53, targetPort: 5353, protocol: UDP}
    - {name: dns-tcp, port: 53, targetPort: 5353}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-api
  {{- include "lockkeeper.metadata" . | nindent 2 }}
spec:
  clusterIP: {{ .Values.apiAddress | quote }}
  selector: {{ include "lockkeeper.pods" . }}
  ports:
    - {name: api, port: 3129}
