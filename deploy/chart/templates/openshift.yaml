{{- if .Values.openshift.enabled }}
{{- $name := include "towline.name" . }}
{{- $clusterName := include "towline.clusterName" . }}
{{- $bind := eq .Values.redirect "bind" }}
{{- $hostPath := not (empty (or (not $bind) .Values.nodeTrust.dir .Values.trust.nodeBundle)) }}
{{- $seccomp := include "towline.seccompProfile" . | fromYaml }}
apiVersion: security.openshift.io/v1
kind: SecurityContextConstraints
metadata:
  name: {{ $clusterName }}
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
  name: {{ $clusterName }}-zarf-scc
  labels:
    {{- include "towline.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:openshift:scc:nonroot-v2"}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:serviceaccounts:zarf"}
{{- if include "towline.followsZarfProxy" . }}
---
# In proxy mode Zarf's two DaemonSets need a fixed user id together with a host port or the host's network,
# which none of OpenShift's own SCCs allows short of `privileged`.
apiVersion: security.openshift.io/v1
kind: SecurityContextConstraints
metadata:
  name: {{ $clusterName }}-zarf-proxy
  labels:
    {{- include "towline.labels" . | nindent 4 }}
users: ["system:serviceaccount:zarf:default"]
allowHostNetwork: true
allowHostPorts: true
allowHostDirVolumePlugin: false
allowHostIPC: false
allowHostPID: false
allowPrivilegedContainer: false
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
requiredDropCapabilities: [ALL]
seccompProfiles: [runtime/default]
runAsUser: {type: MustRunAsNonRoot}
seLinuxContext: {type: MustRunAs}
fsGroup: {type: RunAsAny}
supplementalGroups: {type: RunAsAny}
volumes: [configMap, emptyDir, secret]
{{- end }}
{{- end }}
{{- end }}
