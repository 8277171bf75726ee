{{- /* RBAC cannot limit a right to some values of a field. provider-admission.yaml does that. */}}
{{- if .Values.provider.enabled }}
{{- $name := .Release.Name }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: {{ $name }}-controller}
rules:
  - apiGroups: [""]
    resources: [namespaces, nodes]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [persistentvolumeclaims, persistentvolumes]
    verbs: [list, watch, create, delete]
  - apiGroups: [pacer.internal]
    resources: [tenants]
    verbs: [list, watch]
  - apiGroups: [pacer.internal]
    resources: [tenants/status]
    verbs: [patch]
  - apiGroups: [pacer.internal]
    resources: [shapers]
    verbs: [list, watch, create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: {{ $name }}-agent}
rules:
  - apiGroups: [pacer.internal]
    resources: [shapers]
    verbs: [list, watch]
  - apiGroups: [pacer.internal]
    resources: [shapers/status]
    verbs: [patch]
{{- range list "controller" "agent" }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "pacer.metadata" (list $ .) | nindent 2 }}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: {{ $name }}-{{ . }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}-{{ . }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-{{ . }}, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
---
# Whoever may edit a namespace's workloads may edit its Tenants.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-edit
  labels: {rbac.authorization.k8s.io/aggregate-to-edit: "true"}
rules:
  - apiGroups: [pacer.internal]
    resources: [tenants]
    verbs: [create, update, patch, delete, deletecollection]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-view
  labels: {rbac.authorization.k8s.io/aggregate-to-view: "true"}
rules:
  - apiGroups: [pacer.internal]
    resources: [tenants]
    verbs: [get, list, watch]
{{- end }}
