image:
  repository: registry.example.org/lockkeeper
  tag: "" # The chart's appVersion.

replicas: 2

# A Secret of yours, with the keys `database-url`, `master-key` and `operator-key`.
# The database's certificate is verified. For a private authority, add its root as `database-ca`, and end the URL with
# `?sslrootcert=/run/lockkeeper/secret/database-ca`.
secret: lockkeeper

# Where people's browsers reach the API, for links and OAuth redirects. It is the same on every replica.
publicUrl: https://lockkeeper.example.org

# Two free addresses of the Service range. Sandboxes and workers have no cluster DNS, and so need them fixed.
egressAddress: 10.96.0.53
apiAddress: 10.96.0.54

# Every pod in these namespaces is walled in. They must exist, and no other NetworkPolicy there may allow more.
sandboxNamespaces: [sandboxes]
# These reach the API alone. Add what yours need besides, such as their model, in a policy of your own.
workerNamespaces: [workers]
# Namespaces with these labels reach the API too: your back end, your ingress controller and Prometheus.
apiNamespaceLabels:
  lockkeeper.example.org/api: allowed

# What open requests and tunnels get when a pod stops.
drainSeconds: 30

# A Secret of type kubernetes.io/tls for each listener that is to serve TLS. The proxy's certificate must be for
# egressAddress, and the API's for apiAddress and the host of publicUrl.
tls:
  api: ""
  proxy: ""

# Laid over the chart's own settings, less `listen`.
settings: {}

resources:
  requests: {cpu: 500m, memory: 256Mi}
  limits: {memory: 2Gi}
