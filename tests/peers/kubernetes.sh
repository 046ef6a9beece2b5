#!/usr/bin/env bash
# Installs the chart at a real API server, which has no nodes. The argument is a new folder.
# Run it from the repository's root, in a network namespace of its own.
set -euo pipefail
work=$1
mkdir -p "$work"
ip link set lo up
trap 'jobs -p | xargs -r kill -9' EXIT

openssl genrsa -out "$work/accounts.key" 2048 2>/dev/null
echo 'admin-token,admin,1,system:masters' >"$work/tokens.csv"
etcd --data-dir "$work/etcd" >"$work/etcd.log" 2>&1 &
kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir "$work" --bind-address 127.0.0.1 \
  --advertise-address 127.0.0.1 --endpoint-reconciler-type none --service-cluster-ip-range 10.96.0.0/16 \
  --token-auth-file "$work/tokens.csv" --authorization-mode RBAC --service-account-issuer https://localhost \
  --service-account-key-file "$work/accounts.key" --service-account-signing-key-file "$work/accounts.key" \
  >"$work/api.log" 2>&1 &

export KUBECONFIG=$work/config HOME=$work
kubectl config set-cluster own --server https://127.0.0.1:6443 --certificate-authority "$work/apiserver.crt"
kubectl config set-credentials admin --token admin-token
kubectl config set-context own --cluster own --user admin
kubectl config use-context own
for _ in $(seq 120); do
  kubectl get --raw /readyz >/dev/null 2>&1 && break
  sleep 1
done
kubectl get --raw /readyz || { tail "$work/api.log" >&2; exit 1; }

for namespace in lockkeeper sandboxes workers; do kubectl create namespace $namespace; done
kubectl label namespace lockkeeper pod-security.kubernetes.io/{enforce,warn}=restricted
admit() { kubectl apply --dry-run=server --validate=strict --warnings-as-errors -f -; }
chart() { helm template lockkeeper deploy/helm/lockkeeper --namespace lockkeeper "$@"; }
kubectl config set-context own --namespace lockkeeper

chart | admit
chart --set tls.api=api-certificate,tls.proxy=proxy-certificate,replicas=5 | admit
if chart | sed 's/allowPrivilegeEscalation: false/allowPrivilegeEscalation: true/' | admit >/dev/null 2>&1; then
  echo "The API server has admitted a pod that it should refuse." >&2
  exit 1
fi
helm install lockkeeper deploy/helm/lockkeeper
helm upgrade lockkeeper deploy/helm/lockkeeper --set replicas=3
test "$(kubectl get deployments -o 'jsonpath={.items[0].spec.replicas}')" = 3
