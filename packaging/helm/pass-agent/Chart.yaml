apiVersion: v2
name: pass-agent
description: Confines the pods of AI agents to their mandates
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
