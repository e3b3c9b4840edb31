{{- define "towline.name" -}}
{{- if hasPrefix "towline" .Release.Name }}{{ .Release.Name }}{{ else }}towline-{{ .Release.Name }}{{ end }}
{{- end }}

{{- define "towline.selector" -}}
app.kubernetes.io/name: towline
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "towline.labels" -}}
{{ include "towline.selector" . }}
zarf.dev/agent: ignore
{{- end }}

{{/* The metadata of an object in the release's namespace. It ends in its labels. */}}
{{- define "towline.metadata" -}}
name: {{ include "towline.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "towline.labels" . | nindent 2 }}
{{- end }}

{{/* The namespaces that routes refer to, as a JSON list. */}}
{{- define "towline.watched" -}}
{{- $all := list }}
{{- range .Values.discover }}{{ $all = append $all .namespace }}{{ end }}
{{- range .Values.routes }}
{{- $all = concat $all (list (dig "service" "namespace" "" .) (dig "realm" "service" "namespace" "" .)) }}
{{- end }}
{{- $all | compact | uniq | sortAlpha | toJson }}
{{- end }}

{{- define "towline.binary" -}}
{{ if .Values.payload.configMaps }}/run/towline/towline{{ else }}/towline{{ end }}
{{- end }}

{{- define "towline.injectsCA" -}}
{{ if and .Values.openshift.enabled .Values.openshift.trustedCA (not .Values.trust.nodeBundle) }}true{{ end }}
{{- end }}

{{- define "towline.seLinuxType" -}}
{{- $needed := or .Values.nodeTrust.dir (and .Values.openshift.enabled (ne .Values.redirect "bind")) }}
{{- .Values.seLinuxType | default (ternary "spc_t" "" (not (empty $needed))) }}
{{- end }}

{{- define "towline.capabilities" -}}
BPF, NET_ADMIN{{ if .Values.raiseMemlock }}, SYS_RESOURCE{{ end }}
{{- end }}
