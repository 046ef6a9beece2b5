# The settings and Services that the network policies expect. Choose two free addresses of your Service range.
apiVersion: v1
kind: ConfigMap
metadata:
  name: lockkeeper
  namespace: lockkeeper
data:
  settings.yaml: |
    listen:
      proxy: 0.0.0.0:3128
      api: 0.0.0.0:3129
      transparent: 0.0.0.0:3130
      dns: 0.0.0.0:5353
    sandbox:
      proxy_url: http://10.96.0.53:3128
      ca_bundle_path: /etc/lockkeeper/ca.pem
      stub_range: 10.96.0.53
---
# The stub answers every allowed name with this address.
apiVersion: v1
kind: Service
metadata:
  name: lockkeeper-egress
  namespace: lockkeeper
spec:
  clusterIP: 10.96.0.53
  selector: {app.kubernetes.io/name: lockkeeper}
  ports:
    - {name: proxy, port: 3128}
    - {name: http, port: 80, targetPort: 3130}
    - {name: https, port: 443, targetPort: 3130}
    - {name: dns, port: 53, targetPort: 5353, protocol: UDP}
    - {name: dns-tcp, port: 53, targetPort: 5353}
---
apiVersion: v1
kind: Service
metadata:
  name: lockkeeper-api
  namespace: lockkeeper
spec:
  clusterIP: 10.96.0.54
  selector: {app.kubernetes.io/name: lockkeeper}
  ports:
    - {name: api, port: 3129}
