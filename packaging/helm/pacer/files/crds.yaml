# Written by `pacer-controller crds`, from shaper-vm/controller/src/resource.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    helm.sh/resource-policy: keep
  name: tenants.pacer.internal
spec:
  group: pacer.internal
  names:
    kind: Tenant
    plural: tenants
    singular: tenant
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.port
      name: Port
      type: integer
    - jsonPath: .status.conditions[0].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[0].reason
      name: Reason
      type: string
    - jsonPath: .status.served
      name: Served
      type: string
    - jsonPath: .status.id
      name: Id
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.conditions[0].message
      name: Message
      priority: 1
      type: string
    name: v1
    schema:
      openAPIV3Schema:
        description: A UDP port and a socket on a provider's Pacer shapers.
        properties:
          spec:
            description: What the tenant asks for, within the grant of its namespace.
            properties:
              address:
                description: >-
                  The address that clients dial, which each selected node must have. By default,
                  all of a node's.
                maxLength: 45
                type: string
                x-kubernetes-validations:
                - message: must be a plain IPv4 or IPv6 address
                  rule: isIP(self)
              classes:
                description: Classes. By default, the grant's, or as many as fit in its memory.
                format: int32
                maximum: 4096.0
                minimum: 1.0
                type: integer
              exchanges:
                description: >-
                  Exchanges at once, on each node. By default, the grant's, or as many as fit in
                  its memory.
                format: int32
                maximum: 1048576.0
                minimum: 1.0
                type: integer
              interval:
                description: >-
                  Lets data cross between its guest and its tunnels only this often, from 1ms to
                  1s.
                maxLength: 11
                pattern: ^([0-9]{1,9}ns|[0-9]{1,6}us|[0-9]{1,3}ms|1000ms|[01]s)$
                type: string
                x-kubernetes-validations:
                - message: must be from 1ms to 1s
                  rule: duration(self) >= duration('1ms')
              maxRate:
                description: Cells sent in a second, on each node. By default, the grant's.
                format: int64
                maximum: 4294967295.0
                minimum: 1.0
                type: integer
              memory:
                description: >-
                  The most that its region and its part of a shaper's heap may take, such as
                  32Mi. By default, the grant's.
                pattern: ^([1-9][0-9]{0,5}Mi|[1-9][0-9]{0,2}Gi)$
                type: string
              minSpacing:
                description: >-
                  The least spacing that its classes may have, such as 100us. By default, the
                  grant's.
                pattern: ^([0-9]{1,9}ns|[0-9]{1,6}us|[0-9]{1,3}ms|1000ms|[01]s)$
                type: string
              nodeSelector:
                additionalProperties:
                  maxLength: 63
                  type: string
                description: >-
                  The labels of the nodes whose shapers serve it. By default, all that have a
                  shaper. It cannot change.
                maxProperties: 16
                type: object
              outward:
                description: >-
                  Whether its guest may open tunnels, to any address. By default, only if it has
                  a parent.
                type: boolean
              parent:
                description: >-
                  The Tenant of this namespace whose requests start this one's anchored calls. It
                  cannot change.
                maxLength: 253
                pattern: ^[a-z0-9][a-z0-9.-]*$
                type: string
              port:
                description: The UDP port that clients dial.
                format: int32
                maximum: 65535.0
                minimum: 1.0
                type: integer
              tunnels:
                description: >-
                  Tunnels at once, on each node. By default, the grant's, or as many as fit in
                  its memory.
                format: int32
                maximum: 1048576.0
                minimum: 1.0
                type: integer
              user:
                default: 65532
                description: The user id of the container that uses the socket.
                format: int32
                maximum: 2147483647.0
                minimum: 1.0
                type: integer
            required:
            - port
            type: object
            x-kubernetes-validations:
            - fieldPath: .nodeSelector
              message: >-
                cannot change, since the volume's node affinity cannot; label nodes, or make
                another Tenant
              rule: "has(self.nodeSelector) ? has(oldSelf.nodeSelector) && self.nodeSelector == oldSelf.nodeSelector : !has(oldSelf.nodeSelector)"
            - fieldPath: .nodeSelector
              message: has a key that is too long for a label
              rule: "!has(self.nodeSelector) || self.nodeSelector.all(key, size(key) <= 317)"
            - fieldPath: .parent
              message: cannot change; make another Tenant
              rule: "has(self.parent) ? has(oldSelf.parent) && self.parent == oldSelf.parent : !has(oldSelf.parent)"
          status:
            description: >-
              What the provider has made of the spec. It says nothing of the tenant's guests
              or traffic.
            nullable: true
            properties:
              accepted:
                description: |-
                  What the shapers are given, with the grant's defaults. Earlier settings follow, while some shaper has not taken
                  the first.
                items:
                  properties:
                    address:
                      description: >-
                        The address that clients dial, which each selected node must have. By default,
                        all of a node's.
                      maxLength: 45
                      type: string
                      x-kubernetes-validations:
                      - message: must be a plain IPv4 or IPv6 address
                        rule: isIP(self)
                    classes:
                      description: Classes. By default, the grant's, or as many as fit in its memory.
                      format: int32
                      maximum: 4096.0
                      minimum: 1.0
                      type: integer
                    exchanges:
                      description: >-
                        Exchanges at once, on each node. By default, the grant's, or as many as fit in
                        its memory.
                      format: int32
                      maximum: 1048576.0
                      minimum: 1.0
                      type: integer
                    interval:
                      description: >-
                        Lets data cross between its guest and its tunnels only this often, from 1ms to
                        1s.
                      maxLength: 11
                      pattern: ^([0-9]{1,9}ns|[0-9]{1,6}us|[0-9]{1,3}ms|1000ms|[01]s)$
                      type: string
                      x-kubernetes-validations:
                      - message: must be from 1ms to 1s
                        rule: duration(self) >= duration('1ms')
                    maxRate:
                      description: Cells sent in a second, on each node. By default, the grant's.
                      format: int64
                      maximum: 4294967295.0
                      minimum: 1.0
                      type: integer
                    memory:
                      description: >-
                        The most that its region and its part of a shaper's heap may take, such as
                        32Mi. By default, the grant's.
                      pattern: ^([1-9][0-9]{0,5}Mi|[1-9][0-9]{0,2}Gi)$
                      type: string
                    minSpacing:
                      description: >-
                        The least spacing that its classes may have, such as 100us. By default, the
                        grant's.
                      pattern: ^([0-9]{1,9}ns|[0-9]{1,6}us|[0-9]{1,3}ms|1000ms|[01]s)$
                      type: string
                    nodeSelector:
                      additionalProperties:
                        maxLength: 63
                        type: string
                      description: >-
                        The labels of the nodes whose shapers serve it. By default, all that have a
                        shaper. It cannot change.
                      maxProperties: 16
                      type: object
                    outward:
                      description: >-
                        Whether its guest may open tunnels, to any address. By default, only if it has
                        a parent.
                      type: boolean
                    parent:
                      description: >-
                        The Tenant of this namespace whose requests start this one's anchored calls. It
                        cannot change.
                      maxLength: 253
                      pattern: ^[a-z0-9][a-z0-9.-]*$
                      type: string
                    port:
                      description: The UDP port that clients dial.
                      format: int32
                      maximum: 65535.0
                      minimum: 1.0
                      type: integer
                    tunnels:
                      description: >-
                        Tunnels at once, on each node. By default, the grant's, or as many as fit in
                        its memory.
                      format: int32
                      maximum: 1048576.0
                      minimum: 1.0
                      type: integer
                    user:
                      default: 65532
                      description: The user id of the container that uses the socket.
                      format: int32
                      maximum: 2147483647.0
                      minimum: 1.0
                      type: integer
                  required:
                  - port
                  type: object
                maxItems: 2
                type: array
              conditions:
                description: "One condition, Ready: whether every selected shaper serves this spec, and the volume is there."
                items:
                  properties:
                    lastTransitionTime:
                      format: date-time
                      type: string
                    message:
                      type: string
                    observedGeneration:
                      format: int64
                      type: integer
                    reason:
                      type: string
                    status:
                      type: string
                    type:
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - observedGeneration
                  - reason
                  - status
                  - type
                  type: object
                type: array
              id:
                description: |-
                  The tenant's name in shapers, their metrics and their usage records: k8s, and the last groups of the UIDs of the
                  Namespace and of the Tenant.
                nullable: true
                pattern: ^k8s-[0-9a-f]{12}-[0-9a-f]{12}$
                type: string
              nodes:
                description: "The last report of each selected shaper: at most 1,000, and those with a message first."
                items:
                  properties:
                    address:
                      description: Where its shaper serves the tenant, if it does.
                      nullable: true
                      type: string
                    message:
                      description: Why it does not serve the first of the accepted settings.
                      nullable: true
                      type: string
                    name:
                      type: string
                  required:
                  - name
                  type: object
                type: array
              observedGeneration:
                description: The generation of the spec that this is about.
                format: int64
                type: integer
              served:
                description: How many of the selected shapers serve it, with this spec or an earlier one.
                type: string
            required:
            - accepted
            - conditions
            - nodes
            - observedGeneration
            - served
            type: object
        required:
        - spec
        title: Tenant
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    helm.sh/resource-policy: keep
  name: shapers.pacer.internal
spec:
  group: pacer.internal
  names:
    kind: Shaper
    plural: shapers
    singular: shaper
  scope: Cluster
  versions:
  - name: v1
    schema:
      openAPIV3Schema:
        description: The tenants of the Pacer shaper on the node of this name.
        properties:
          spec:
            description: Written by the controller.
            properties:
              tenants:
                description: All that it is to serve.
                items:
                  properties:
                    id:
                      description: |-
                        The tenant's name in shapers, their metrics and their usage records: k8s, and the last groups of the UIDs of the
                        Namespace and of the Tenant.
                      pattern: ^k8s-[0-9a-f]{12}-[0-9a-f]{12}$
                      type: string
                    resource:
                      description: The Tenant, as NAMESPACE/NAME.
                      type: string
                    settings:
                      description: Tenants' tables, as in shaper.toml. The shaper gets the first that it takes.
                      items:
                        type: string
                      minItems: 1
                      type: array
                  required:
                  - id
                  - resource
                  - settings
                  type: object
                maxItems: 128
                type: array
            required:
            - tenants
            type: object
          status:
            description: Written by the node's agent.
            nullable: true
            properties:
              tenants:
                description: What became of each.
                items:
                  properties:
                    address:
                      description: The address at which it is.
                      maxLength: 64
                      nullable: true
                      type: string
                    id:
                      description: |-
                        The tenant's name in shapers, their metrics and their usage records: k8s, and the last groups of the UIDs of the
                        Namespace and of the Tenant.
                      pattern: ^k8s-[0-9a-f]{12}-[0-9a-f]{12}$
                      type: string
                    message:
                      description: Why it does not have the first of its settings.
                      maxLength: 300
                      nullable: true
                      type: string
                    serving:
                      description: A digest of the settings with which it is served, if it is.
                      maxLength: 16
                      type: string
                    wanted:
                      description: A digest of the first of its settings, when this was written.
                      maxLength: 16
                      type: string
                  required:
                  - id
                  - wanted
                  type: object
                maxItems: 128
                type: array
            required:
            - tenants
            type: object
        required:
        - spec
        title: Shaper
        type: object
    served: true
    storage: true
    subresources:
      status: {}
