{{/* A daemon's tensord.toml. JSON's strings, numbers, booleans and arrays are TOML's too. */}}
{{- define "tensord.config" -}}
{{- $values := .root.Values -}}
{{- $usesSecrets := include "tensord.usesSecrets" .root -}}
{{- $config := dict
      "socket" "/run/tensord/tensord.sock"
      "health" (printf "0.0.0.0:%d" (int $values.ports.health))
      "metrics" (printf "0.0.0.0:%d" (int $values.ports.metrics))
      "log-format" "json" -}}
{{- if include "tensord.models" . -}}
  {{- $_ := set $config "roots" (list "/models") -}}
{{- end -}}

{{- if eq .role "origin" -}}
  {{- $_ := set $config "listen" (printf "0.0.0.0:%d" (int $values.ports.grpc)) -}}
  {{- if $usesSecrets -}}
    {{- $_ := set $config "token-file" "/run/secrets/token/token" -}}
    {{- $_ := set $config "tls-cert" "/run/secrets/tls/tls.crt" -}}
    {{- $_ := set $config "tls-key" "/run/secrets/tls/tls.key" -}}
  {{- else -}}
    {{- $_ := set $config "insecure" true -}}
  {{- end -}}
{{- else -}}
  {{- $_ := set $config "group" (int $values.gid) -}}
  {{- $_ := set $config "keeper" "/run/tensord/keeper.sock" -}}
  {{- with include "tensord.upstream" .root -}}
    {{- $_ := set $config "upstream" . -}}
  {{- end -}}
  {{- if $usesSecrets -}}
    {{- $_ := set $config "upstream-token-file" "/run/secrets/token/token" -}}
    {{- $_ := set $config "upstream-tls-ca" "/run/secrets/tls/ca.crt" -}}
  {{- end -}}
{{- end -}}

{{- range $key, $value := mergeOverwrite $config (get $values .role).config }}
{{ $key }} = {{ toJson $value }}
{{- end }}
{{- end }}

{{- define "tensord.configMap" -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "tensord.metadata" . | nindent 2 }}
data:
  tensord.toml: |
    {{- include "tensord.config" . | trim | nindent 4 }}
{{- end }}
