{{/* Where a pod runs, and as whom. The dict also has the "resources" of its init container. */}}
{{- define "tensord.podBasics" -}}
{{- $values := .root.Values -}}
{{- $own := get $values .role -}}
automountServiceAccountToken: false
enableServiceLinks: false
imagePullSecrets: {{ toJson $values.imagePullSecrets }}
{{- range $key, $value := pick $own "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
# No fsGroup: the kubelet would chown the models, and a new ctime is a new version.
securityContext:
  runAsNonRoot: true
  runAsUser: {{ int $values.uid }}
  runAsGroup: {{ int $values.gid }}
  {{- with $values.seLinuxOptions }}
  seLinuxOptions: {{ toJson . }}
  {{- end }}
{{- if and (eq .role "node") $own.chownSocketFolder }}
initContainers:
  - name: socket-folder
    image: {{ include "tensord.image" .root | quote }}
    imagePullPolicy: {{ $values.image.pullPolicy }}
    command: [chown, "{{ int $values.uid }}:{{ int $values.gid }}", /run/tensord]
    securityContext:
      {{- include "tensord.confined" . | nindent 6 }}
      capabilities: {drop: [ALL], add: [CHOWN]}
      runAsNonRoot: false
      runAsUser: 0
    resources: {{ toJson .resources }}
    volumeMounts:
      - {name: socket, mountPath: /run/tensord}
{{- end }}
{{- end }}

{{/* The pod template of either kind of daemon. */}}
{{- define "tensord.pod" -}}
{{- $values := .root.Values -}}
{{- $own := get $values .role -}}
{{- $isNode := eq .role "node" -}}
{{- $models := include "tensord.models" . -}}
{{- $usesSecrets := include "tensord.usesSecrets" .root -}}
metadata:
  labels:
    {{- include "tensord.selector" . | nindent 4 }}
  annotations:
    checksum/config: {{ include "tensord.config" . | sha256sum | quote }}
    prometheus.io/scrape: "true"
    prometheus.io/port: {{ $values.ports.metrics | quote }}
    {{- with $own.podAnnotations }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  {{- include "tensord.podBasics" (dict "root" .root "role" .role "resources" $own.resources) | nindent 2 }}
  containers:
    - name: tensord
      image: {{ include "tensord.image" .root | quote }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      command: [tensord, --config, /etc/tensord/tensord.toml]
      securityContext:
        {{- include "tensord.confined" . | nindent 8 }}
        capabilities: {drop: [ALL]}
      resources: {{ toJson $own.resources }}
      ports:
        {{- if not $isNode }}
        - {name: grpc, containerPort: {{ int $values.ports.grpc }}}
        {{- end }}
        - {name: health, containerPort: {{ int $values.ports.health }}}
        - {name: metrics, containerPort: {{ int $values.ports.metrics }}}
      startupProbe:
        grpc: {port: {{ int $values.ports.health }}}
        periodSeconds: 1
        failureThreshold: {{ int $values.startupSeconds }}
      readinessProbe:
        grpc: {port: {{ int $values.ports.health }}}
        timeoutSeconds: 5
      # A busy daemon gets a minute to answer.
      livenessProbe:
        grpc: {port: {{ int $values.ports.health }}}
        timeoutSeconds: 10
        failureThreshold: 6
      volumeMounts:
        - {name: config, mountPath: /etc/tensord, readOnly: true}
        - {name: socket, mountPath: /run/tensord}
        {{- if $models }}
        - {name: models, mountPath: /models, readOnly: true}
        {{- end }}
        {{- if $usesSecrets }}
        - {name: tls, mountPath: /run/secrets/tls, readOnly: true}
        - {name: token, mountPath: /run/secrets/token, readOnly: true}
        {{- end }}
  volumes:
    - name: config
      configMap: {name: {{ include "tensord.name" . }}}
    - name: socket
      {{- if $isNode }}
      hostPath: {path: {{ $own.socketFolder | quote }}, type: DirectoryOrCreate}
      {{- else }}
      emptyDir: {}
      {{- end }}
    {{- with $models }}
    - name: models
      {{- . | nindent 6 }}
    {{- end }}
    {{- if $usesSecrets }}
    - name: tls
      secret:
        secretName: {{ $values.auth.tlsSecret | quote }}
        # The origin's key stays off the nodes.
        items:
          {{- range $isNode | ternary (list "ca.crt") (list "tls.crt" "tls.key") }}
          - {key: {{ . }}, path: {{ . }}}
          {{- end }}
    - name: token
      secret: {secretName: {{ $values.auth.tokenSecret | quote }}}
    {{- end }}
{{- end }}
