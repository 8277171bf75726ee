{{- if .Values.provider.enabled }}
{{- $name := .Release.Name }}
{{- $accounts := printf "system:serviceaccount:%s:%s" .Release.Namespace $name }}
{{- $keep := dict "helm.sh/resource-policy" "keep" | toJson }}
{{- $volume := "^pacer-k8s-[0-9a-f]{12}-[0-9a-f]{12}$" }}
# The right to make volumes would otherwise be a right to every node's files.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: {{ $name }}-volumes}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [persistentvolumes], operations: [CREATE, DELETE]}
  matchConditions:
    - {name: controller, expression: "request.userInfo.username == '{{ $accounts }}-controller'"}
  validations:
    - expression: >-
        (object == null ? oldObject : object).metadata.name.matches('{{ $volume }}')
      message: Pacer's controller may make and delete only the volumes of tenants' sockets
    - expression: >-
        object == null || has(object.spec.hostPath) && has(object.spec.claimRef)
        && object.spec.hostPath.path == '{{ .Values.provider.socketDir }}/' + object.metadata.name.substring(size('pacer-'))
        && object.spec.hostPath.type == 'Directory'
        && object.spec.persistentVolumeReclaimPolicy == 'Retain'
      message: Pacer's controller may make a volume only of the socket directory that it is named for, and only for one claim
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: {{ $name }}-claims}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [persistentvolumeclaims], operations: [CREATE, DELETE]}
  matchConditions:
    - {name: controller, expression: "request.userInfo.username == '{{ $accounts }}-controller'"}
  validations:
    - expression: >-
        (object == null ? oldObject : object).spec.?volumeName.orValue('').matches('{{ $volume }}')
      message: Pacer's controller may make and delete only the claims of tenants' sockets
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: {{ $name }}-reports}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [pacer.internal], apiVersions: ["*"], resources: [shapers/status], operations: [UPDATE]}
  matchConditions:
    - {name: agent, expression: "request.userInfo.username == '{{ $accounts }}-agent'"}
  validations:
    - expression: request.name in request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
      message: Pacer's agent may report only for the node that its token names
---
# A Role with wildcards lets a namespace's own administrator edit its Namespace, and its Tenants' statuses. These two
# ask for a right in the whole cluster. They outlast the release, as the grants and the statuses do.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: {{ $name }}-grants, annotations: {{ $keep }}}
spec:
  matchConstraints:
    resourceRules:
      # A write to either subresource can change annotations too.
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [namespaces, namespaces/status, namespaces/finalize]
        operations: [CREATE, UPDATE]
  variables:
    - {name: after, expression: "object.metadata.?annotations.orValue({})"}
    - {name: before, expression: "oldObject == null ? {} : oldObject.metadata.?annotations.orValue({})"}
  validations:
    - expression: >-
        [variables.before, variables.after].all(annotations, annotations.all(key,
          !key.startsWith('grant.pacer.internal/') || variables.before[?key] == variables.after[?key]))
        || authorizer.group('pacer.internal').resource('tenants').check('grant').allowed()
      message: changing a grant.pacer.internal/ annotation takes the verb `grant` on tenants.pacer.internal, in a ClusterRoleBinding
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: {{ $name }}-statuses, annotations: {{ $keep }}}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [pacer.internal], apiVersions: ["*"], resources: [tenants/status], operations: [UPDATE]}
  validations:
    - expression: authorizer.group('pacer.internal').resource('tenants').subresource('status').check('patch').allowed()
      message: a Tenant's status is for Pacer's controller to write
{{- range list "volumes" "claims" "reports" "grants" "statuses" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}-{{ . }}
  {{- if has . (list "grants" "statuses") }}
  annotations: {{ $keep }}
  {{- end }}
spec: {policyName: {{ $name }}-{{ . }}, validationActions: [Deny]}
{{- end }}
{{- end }}
