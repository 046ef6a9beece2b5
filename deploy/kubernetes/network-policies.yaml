# The wall, for a cluster whose network plugin enforces NetworkPolicy. docs/walls.md says what else it must do.
#
# Policies add up, so no other policy in these namespaces may allow more.

# Every pod in the namespace, so that a missing label opens nothing. It has no cluster DNS: that would carry data out.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sandboxes
  namespace: sandboxes
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
  ingress: []
  egress:
    - to:
        - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: lockkeeper}}
          podSelector: {matchLabels: {app.kubernetes.io/name: lockkeeper}}
      ports:
        - {protocol: TCP, port: 3128}
        - {protocol: TCP, port: 3130}
        - {protocol: TCP, port: 5353}
        - {protocol: UDP, port: 5353}
---
# Workers reach the API, and no provider by themselves. They find it by its Service's address, and so need no DNS.
# Add what yours need besides, such as their model.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: workers
  namespace: workers
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
  ingress: []
  egress:
    - to:
        - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: lockkeeper}}
          podSelector: {matchLabels: {app.kubernetes.io/name: lockkeeper}}
      ports:
        - {protocol: TCP, port: 3129}
---
# The other side of both, so that one deleted policy does not give sandboxes the API.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: lockkeeper
  namespace: lockkeeper
spec:
  podSelector: {matchLabels: {app.kubernetes.io/name: lockkeeper}}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: sandboxes}}
      ports:
        - {protocol: TCP, port: 3128}
        - {protocol: TCP, port: 3130}
        - {protocol: TCP, port: 5353}
        - {protocol: UDP, port: 5353}
    - from:
        - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: workers}}
        # Your back end, and your ingress controller.
        - namespaceSelector: {matchLabels: {lockkeeper.example.org/api: allowed}}
      ports:
        - {protocol: TCP, port: 3129}
