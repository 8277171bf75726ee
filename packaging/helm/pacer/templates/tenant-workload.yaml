{{- $tenant := .Values.tenant }}
{{- if $tenant.enabled }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "pacer.metadata" (list . "tenant") | nindent 2 }}
data:
  {{- $shaper := $tenant.providerTenant | empty | ternary (include "pacer.tenant.shaperTable" $tenant) "" }}
  classes.toml: {{ printf "%s\n%s\n" $tenant.classes $shaper | toJson }}
  revoked: {{ join "\n" $tenant.revoked | printf "%s\n" | toJson }}
  {{- range $name, $text := $tenant.files }}
  {{ quote $name }}: {{ toJson $text }}
  {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "pacer.metadata" (list . "tenant") | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "pacer.selector" (list . "tenant") | nindent 6 }}
  maxUnavailable: {{ toJson $tenant.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
{{- if $tenant.deployment }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "pacer.metadata" (list . "tenant") | nindent 2 }}
spec:
  {{- if not $tenant.autoscaling.enabled }}
  replicas: {{ int $tenant.replicas }}
  {{- end }}
  selector:
    matchLabels: {{- include "pacer.selector" (list . "tenant") | nindent 6 }}
  strategy:
    type: RollingUpdate
    {{- if $tenant.providerTenant }}
    # A new pod needs the socket that an old one holds.
    rollingUpdate: {maxSurge: 0, maxUnavailable: {{ toJson $tenant.maxUnavailable }}}
    {{- else }}
    # A draining pod's clients need another that is ready.
    rollingUpdate: {maxSurge: {{ toJson $tenant.maxUnavailable }}, maxUnavailable: 0}
    {{- end }}
  template: {{- include "pacer.tenant.pod" . | nindent 4 }}
{{- end }}
{{- if $tenant.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "pacer.metadata" (list . "tenant") | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ quote .Release.Name }}}
  minReplicas: {{ int $tenant.replicas }}
  maxReplicas: {{ int $tenant.autoscaling.maxReplicas }}
  # Anyone can count the replicas, so their number follows only what the wire shows anyway.
  metrics:
    {{- $metrics := dict "exchangesPerSecond" "pacer_serve_exchanges" "cellsPerSecond" "pacer_serve_cells_sent" "tunnels" "pacer_serve_tunnels" }}
    {{- range $name, $target := $tenant.autoscaling.targets }}
    - type: Pods
      pods:
        metric: {name: {{ get $metrics $name }}}
        target: {type: AverageValue, averageValue: {{ int $target | quote }}}
    {{- end }}
{{- end }}
{{- end }}
