{{- $node := dict "root" . "role" "node" -}}
{{ include "tensord.configMap" $node }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "tensord.metadata" $node | nindent 2 }}
spec:
  # The new daemon takes the cache from the keeper. The two cannot run side by side.
  updateStrategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  selector:
    matchLabels:
      {{- include "tensord.selector" $node | nindent 6 }}
  template:
    {{- include "tensord.pod" $node | nindent 4 }}
