# docs/operate/kubernetes.md explains these. Enable `tenant` or `provider`.

image:
  # The name under which `ctr images import` stores the archive of `cargo xtask dist`.
  repository: localhost/pacer
  # Empty for the chart's appVersion.
  tag: ""
  # Such as sha256:..., in place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# An application behind `pacer serve`.
tenant:
  enabled: false

  # The application's containers. They start in this order before `serve`, and stop after it.
  containers: []
  # The TCP port on which the last of them listens.
  port: 8080
  # These run to their end first.
  initContainers: []
  volumes: []

  # The name of an existing Secret. `serve` reads each of its entries that ends in .key.
  keySecret: ""
  # The text of the classes file, without [shaper]. Running pods follow it, and the next two.
  classes: ""
  # The lines of the list of revoked clients.
  revoked: []
  # More files for /etc/pacer/config, by name, such as the one for --map.
  files: {}
  extraArgs: []
  extraVolumeMounts: []

  # The name of a Tenant resource in this namespace. The pods then use the provider's shaper, and have no Service.
  providerTenant: ""
  # The [shaper] table of the pods' own shaper. A change restarts them.
  shaper: {}
  # Cores for that shaper alone, beside one for the rest of `serve`. It needs the kubelet's static CPU policy.
  # With 0, it shares the node's cores.
  exclusiveCores: 0
  # The CPU that `serve` requests without exclusive cores. It has no limit, since a quota would stop the shaper.
  cpu: 500m
  # Covers its region, its shaper and 1 GiB of flows' buffers.
  memory: 1536Mi

  # How long running exchanges have after SIGTERM.
  drainSeconds: 25
  # For the drain, and then for the application to stop.
  terminationGracePeriodSeconds: 40

  # False leaves the workload to a parent chart, which includes the template "pacer.tenant.pod".
  deployment: true
  replicas: 2
  # How many pods an upgrade or an eviction may take at once.
  maxUnavailable: 1
  autoscaling:
    enabled: false
    maxReplicas: 10
    # The mean for each pod: any of exchangesPerSecond, cellsPerSecond and tunnels. CPU and memory follow secrets.
    targets: {}

  service:
    type: LoadBalancer
    port: 7443
    # For clients whose UDP is blocked, or 0.
    tcpPort: 0
    annotations: {}
  networkPolicy:
    enabled: true
    # The peers that may read the metrics.
    scrapers: []
    # Egress rules. What they let out is not shaped.
    unshapedEgress: []

  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""

# A shaper on each node, for the tenants of all namespaces. A cluster has one such release.
provider:
  enabled: false

  # The cores that transmit. The pod takes one more, for the supervisor and for waking guests.
  exclusiveCores: 1
  # The sum of a node's tenants' memory, and their sockets' buffers.
  memory: 2Gi
  # The [shaper] table.
  shaper: {}
  # With both, the shaper has a virtual function in place of the host's network.
  virtualFunction:
    # The device plugin's resource, such as intel.com/sriov_netdevice.
    resource: ""
    # The NetworkAttachmentDefinition, as NAME or NAMESPACE/NAME. The function becomes net1.
    network: ""

  # Directories of the host, apart from those of the Debian package.
  socketDir: /run/pacer-kubernetes
  stateDir: /var/lib/pacer-kubernetes
  # The shaper's metrics and probes, and the agent's probes.
  metricsPort: 9464
  agentPort: 9465

  drainSeconds: 25
  # How many nodes' shapers an upgrade restarts at once.
  maxUnavailable: 1

  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  # Otherwise another pod could take the cores that an upgrade frees.
  priorityClassName: system-node-critical
