#!/usr/bin/env bash
# Runs schemathesis against each role's routes of a new server in FOLDER. It must be inside an empty network namespace.
set -euo pipefail
[ "$(ip -o link | wc -l)" = 1 ] || { echo "This needs a network namespace of its own." >&2; exit 2; }
ip link set lo up
mkdir "$1" && cd "$1"
echo 'network: {dns_servers: ["127.0.0.1:53"]}
timeouts: {lookup: 50ms}' >settings.yaml
export LOCKKEEPER_CONFIG=$PWD/settings.yaml LOCKKEEPER_DATA_DIR=$PWD/data
api=http://127.0.0.1:3129
lockkeeper serve >server.log 2>&1 &
trap 'kill $!' EXIT
curl -s --retry 20 --retry-connrefused --retry-delay 1 $api/readyz

post() { curl -sSf -H "Authorization: Bearer $1" "$api/v1/$2" -d "$3" | python3 -c "import json, sys; print(json.load(sys.stdin)['$4'])"; }
operator=$(cat data/operator.key)
key() { post "$operator" orgs/default/keys "{\"role\": \"$1\"}" key; }
worker() { post "$(key service)" sessions '{"actor": {"kind": "person", "id": "ana"}}' worker_token; }
lockkeeper secret set api --host example.org <<<a-secret-for-the-lists

status=0
for role in auditor worker person service admin operator; do
  case $role in
  operator) token=$operator ;;
  worker) token=$(worker) ;;
  person) token=$(post "$(key service)" person-tokens '{"person": "ana"}' token) ;;
  *) token=$(key $role) ;;
  esac
  # A schema cannot say all that makes a host or a size valid, and several fields also take other types.
  schemathesis run $api/v1/openapi.json --include-tag $role --header "Authorization: Bearer $token" --seed 1 \
    --max-examples "${EXAMPLES:-50}" --suppress-health-check all --no-color \
    --checks not_a_server_error,status_code_conformance,content_type_conformance,response_headers_conformance,response_schema_conformance,ignored_auth || status=1
done
if grep -E 'panicked|ERROR' server.log; then status=1; fi
exit $status
