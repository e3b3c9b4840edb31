{{- if .Values.openshift.enabled }}
{{- $name := include "towline.name" . }}
{{- $bind := eq .Values.redirect "bind" }}
{{- $hostPath := not (empty (or (not $bind) .Values.nodeTrust.dir .Values.trust.nodeBundle)) }}
{{- $seccomp := include "towline.seccompProfile" . | fromYaml }}
apiVersion: security.openshift.io/v1
kind: SecurityContextConstraints
metadata:
  name: {{ $name }}
  labels:
    {{- include "towline.labels" . | nindent 4 }}
users: ["system:serviceaccount:{{ .Release.Namespace }}:{{ $name }}"]
allowHostNetwork: true
allowHostDirVolumePlugin: {{ $hostPath }}
allowHostIPC: false
allowHostPID: false
allowHostPorts: false
allowPrivilegedContainer: false
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
allowedCapabilities: [{{ if not $bind }}{{ include "towline.capabilities" . }}{{ end }}]
requiredDropCapabilities: [ALL]
{{- if eq $seccomp.type "Localhost" }}
seccompProfiles: [{{ print "localhost/" $seccomp.localhostProfile | quote }}]
{{- else }}
# Pods from before a change to Unconfined keep running under the default.
seccompProfiles: [runtime/default{{ if eq $seccomp.type "Unconfined" }}, unconfined{{ end }}]
{{- end }}
runAsUser: {type: RunAsAny}
seLinuxContext: {type: RunAsAny}
fsGroup: {type: RunAsAny}
supplementalGroups: {type: RunAsAny}
volumes: [configMap, emptyDir, projected, secret{{ if $hostPath }}, hostPath{{ end }}]
{{- if include "towline.injectsCA" . }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-trusted-ca
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "towline.labels" . | nindent 4 }}
    config.openshift.io/inject-trusted-cabundle: "true"
{{- end }}
{{- if .Values.openshift.zarfGrant }}
---
# Cluster-scoped, since the zarf namespace comes and goes.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}-zarf-scc
  labels:
    {{- include "towline.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:openshift:scc:nonroot-v2"}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:serviceaccounts:zarf"}
{{- end }}
{{- end }}
