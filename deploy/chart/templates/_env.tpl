{{/* Settings are variables, so that `towline status` and `towline doctor` find them in the pod. */}}
{{- define "towline.env" -}}
{{- $env := dict "TOWLINE_CONFIG" "/etc/towline/config.yaml" "TOWLINE_ADMIN_SOCKET" "/run/towline/admin.sock" }}
{{- $env = set $env "TOWLINE_REDIRECT" (include "towline.redirect" .) }}
{{- $env = set $env "TOWLINE_DRAIN_TIMEOUT" (printf "%ds" (int .Values.drainSeconds)) }}
{{- $env = set $env "TOWLINE_LOG_FORMAT" .Values.log.format }}
{{- if ne (.Values.log.level | default "info") "info" }}{{ $env = set $env "TOWLINE_LOG_LEVEL" .Values.log.level }}{{ end }}
{{- if .Values.log.access }}{{ $env = set $env "TOWLINE_ACCESS_LOG" "true" }}{{ end }}
{{- if .Values.nodeTrust.dir }}{{ $env = set $env "TOWLINE_NODE_TRUST_DIR" "/host/certs.d" }}{{ end }}
{{- with .Values.trust.nodeBundle }}{{ $env = set $env "SSL_CERT_FILE" (print "/etc/towline-trust/system/" (base .)) }}{{ end }}
{{- if include "towline.injectsCA" . }}{{ $env = set $env "SSL_CERT_FILE" "/etc/towline-trust/system/ca-bundle.crt" }}{{ end }}
{{- range $name, $url := dict "HTTP_PROXY" .Values.proxy.http "HTTPS_PROXY" .Values.proxy.https }}
{{- if and $url (not (contains "@" $url)) }}{{ $env = set $env $name $url }}{{ end }}
{{- end }}
{{- with .Values.proxy.noProxy }}{{ $env = set $env "NO_PROXY" . }}{{ end -}}
- name: NODE_NAME
  valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
{{- range $name, $value := $env }}
- name: {{ $name }}
  value: {{ replace "$" "$$" $value | quote }}
{{- end }}
{{- $exposesMetrics := or .Values.metrics.expose .Values.metrics.podMonitor }}
{{- if or $exposesMetrics (include "towline.followsZarfProxy" .) }}
- name: NODE_IP
  valueFrom: {fieldRef: {fieldPath: status.hostIP}}
{{- end }}
{{- if $exposesMetrics }}
- name: TOWLINE_METRICS_LISTEN
  value: "$(NODE_IP):{{ .Values.metrics.port }}"
{{- end }}
{{- with .Values.extraEnv }}
{{ toYaml . }}
{{- end }}
{{- end }}
