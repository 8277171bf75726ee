{{- define "pacer.provider.config" -}}
# The supervisor makes this directory, since no other user may write to it.
run_dir = "/run/pacer/admin"
socket_dir = "/run/pacer-tenants"
state_dir = "/var/lib/pacer"
admin_group = 65532

[metrics]
listen = "[::]:{{ int .metricsPort }}"

{{ include "pacer.shaperTable" . }}
{{ end }}

{{- $provider := .Values.provider }}
{{- if $provider.enabled }}
{{- $config := include "pacer.provider.config" $provider }}
{{- $function := $provider.virtualFunction }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "pacer.metadata" (list . "shaper") | nindent 2 }}
data:
  shaper.toml: {{ toJson $config }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "pacer.metadata" (list . "shaper") | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "pacer.selector" (list . "shaper") | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    # A node's new shaper needs the old one's cores, ports and directories.
    rollingUpdate: {maxSurge: 0, maxUnavailable: {{ toJson $provider.maxUnavailable }}}
  template:
    metadata:
      labels: {{- include "pacer.selector" (list . "shaper") | nindent 8 }}
      {{- $annotations := dict "prometheus.io/scrape" "true" "prometheus.io/port" (int $provider.metricsPort | toString) }}
      {{- $_ := set $annotations "pacer.internal/shaper-checksum" (sha256sum $config) }}
      {{- with $function.network }}{{ $_ := set $annotations "k8s.v1.cni.cncf.io/networks" (print . "@net1") }}{{ end }}
      annotations: {{ merge (deepCopy $provider.podAnnotations) $annotations | toJson }}
    spec:
      {{- include "pacer.podDefaults" . | nindent 6 }}
      {{- include "pacer.placement" $provider | nindent 6 }}
      {{- if not $function.network }}
      hostNetwork: true
      {{- end }}
      serviceAccountName: {{ .Release.Name }}-agent
      # The shaper reads packets from anyone, and so gets no token.
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ add $provider.drainSeconds 10 }}
      securityContext:
        seccompProfile: {type: RuntimeDefault}
      # Exclusive cores need the Guaranteed class: every container's requests equal its limits.
      containers:
        - name: shaper
          {{- include "pacer.image" . | nindent 10 }}
          args: [shaper, run, --drain={{ int $provider.drainSeconds }}s]
          ports:
            - {name: metrics, containerPort: {{ int $provider.metricsPort }}}
          {{- include "pacer.probes" "metrics" | nindent 10 }}
          {{- $resources := dict "cpu" (add1 $provider.exclusiveCores | toString) "memory" $provider.memory }}
          {{- with $function.resource }}{{ $_ := set $resources . "1" }}{{ end }}
          resources:
            requests: {{ toJson $resources }}
            limits: {{ toJson $resources }}
          securityContext:
            # Kubernetes sets no ambient capabilities, so any other user would lose these at its exec.
            runAsUser: 0
            runAsGroup: 0
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              add:
                # Keeps a tenant from freeing its region's pages, which would stall the shaper.
                - LINUX_IMMUTABLE
                # Real-time priority. A pod cannot ask for RLIMIT_RTPRIO.
                - SYS_NICE
                {{- if $provider.shaper.xdp }}
                - BPF
                - IPC_LOCK
                - NET_RAW
                {{- end }}
                {{- if or $provider.shaper.xdp $provider.shaper.launch_time }}
                - NET_ADMIN
                {{- end }}
          volumeMounts:
            - {name: config, mountPath: /etc/pacer, readOnly: true}
            - {name: admin, mountPath: /run/pacer}
            - {name: sockets, mountPath: /run/pacer-tenants}
            - {name: state, mountPath: /var/lib/pacer}
        - name: agent
          {{- include "pacer.image" . | nindent 10 }}
          command: [pacer-controller]
          args:
            - node
            - --node=$(NODE_NAME)
            - --run-dir=/run/pacer/admin
            - --health=[::]:{{ int $provider.agentPort }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          ports:
            - {name: health, containerPort: {{ int $provider.agentPort }}}
          {{- include "pacer.probes" "health" | nindent 10 }}
          resources:
            requests: {cpu: 100m, memory: 64Mi}
            limits: {cpu: 100m, memory: 64Mi}
          securityContext: {{- include "pacer.unprivileged" . | nindent 12 }}
          volumeMounts:
            - {name: admin, mountPath: /run/pacer, readOnly: true}
            - {name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
      volumes:
        - name: config
          configMap: {name: {{ .Release.Name }}-shaper}
        - name: admin
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
        - name: sockets
          hostPath: {path: {{ quote $provider.socketDir }}, type: DirectoryOrCreate}
        - name: state
          hostPath: {path: {{ quote $provider.stateDir }}, type: DirectoryOrCreate}
        - name: token
          projected:
            sources:
              - serviceAccountToken: {path: token}
              - configMap: {name: kube-root-ca.crt}
              - downwardAPI:
                  items:
                    - {path: namespace, fieldRef: {fieldPath: metadata.namespace}}
{{- end }}
