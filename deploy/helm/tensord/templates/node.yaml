{{- $node := dict "root" . "role" "node" -}}
{{ include "tensord.configMap" $node }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "tensord.metadata" $node | nindent 2 }}
spec:
  # A new daemon does not reuse what running workers hold. Were it rolled out under them, the next
  # worker would put a second copy of each model on the node.
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels:
      {{- include "tensord.selector" $node | nindent 6 }}
  template:
    {{- include "tensord.pod" $node | nindent 4 }}
