{{- with .Values.networkPolicy }}
{{- if .enabled }}
{{- if not (or .nodeCIDRs .cilium $.Values.openshift.enabled) }}
{{- fail "networkPolicy.nodeCIDRs is empty; list the addresses that the nodes' traffic comes from" }}
{{- end }}
apiVersion: {{ if .cilium }}cilium.io/v2{{ else }}networking.k8s.io/v1{{ end }}
kind: {{ if .cilium }}Cilium{{ end }}NetworkPolicy
metadata:
  name: {{ include "towline.clusterName" $ }}
  namespace: {{ required "networkPolicy.namespace must name the registry's namespace" .namespace | quote }}
  labels:
    {{- include "towline.labels" $ | nindent 4 }}
spec:
  {{- if .cilium }}
  endpointSelector: {{ toJson .podSelector }}
  ingress:
    - fromEntities: [host, remote-node]
      {{- with .ports }}
      toPorts:
        - ports:
            {{- range . }}
            - {protocol: TCP, port: {{ quote . }}}
            {{- end }}
      {{- end }}
  {{- else }}
  podSelector: {{ toJson .podSelector }}
  policyTypes: [Ingress]
  ingress:
    - from:
        {{- range .nodeCIDRs }}
        - ipBlock: {cidr: {{ quote . }}}
        {{- end }}
        {{- if $.Values.openshift.enabled }}
        - namespaceSelector:
            matchLabels: {policy-group.network.openshift.io/host-network: ""}
        {{- end }}
      {{- with .ports }}
      ports:
        {{- range . }}
        - {protocol: TCP, port: {{ toJson . }}}
        {{- end }}
      {{- end }}
  {{- end }}
{{- end }}
{{- end }}
