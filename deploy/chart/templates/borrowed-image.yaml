{{- if .Values.payload.configMaps }}
# A borrowed image brings variables of its own, such as a proxy. These blank those that towline would
# read. They come first in envFrom, so every variable that the pod is given still wins.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "towline.name" . }}-borrowed-image
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "towline.labels" . | nindent 4 }}
data:
  {{- range splitList " " "HTTP_PROXY HTTPS_PROXY NO_PROXY http_proxy https_proxy no_proxy SSL_CERT_FILE SSL_CERT_DIR RES_OPTIONS GLIBC_TUNABLES" }}
  {{ . }}: ""
  {{- end }}
  KUBECONFIG: /nonexistent
  # With this, towline does not look for a CA bundle among the image's files.
  TOWLINE_BORROWED_IMAGE: "true"
{{- end }}
