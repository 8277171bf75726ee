{{- $provider := .Values.provider }}
{{- if $provider.enabled }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "pacer.metadata" (list . "controller") | nindent 2 }}
spec:
  # It elects no leader. The shapers serve on without it.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "pacer.selector" (list . "controller") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "pacer.selector" (list . "controller") | nindent 8 }}
    spec:
      {{- include "pacer.podDefaults" . | nindent 6 }}
      nodeSelector: {kubernetes.io/os: linux}
      tolerations: {{ toJson $provider.tolerations }}
      serviceAccountName: {{ .Release.Name }}-controller
      automountServiceAccountToken: true
      securityContext:
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: controller
          {{- include "pacer.image" . | nindent 10 }}
          command: [pacer-controller]
          args:
            - cluster
            - --socket-dir={{ $provider.socketDir }}
            {{- range $name, $value := (include "pacer.placement" $provider | fromYaml).nodeSelector }}
            - {{ printf "--node-selector=%s=%s" $name $value | quote }}
            {{- end }}
            - --health=[::]:8080
          ports:
            - {name: health, containerPort: 8080}
          {{- include "pacer.probes" "health" | nindent 10 }}
          resources:
            requests: {cpu: 50m, memory: 64Mi}
          securityContext: {{- include "pacer.unprivileged" . | nindent 12 }}
{{- end }}
