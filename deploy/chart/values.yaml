# The config file's two lists; see docs/configuration.md. Changes apply without a restart.
routes: []
discover: []

image:
  # The name in the image archive. Set it to your mirror's if nodes can pull from one.
  repository: localhost/towline
  # Defaults to the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# auto, ebpf or bind. With bind, pods have no root user, no capability and no hostPath.
redirect: auto
# For Linux before 5.11, where eBPF counts as locked memory: adds SYS_RESOURCE, to lift that limit.
raiseMemlock: false
# How long pulls in flight get to finish when a pod stops.
drainSeconds: 120

log:
  format: text
  # warn, info or debug.
  level: info
  access: false

namespace:
  # Renders the namespace with its Pod Security label, for use with `helm template`.
  create: false

rbac:
  create: true
  # A read-only ClusterRole in place of a Role per namespace, for namespaces that come and go.
  clusterWide: false

trust:
  # CA bundles by file name. They lie beside the config file, so `caFile: ca.crt` finds one.
  files: {}
  # ConfigMaps with CA bundles, each mounted at /etc/towline-trust/configmaps/<name>/.
  configMaps: []
  # Secrets with client certificates, each mounted at /etc/towline-trust/secrets/<name>/.
  secrets: []
  # The node's own bundle, to use as the system roots. Give the real file, not a link to it:
  # /etc/ssl/certs/ca-certificates.crt, or on Red Hat /etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem.
  nodeBundle: ""

# TLS toward the runtime, which CRI-O needs. Both folders are mounted writable from the node.
nodeTrust:
  # Usually /etc/containers/certs.d.
  dir: ""
  stateDir: /var/lib/towline

proxy:
  http: ""
  https: ""
  noProxy: ""
  # A Secret with the keys HTTP_PROXY and HTTPS_PROXY, for URLs that hold a password.
  secret: ""

# Under SELinux, eBPF needs spc_t. That is the default on OpenShift and with nodeTrust.
seLinuxType: ""
# Such as {type: Localhost, localhostProfile: towline}. Needs Kubernetes 1.30.
appArmorProfile: {}

openshift:
  # Adds a SecurityContextConstraints for towline alone.
  enabled: false
  # Uses the cluster's injected CA bundle as the system roots.
  trustedCA: true
  # Lets the pods in the zarf namespace run with their fixed user ids.
  zarfGrant: false

# Admits the nodes to a registry whose namespace denies ingress by default. Elsewhere it would make
# the nodes the only ones admitted.
networkPolicy:
  enabled: false
  namespace: ""
  podSelector: {}
  # The registry pods' ports; all of them if empty.
  ports: []
  # The addresses that traffic from the nodes comes from, tunnel devices included.
  nodeCIDRs: []

metrics:
  # Serves /metrics, and nothing else, on the node's address.
  expose: false
  port: 9732
  # For the Prometheus Operator; podMonitor implies expose.
  podMonitor: false
  rules: false
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard: false
  # Labels for those three, by which they are selected.
  labels: {}

# The kernel charges socket buffers to the memory limit. The CPU limit sets the number of threads.
resources:
  requests:
    cpu: 10m
    memory: 32Mi
  limits:
    cpu: "2"
    memory: 512Mi

priorityClassName: system-node-critical
tolerations:
  - operator: Exists
nodeSelector:
  kubernetes.io/os: linux
affinity: {}
podLabels: {}
podAnnotations: {}
extraEnv: []

# Set by `towline install --airgap`: the ConfigMaps that hold the binary, and its SHA-256.
payload:
  configMaps: []
  sha256: ""
