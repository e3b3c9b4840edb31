apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "towline.metadata" . | nindent 2 }}
data:
  config.yaml: |
    {{- pick .Values "routes" "discover" | toYaml | nindent 4 }}
  {{- range $name, $content := .Values.trust.files }}
  {{ quote $name }}: {{ toJson $content }}
  {{- end }}
