{{- /* The rules between values, which values.schema.json cannot state with a clear message. This makes no object. */}}
{{- $tenant := .Values.tenant }}
{{- $provider := .Values.provider }}

{{- if not (or $tenant.enabled $provider.enabled) }}
  {{- fail "there is nothing to install: set tenant.enabled or provider.enabled" }}
{{- end }}

{{- if $tenant.enabled }}
  {{- if not $tenant.keySecret }}
    {{- fail "tenant.keySecret is empty: name a Secret that holds a key from `pacer keygen`" }}
  {{- end }}
  {{- if not $tenant.containers }}
    {{- fail "tenant.containers is empty: list the application's containers" }}
  {{- end }}
  {{- if not (trim $tenant.classes) }}
    {{- fail "tenant.classes is empty: give the classes file, as with --set-file tenant.classes=classes.toml" }}
  {{- end }}
  {{- if contains "\x00" $tenant.classes }}
    {{- fail "tenant.classes is in UTF-16, which a ConfigMap cannot hold: save the file as UTF-8" }}
  {{- end }}
  {{- if regexMatch `(?im)^[\s\x{FEFF}]*\[\s*shaper\s*\]` $tenant.classes }}
    {{- fail "tenant.classes has a [shaper] table, which a running pod cannot follow: move its settings to tenant.shaper" }}
  {{- end }}
  {{- range $name := list "classes.toml" "revoked" }}
    {{- if hasKey $tenant.files $name }}
      {{- fail (printf "tenant.files has %s, which the chart writes: rename it" $name) }}
    {{- end }}
  {{- end }}

  {{- $least := add $tenant.drainSeconds 5 }}
  {{- if lt (int64 $tenant.terminationGracePeriodSeconds) $least }}
    {{- fail (printf "tenant.terminationGracePeriodSeconds would cut the drain short: raise it to %d, or lower tenant.drainSeconds" $least) }}
  {{- end }}

  {{- if or (eq (int $tenant.port) 9464) (and $tenant.service.tcpPort (eq (int $tenant.port) 7443)) }}
    {{- fail (printf "tenant.port is %d, on which `serve` listens: give the application another" (int $tenant.port)) }}
  {{- end }}
  {{- range $list := list "initContainers" "containers" }}
    {{- range $index, $container := get $tenant $list }}
      {{- $place := printf "tenant.%s[%d]" $list $index }}
      {{- if eq .name "pacer" }}
        {{- fail (print $place ".name is that of the chart's own container: choose another") }}
      {{- end }}
      {{- range .ports }}
        {{- if .hostPort }}
          {{- fail (print $place ".ports has a hostPort, which is a way in that is not shaped: remove it") }}
        {{- end }}
      {{- end }}
      {{- if $tenant.exclusiveCores }}
        {{- range $resource := list "cpu" "memory" }}
          {{- $limit := dig "resources" "limits" $resource "" $container | toString }}
          {{- if or (not $limit) (ne $limit (dig "resources" "requests" $resource $limit $container | toString)) }}
            {{- fail (printf "tenant.exclusiveCores needs a Guaranteed pod: set %s.resources.limits.%s, and no other request" $place $resource) }}
          {{- end }}
        {{- end }}
      {{- end }}
    {{- end }}
  {{- end }}

  {{- if $tenant.providerTenant }}
    {{- range $name, $value := dict "shaper" $tenant.shaper "exclusiveCores" $tenant.exclusiveCores "service.tcpPort" $tenant.service.tcpPort }}
      {{- if $value }}
        {{- fail (printf "tenant.%s is for a pod's own shaper: remove it, or tenant.providerTenant" $name) }}
      {{- end }}
    {{- end }}
  {{- end }}
  {{- range $name := list "xdp" "launch_time" }}
    {{- if get $tenant.shaper $name }}
      {{- fail (printf "tenant.shaper.%s needs capabilities that a tenant's pod lacks: remove it, or use a provider's shaper" $name) }}
    {{- end }}
  {{- end }}

  {{- with $tenant.autoscaling }}
    {{- if and .enabled (not .targets) }}
      {{- fail "tenant.autoscaling.targets is empty: set exchangesPerSecond, cellsPerSecond or tunnels" }}
    {{- end }}
    {{- if and .enabled (or (not $tenant.replicas) (lt (int .maxReplicas) (int $tenant.replicas))) }}
      {{- fail "with autoscaling, tenant.replicas is the least number of pods: set it from 1 to tenant.autoscaling.maxReplicas" }}
    {{- end }}
    {{- if and .enabled (not $tenant.deployment) }}
      {{- fail "tenant.autoscaling scales the chart's Deployment: disable it, or set tenant.deployment" }}
    {{- end }}
  {{- end }}
{{- end }}

{{- if $provider.enabled }}
  {{- with $provider.virtualFunction }}
    {{- if ne (empty .resource) (empty .network) }}
      {{- fail "set both provider.virtualFunction.resource and provider.virtualFunction.network, or neither" }}
    {{- end }}
    {{- if and .network $provider.shaper.xdp (ne $provider.shaper.xdp "net1") }}
      {{- fail "provider.shaper.xdp is not the virtual function: set it to net1" }}
    {{- end }}
  {{- end }}
  {{- if and $provider.shaper.xdp $provider.shaper.launch_time }}
    {{- fail "provider.shaper.launch_time does not work with provider.shaper.xdp: remove one" }}
  {{- end }}
  {{- if eq (int $provider.metricsPort) (int $provider.agentPort) }}
    {{- fail "provider.metricsPort and provider.agentPort are the same: change one" }}
  {{- end }}
  {{- if or (hasPrefix (print $provider.socketDir "/") (print $provider.stateDir "/")) (hasPrefix (print $provider.stateDir "/") $provider.socketDir) }}
    {{- fail "provider.stateDir and provider.socketDir overlap: give each a directory of its own" }}
  {{- end }}
{{- end }}
