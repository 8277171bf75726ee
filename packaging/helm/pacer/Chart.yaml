apiVersion: v2
name: pacer
description: A tunnel whose packets' sizes, times and counts depend on no secret, for a tenant's service or a provider's nodes
type: application
version: 0.1.1
appVersion: 0.1.1
# From 1.33, native sidecars are stable, and a container with exclusive cores has no CPU quota.
kubeVersion: ">=1.33.0-0"
annotations:
  licenses: MIT OR Apache-2.0
