{{- if .Values.origin.enabled }}
{{- $origin := dict "root" . "role" "origin" -}}
{{ include "tensord.configMap" $origin }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "tensord.metadata" $origin | nindent 2 }}
spec:
  replicas: {{ int .Values.origin.replicas }}
  selector:
    matchLabels:
      {{- include "tensord.selector" $origin | nindent 6 }}
  template:
    {{- include "tensord.pod" $origin | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "tensord.metadata" $origin | nindent 2 }}
spec:
  selector:
    {{- include "tensord.selector" $origin | nindent 4 }}
  ports:
    - {name: grpc, port: {{ int .Values.ports.grpc }}, targetPort: grpc}
{{- end }}
