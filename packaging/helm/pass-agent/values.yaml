image:
  # Required: where you pushed the image of packaging/image.
  repository: ""
  # The chart's appVersion, if it is empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Each mandate by its name: the text of its file, or its keys in YAML.
mandates: {}
# The mandates that each namespace may use. No other namespace can use the RuntimeClass.
namespaces: {}

# More of config.toml, as text.
config: ""
# Files that go beside it, by name, such as an issuer's public key.
files: {}
# A Secret in the release's namespace. Its keys are the secrets that mandates name.
secretsFrom: ""

fleet:
  # The URLs of etcd's members. With none, each node keeps its own nonces and budgets.
  endpoints: []
  # A Secret in the release's namespace, with ca.crt, tls.crt and tls.key.
  tlsSecret: ""

# Whether the daemon asks the cluster's DNS, which knows Services, or else the node's.
clusterDns: true
# Flags of `pass-agent daemon`, such as --observe or --network-only.
daemonFlags: []
# Where the binary and the wrapper go on each node. The engine's configuration names it too.
binDirectory: /opt/pass-agent/bin

runtimeClass:
  name: pass-agent
  # The runtime's name in the engine's configuration.
  handler: pass-agent
# Refuses a pod that names a mandate but not the RuntimeClass, and so would run unconfined.
admissionPolicy: true

# The nodes that run the daemon, and so the pods of the RuntimeClass.
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists
priorityClassName: system-node-critical
resources:
  requests:
    cpu: 100m
    memory: 256Mi
probePeriodSeconds: 10
