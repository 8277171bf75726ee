{{- $tenant := .Values.tenant }}
{{- if and $tenant.enabled (not $tenant.providerTenant) }}
apiVersion: v1
kind: Service
metadata:
  {{- include "pacer.metadata" (list . "tenant") | nindent 2 }}
  annotations: {{ toJson $tenant.service.annotations }}
spec:
  type: {{ $tenant.service.type }}
  {{- if eq $tenant.service.type "LoadBalancer" }}
  # Keeps the clients' addresses, and spares the cells a second node.
  externalTrafficPolicy: Local
  {{- end }}
  selector: {{- include "pacer.selector" (list . "tenant") | nindent 4 }}
  ports:
    - {name: udp, protocol: UDP, port: {{ int $tenant.service.port }}, targetPort: pacer-udp}
    {{- with $tenant.service.tcpPort }}
    - {name: tcp, protocol: TCP, port: {{ int . }}, targetPort: pacer-tcp}
    {{- end }}
{{- end }}
{{- if and $tenant.enabled $tenant.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "pacer.metadata" (list . "tenant") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "pacer.selector" (list . "tenant") | nindent 6 }}
  policyTypes: [Ingress, Egress]
  {{- if or (not $tenant.providerTenant) $tenant.networkPolicy.scrapers }}
  ingress:
    {{- if not $tenant.providerTenant }}
    - ports:
        - {protocol: UDP, port: 7443}
        {{- if $tenant.service.tcpPort }}
        - {protocol: TCP, port: 7443}
        {{- end }}
    {{- end }}
    {{- with $tenant.networkPolicy.scrapers }}
    - from: {{ toJson . }}
      ports:
        - {protocol: TCP, port: 9464}
    {{- end }}
  {{- end }}
  # Replies need no rule. Nothing else leaves, not even a DNS query.
  {{- with $tenant.networkPolicy.unshapedEgress }}
  egress: {{ toJson . }}
  {{- end }}
{{- end }}
