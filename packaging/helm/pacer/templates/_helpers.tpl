{{/* The labels that select one component's pods. Takes (list $ COMPONENT). */}}
{{- define "pacer.selector" -}}
app.kubernetes.io/name: pacer
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* An object's metadata. Takes (list $ COMPONENT). The tenant's objects have the release's own name. */}}
{{- define "pacer.metadata" -}}
{{- $ := first . -}}
name: {{ eq (last .) "tenant" | ternary $.Release.Name (printf "%s-%s" $.Release.Name (last .)) | quote }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "pacer.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $.Release.Service }}
{{- end }}

{{- define "pacer.image" -}}
{{- with .Values.image -}}
{{- $version := .digest | empty | ternary (print ":" (.tag | default $.Chart.AppVersion)) (print "@" .digest) -}}
image: {{ print .repository $version | quote }}
imagePullPolicy: {{ .pullPolicy }}
{{- end }}
{{- end }}

{{/* What every pod's spec has. */}}
{{- define "pacer.podDefaults" -}}
enableServiceLinks: false
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Where a pod may run. Takes .Values.tenant or .Values.provider. */}}
{{- define "pacer.placement" -}}
nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") .nodeSelector | toJson }}
tolerations: {{ toJson .tolerations }}
{{- with .priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- end }}

{{- define "pacer.unprivileged" -}}
runAsNonRoot: true
runAsUser: 65532
runAsGroup: 65532
readOnlyRootFilesystem: true
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
{{- end }}

{{/* The probes of a container with a port of this name. */}}
{{- define "pacer.liveness" -}}
livenessProbe:
  httpGet: {path: /livez, port: {{ . }}}
  timeoutSeconds: 5
  failureThreshold: 6
{{- end }}

{{- define "pacer.probes" -}}
{{ include "pacer.liveness" . }}
readinessProbe:
  httpGet: {path: /readyz, port: {{ . }}}
  periodSeconds: 5
  timeoutSeconds: 5
{{- end }}

{{/*
The [shaper] table. Takes .Values.tenant or .Values.provider.

The kubelet chooses the processors, so they are named by their place in the container's set. Without exclusive cores the
shaper is not pinned: every pod on the node would choose the same one.
*/}}
{{- define "pacer.shaperTable" -}}
[shaper]
{{- if .exclusiveCores }}
cores = "last {{ int .exclusiveCores }}"
{{- else }}
core = "any"
{{- end }}
{{- range $name, $value := .shaper }}
{{ $name }} = {{ toJson $value }}
{{- end }}
{{- end }}
