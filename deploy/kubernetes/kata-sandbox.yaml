# One sandbox. Your platform makes its session, stores `env` in the Secret and `ca_bundle` in the ConfigMap,
# and binds the pod's address to the session.
apiVersion: v1
kind: Pod
metadata:
  name: sandbox-1
  namespace: sandboxes
spec:
  runtimeClassName: kata
  automountServiceAccountToken: false
  enableServiceLinks: false
  # Only the stub, and no search domains: each would be one more refused name.
  dnsPolicy: None
  dnsConfig:
    nameservers: [10.96.0.53]
  containers:
    - name: sandbox
      image: registry.example.org/sandbox:1
      envFrom:
        - secretRef: {name: sandbox-1-env}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts:
        # Where the variables point, and where apt and wget look on Debian.
        - {name: trust, mountPath: /etc/lockkeeper, readOnly: true}
        - {name: trust, mountPath: /etc/ssl/certs/ca-certificates.crt, subPath: ca.pem, readOnly: true}
  volumes:
    - name: trust
      configMap: {name: sandbox-1-trust}
