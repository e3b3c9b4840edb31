# The config file's two lists; see docs/configuration.md. Changes apply without a restart.
routes: []
discover: []
# Lets an upgrade go from some routes to none, which otherwise means that values were forgotten.
allowEmptyRoutes: false

image:
  # The name in the image archive, which is never pulled. Set it to your mirror's if nodes can pull from one.
  repository: localhost/towline
  # Defaults to the chart's appVersion.
  tag: ""
  # Such as sha256:..., to pin the image's content.
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# auto, ebpf or bind. With bind, pods have no root user, no capability and no hostPath. On
# OpenShift auto means ebpf, since binding cannot work under its network.
redirect: auto
# For Linux before 5.11, where eBPF counts as locked memory: adds SYS_RESOURCE, to lift that limit.
raiseMemlock: false
# How long pulls in flight get to finish when a pod stops.
drainSeconds: 120
# On how many nodes at a time an upgrade starts the new pod beside the old one. It rounds up.
maxSurge: 10%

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
  # The same for client certificates and their keys, which go into a Secret.
  secretFiles: {}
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

# A URL with a password goes into a Secret, and so does the config file if a route has such a `proxy`.
proxy:
  http: ""
  https: ""
  noProxy: ""
  # A Secret of your own, with the keys HTTP_PROXY and HTTPS_PROXY.
  secret: ""

# The default profile of CRI-O up to 1.30 (OpenShift up to 4.17) and of containerd before 1.6.9 denies
# bpf(). There it has to be Unconfined, or a Localhost profile that allows the call.
seccompProfile:
  type: RuntimeDefault
# Under SELinux, eBPF needs spc_t, also on k3s and RKE2. It is the default on OpenShift and with nodeTrust.
seLinuxType: ""
# Such as {type: Localhost, localhostProfile: towline}. Needs Kubernetes 1.30.
appArmorProfile: {}

openshift:
  # Adds a SecurityContextConstraints for towline alone.
  enabled: false
  # Uses the cluster's injected CA bundle as the system roots. MicroShift has none.
  trustedCA: true
  # Lets the pods in the zarf namespace run with their fixed user ids and, with `zarfProxy`, their host ports.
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
  # Under Cilium, where no address range matches a node: a CiliumNetworkPolicy, which needs none.
  cilium: false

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
# Adds a ResourceQuota for that class, without which GKE admits it in kube-system alone.
priorityQuota: false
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
