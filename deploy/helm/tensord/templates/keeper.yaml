{{- $keeper := dict "root" . "role" "keeper" -}}
{{- $own := .Values.node -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "tensord.metadata" $keeper | nindent 2 }}
spec:
  # It holds each node's cache while the daemon's pod is replaced, so it must not be replaced too.
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels:
      {{- include "tensord.selector" $keeper | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "tensord.selector" $keeper | nindent 8 }}
    spec:
      {{- include "tensord.podBasics" (dict "root" . "role" "node" "resources" .Values.keeper.resources) | nindent 6 }}
      containers:
        - name: keeper
          image: {{ include "tensord.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [tensord-keeper, /run/tensord/keeper.sock]
          securityContext:
            {{- include "tensord.confined" . | nindent 12 }}
            capabilities: {drop: [ALL]}
          resources: {{ toJson .Values.keeper.resources }}
          volumeMounts:
            - {name: socket, mountPath: /run/tensord}
      volumes:
        - name: socket
          hostPath: {path: {{ $own.socketFolder | quote }}, type: DirectoryOrCreate}
