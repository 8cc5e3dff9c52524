{{/* Where a template takes a dict, it has "root", the chart's context, and "role", such as node. */}}

{{- define "tensord.name" -}}
{{- $release := .root.Release.Name -}}
{{- $full := contains "tensord" $release | ternary $release (printf "%s-tensord" $release) -}}
{{ $full | trunc 56 | trimSuffix "-" }}-{{ .role }}
{{- end }}

{{- define "tensord.selector" -}}
app.kubernetes.io/name: tensord
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
app.kubernetes.io/component: {{ .role }}
{{- end }}

{{- define "tensord.metadata" -}}
name: {{ include "tensord.name" . }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "tensord.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .root.Release.Service }}
{{- end }}

{{/* It takes the chart's context. */}}
{{- define "tensord.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "tensord.confined" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* What the nodes fetch from, if anything. It takes the chart's context. */}}
{{- define "tensord.upstream" -}}
{{- with .Values -}}
{{- if and .origin.enabled .node.upstream -}}
  {{- fail "a node has one upstream: unset node.upstream or origin.enabled" -}}
{{- end -}}
{{- if .origin.enabled -}}
  {{- $name := include "tensord.name" (dict "root" $ "role" "origin") -}}
  {{- $scheme := .auth.insecure | ternary "grpc" "grpcs" -}}
  {{- printf "%s://%s.%s.svc:%d" $scheme $name $.Release.Namespace (int .ports.grpc) -}}
{{- else -}}
  {{- .node.upstream -}}
{{- end -}}
{{- end -}}
{{- end }}

{{/* "true" if the daemons use the secrets. It takes the chart's context. */}}
{{- define "tensord.usesSecrets" -}}
{{- $auth := .Values.auth -}}
{{- if and $auth.insecure (or $auth.tlsSecret $auth.tokenSecret) -}}
  {{- fail "auth.insecure cannot go with auth.tlsSecret or auth.tokenSecret" -}}
{{- else if and (include "tensord.upstream" .) (not $auth.insecure) -}}
  {{- if not (and $auth.tlsSecret $auth.tokenSecret) -}}
    {{- fail "set auth.tlsSecret and auth.tokenSecret, or auth.insecure to go without both" -}}
  {{- end -}}
  true
{{- end -}}
{{- end }}

{{/* The source of the volume at /models, if there is one. */}}
{{- define "tensord.models" -}}
{{- $models := (get .root.Values .role).models -}}
{{- if $models -}}
  {{- toYaml $models -}}
{{- else if eq .role "origin" -}}
  {{- fail "set origin.models to a volume source, such as a persistentVolumeClaim" -}}
{{- else if not (include "tensord.upstream" .root) -}}
  hostPath: {path: /srv/models, type: Directory}
{{- end -}}
{{- end }}
