{{- if .Values.priorityQuota }}
apiVersion: v1
kind: ResourceQuota
metadata:
  {{- include "towline.metadata" . | nindent 2 }}
spec:
  # It has to exist, and is not meant to limit anything.
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [{{ quote .Values.priorityClassName }}]}
{{- end }}
