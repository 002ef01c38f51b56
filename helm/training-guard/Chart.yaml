apiVersion: v2
name: training-guard
description: A training-guard coordinator with its monitoring, and optionally a guarded RayJob.
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.25.0-0"
keywords: [pytorch, ray, training]
annotations:
  licenses: Apache-2.0
