{{/* The template of a tenant's pods. A parent chart passes it .Subcharts.pacer. */}}
{{- define "pacer.tenant.pod" -}}
{{- $tenant := .Values.tenant -}}
{{- $annotations := dict "prometheus.io/scrape" "true" "prometheus.io/port" "9464" -}}
{{- /* `serve` follows all of its files but this table. */ -}}
{{- $_ := set $annotations "pacer.internal/shaper-checksum" (include "pacer.tenant.shaperTable" $tenant | sha256sum) -}}
{{- $labels := include "pacer.selector" (list . "tenant") | fromYaml -}}
{{- with $tenant.providerTenant }}{{ $_ := set $labels "pacer.internal/tenant" . }}{{ end -}}
metadata:
  labels: {{ merge $labels $tenant.podLabels | toJson }}
  annotations: {{ merge (deepCopy $tenant.podAnnotations) $annotations | toJson }}
spec:
  {{- include "pacer.podDefaults" . | nindent 2 }}
  {{- include "pacer.placement" $tenant | nindent 2 }}
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: {{ int $tenant.terminationGracePeriodSeconds }}
  securityContext:
    # Lets `serve` read the keys, which root owns.
    fsGroup: 65532
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
  {{- if $tenant.providerTenant }}
  # A tenant's socket takes one guest, and each node has one socket.
  affinity:
    podAntiAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        - topologyKey: kubernetes.io/hostname
          labelSelector:
            matchLabels: {pacer.internal/tenant: {{ quote $tenant.providerTenant }}}
  {{- else }}
  topologySpreadConstraints:
    - topologyKey: kubernetes.io/hostname
      maxSkew: 1
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels: {{- include "pacer.selector" (list . "tenant") | nindent 10 }}
  {{- end }}
  # The application's containers are the native sidecars. So the kubelet starts `serve` once they are up, and stops them
  # only when it has drained.
  initContainers:
    {{- range $tenant.initContainers }}
    - {{ include "pacer.tenant.restricted" (deepCopy .) }}
    {{- end }}
    {{- range $index, $given := $tenant.containers }}
    {{- $defaults := dict "restartPolicy" "Always" }}
    {{- if eq (add1 $index) (len $tenant.containers) }}
    {{- $listens := dict "tcpSocket" (dict "port" (int $tenant.port)) "periodSeconds" 1 "failureThreshold" 600 }}
    {{- $_ := set $defaults "startupProbe" $listens }}
    {{- end }}
    - {{ include "pacer.override" (list $defaults $given) | fromJson | include "pacer.tenant.restricted" }}
    {{- end }}
  containers:
    - {{ include "pacer.tenant.serve" . | indent 6 | trim }}
  volumes:
    - name: pacer-keys
      secret: {secretName: {{ quote $tenant.keySecret }}, defaultMode: 0440}
    - name: pacer-config
      configMap: {name: {{ quote .Release.Name }}}
    - name: pacer-status
      emptyDir: {medium: Memory, sizeLimit: 1Mi}
    {{- with $tenant.providerTenant }}
    - name: pacer-shaper
      persistentVolumeClaim: {claimName: pacer-{{ . }}, readOnly: true}
    {{- end }}
    {{- range $tenant.volumes }}
    - {{ toJson . }}
    {{- end }}
{{- end }}

{{/* Takes .Values.tenant. A client notices that its replica has gone when it misses a heartbeat. */}}
{{- define "pacer.tenant.shaperTable" -}}
{{- $shaper := merge (deepCopy .shaper) (dict "heartbeat" "500ms") -}}
{{ include "pacer.shaperTable" (dict "exclusiveCores" .exclusiveCores "shaper" $shaper) }}
{{- end }}

{{/* Takes a container, and adds what the restricted Pod Security Standard asks for. */}}
{{- define "pacer.tenant.restricted" -}}
{{- $defaults := dict "runAsNonRoot" true "allowPrivilegeEscalation" false "capabilities" (dict "drop" (list "ALL")) -}}
{{ include "pacer.override" (list $defaults .securityContext) | fromJson | set . "securityContext" | toJson }}
{{- end }}

{{/* Takes (list DEFAULTS GIVEN). Unlike `merge`, it replaces whole entries, and keeps a given `false`. */}}
{{- define "pacer.override" -}}
{{- $result := first . -}}
{{- range $name, $value := last . }}{{ $_ := set $result $name $value }}{{ end -}}
{{ toJson $result }}
{{- end }}

{{- define "pacer.tenant.serve" -}}
{{- $tenant := .Values.tenant -}}
name: pacer
{{ include "pacer.image" . }}
args:
  - serve
  {{- if $tenant.providerTenant }}
  - --shaper=/run/pacer/shaper.sock
  {{- else }}
  - --listen=[::]:7443
  {{- end }}
  {{- if $tenant.service.tcpPort }}
  - --tcp=[::]:7443
  {{- end }}
  - --to=127.0.0.1:{{ int $tenant.port }}
  - --key=/etc/pacer/keys
  - --classes=/etc/pacer/config/classes.toml
  - --revoked=/etc/pacer/config/revoked
  - --watch
  - --metrics=[::]:9464
  - --drain={{ int $tenant.drainSeconds }}s
  {{- range $tenant.extraArgs }}
  - {{ toJson . }}
  {{- end }}
ports:
  - {name: pacer-metrics, containerPort: 9464}
  {{- if not $tenant.providerTenant }}
  - {name: pacer-udp, containerPort: 7443, protocol: UDP}
  {{- end }}
  {{- if $tenant.service.tcpPort }}
  - {name: pacer-tcp, containerPort: 7443}
  {{- end }}
{{ include "pacer.liveness" "pacer-metrics" }}
# This fails from the start of a drain. Once the kubelet counts that, kube-proxy forgets the pod's UDP flows, so the
# count must take longer than the drain. Deleting a pod takes it out of the rotation in any case.
readinessProbe:
  httpGet: {path: /readyz, port: pacer-metrics}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: {{ add (div $tenant.drainSeconds 2) 2 }}
resources:
  {{- if $tenant.exclusiveCores }}
  requests: {cpu: {{ add1 $tenant.exclusiveCores | quote }}, memory: {{ quote $tenant.memory }}}
  limits: {cpu: {{ add1 $tenant.exclusiveCores | quote }}, memory: {{ quote $tenant.memory }}}
  {{- else }}
  requests: {cpu: {{ quote $tenant.cpu }}, memory: {{ quote $tenant.memory }}}
  limits: {memory: {{ quote $tenant.memory }}}
  {{- end }}
securityContext: {{- include "pacer.unprivileged" . | nindent 2 }}
# No subPath: the kubelet does not update such a mount.
volumeMounts:
  - {name: pacer-keys, mountPath: /etc/pacer/keys, readOnly: true}
  - {name: pacer-config, mountPath: /etc/pacer/config, readOnly: true}
  - {name: pacer-status, mountPath: /tmp}
  {{- if $tenant.providerTenant }}
  - {name: pacer-shaper, mountPath: /run/pacer, readOnly: true}
  {{- end }}
  {{- range $tenant.extraVolumeMounts }}
  - {{ toJson . }}
  {{- end }}
{{- end }}
