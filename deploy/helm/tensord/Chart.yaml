apiVersion: v2
name: tensord
description: Serves model checkpoints to the workers of each node from one copy in shared memory
type: application
version: 0.2.0
appVersion: 0.2.0
# gRPC probes are stable from this version on.
kubeVersion: ">=1.27.0-0"
