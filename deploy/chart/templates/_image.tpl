{{/* The image's reference. With a digest, the tag is left out unless one is given. */}}
{{- define "towline.image" -}}
{{- $tag := .Values.image.tag | default (ternary .Chart.AppVersion "" (empty .Values.image.digest)) }}
{{- .Values.image.repository }}{{ with $tag }}:{{ . }}{{ end }}{{ with .Values.image.digest }}@{{ . }}{{ end }}
{{- end }}

{{/* The port of the image's registry if that is on loopback: "0" if the name has none. */}}
{{- define "towline.imageLoopbackPort" -}}
{{- $parts := splitList "/" .Values.image.repository }}
{{- $host := print (first $parts) ":" }}
{{- if and (gt (len $parts) 1) (or (hasPrefix "localhost:" $host) (hasPrefix "127." $host) (hasPrefix "[::1]:" $host)) }}
{{- splitList ":" (first $parts) | last | atoi }}
{{- end }}
{{- end }}

{{/*
A runtime verifies no certificate on loopback, so it would take an image named localhost/... from
whatever holds the node's port 443, and towline runs as root. Such a name is never pulled.
*/}}
{{- define "towline.pullPolicy" -}}
{{- $policy := .Values.image.pullPolicy }}
{{- $port := include "towline.imageLoopbackPort" . }}
{{- $isRouted := and .Values.discover (ge (atoi $port) 30000) (le (atoi $port) 32767) }}
{{- range .Values.routes }}{{ if eq (print .port) $port }}{{ $isRouted = true }}{{ end }}{{ end }}
{{- if .Values.payload.configMaps }}
{{- ternary "Always" "Never" (eq $policy "Always") }}
{{- else if $isRouted }}
{{- fail (print "image.repository is on port " $port ", which towline routes, so a new node could never pull it; name a registry that nodes reach without towline") }}
{{- else if ne $port "0" }}
{{- $policy }}
{{- else if eq $policy "Always" }}
{{- fail (print .Values.image.repository " would be pulled unverified from whatever holds a node's port 443; set image.repository to your mirror's, or leave image.pullPolicy alone") }}
{{- else }}
{{- print "Never" }}
{{- end }}
{{- end }}
