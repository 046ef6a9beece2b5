//! The proxies, each freshly started on its core.

use std::{fs, path::PathBuf, process::Command, time::Duration};

use lockkeeper_testkit::{
    Api, Launch, Pki, Sandbox, Server, Socket, eventually,
    process::{PROXY_CORE, Running},
};
use serde_json::{Value, json};

use crate::{
    load::Workload,
    site::{ORIGIN, Site, TOKEN, allowlist, listening, nginx_head, start},
};

const ADDRESS: &str = "127.0.0.1:3128";

pub struct Peer {
    /// The clients take these in turn.
    pub sandboxes: Vec<Sandbox>,
    pub pid: u32,
    /// Header lines that the clients add to each request.
    pub further_fields: String,
    pub speaks_http2: bool,
    takes_connect: bool,
    log: Log,
}

enum Log {
    File {
        _process: Running,
        path: PathBuf,
    },
    /// With the admin of each sandbox, and how many records those had already.
    Trail {
        server: Box<Server>,
        admins: Vec<Api>,
        since: jiff::Timestamp,
    },
}

/// Lockkeeper as it is shipped, with no exception to its address guard.
pub fn launch(site: &Site) -> Launch {
    let mut launch = Launch::new(env!("CARGO_BIN_EXE_lockkeeper"), site.dns.address);
    launch.settings["network"]["private_hosts"] = json!([]);
    launch.settings["log"] = json!({});
    launch.through = ["taskset", "-c", PROXY_CORE].map(String::from).into();
    launch
}

/// Sets up an organisation that has these keys for the workloads, and opens a session of it.
pub async fn furnish(admin: &Api, service: &Api, secrets: usize) -> Value {
    let allow: Value = allowlist().chain([format!("{ORIGIN}:8080")]).collect();
    let policy = json!({
        "egress": {"mode": "allowlist", "allow": allow},
        "limits": {"connections": 9100},
        "sessions": {"idle": "2h"},
    });
    admin.put("/v1/policy", policy).await.ok();
    admin.put("/v1/secrets/api", json!({"value": TOKEN, "hosts": [ORIGIN]})).await.ok();
    let mut grants = Vec::from_iter((secrets > 0).then(|| "secret:api".to_owned()));
    for number in 1..secrets {
        let value = String::from_iter(std::iter::repeat_with(fastrand::alphanumeric).take(32));
        let secret = json!({"value": value, "hosts": [ORIGIN], "header": format!("X-Key-{number}")});
        admin.put(&format!("/v1/secrets/key-{number}"), secret).await.ok();
        grants.push(format!("secret:key-{number}"));
    }
    service
        .post("/v1/sessions", json!({"actor": {"kind": "agent", "id": "bench"}, "grants": grants}))
        .await
        .ok()
}

/// The admin and the service of a new organisation.
pub async fn new_org(server: &Server, name: &str) -> [Api; 2] {
    let org = server.operator().post("/v1/orgs", json!({"name": name})).await.ok();
    ["admin_key", "service_key"].map(|key| server.with_key(org[key].as_str().unwrap()))
}

impl Peer {
    pub async fn lockkeeper(site: &Site, workload: Workload) -> Self {
        let server = launch(site).start().await;
        let [admin, service] = new_org(&server, "bench").await;
        let session = furnish(&admin, &service, workload.secrets()).await;
        let mut peer = Self::serving(server, &[(admin.key, session)]);
        if workload == Workload::InspectedBulk(0) {
            peer.further_fields = format!("Authorization: Bearer {TOKEN}\r\n");
        }
        peer
    }

    /// Each of the `busy` is of another organisation: its admin's key, and a session.
    pub fn serving(server: Server, busy: &[(String, Value)]) -> Self {
        let (admins, sandboxes) = busy
            .iter()
            .map(|(key, session)| (server.with_key(key), Sandbox::new(server.proxy, session.clone())))
            .unzip();
        let pid = server.pid();
        let since = jiff::Timestamp::now() - Duration::from_millis(1);
        Self {
            sandboxes,
            pid,
            further_fields: String::new(),
            speaks_http2: true,
            takes_connect: true,
            log: Log::Trail { server: Box::new(server), admins, since },
        }
    }

    pub async fn squid(site: &Site, workload: Workload) -> Self {
        let folder = site.folder.path();
        let at = folder.display();
        let key = if workload == Workload::HandshakeRsa {
            "rsa:2048"
        } else {
            "ec -pkeyopt ec_paramgen_curve:P-256"
        };
        let make = format!("req -x509 -newkey {key} -nodes -subj /CN=Squid -keyout squid.key -out squid.pem");
        assert!(
            Command::new("openssl")
                .args(make.split(' '))
                .current_dir(folder)
                .output()
                .unwrap()
                .status
                .success()
        );
        let port = if workload.is_intercepted() {
            format!(
                "http_port 127.0.0.1:3128 ssl-bump tls-cert={at}/squid.pem tls-key={at}/squid.key dynamic_cert_mem_cache_size=16MB
                 sslcrtd_program /usr/lib/squid/security_file_certgen
                 ssl_bump bump all
                 tls_outgoing_options cafile={at}/origins.pem
                 request_header_add Authorization \"Bearer {TOKEN}\" all"
            )
        } else {
            "http_port 127.0.0.1:3128".to_owned()
        };
        let settings = format!(
            "{port}
             acl allowed dstdomain -n \"{at}/allowlist\"
             acl private dst 0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.168.0.0/16 fc00::/7 fe80::/10
             http_access deny !allowed
             http_access deny private
             http_access allow all
             cache deny all
             cache_mem 0
             access_log stdio:{at}/access.log
             cache_log {at}/cache.log
             pid_filename none
             netdb_filename none
             pinger_enable off
             visible_hostname squid
             dns_nameservers 127.0.0.1
             max_filedescriptors 16384"
        );
        fs::write(folder.join("squid.conf"), settings.lines().map(str::trim).collect::<Vec<_>>().join("\n"))
            .unwrap();
        let words = ["squid", "-N", "-n", "lockkeeperbench", "-f", "squid.conf"];
        Self::logging(site, &words, &fs::read_to_string(folder.join("squid.pem")).unwrap(), true).await
    }

    /// A relay to the one origin, which decides nothing: nginx where HTTP is read, and otherwise HAProxy.
    pub async fn floor(site: &Site, workload: Workload) -> Self {
        let folder = site.folder.path();
        let ip = &site.ip;
        let at = folder.display();
        let head = nginx_head(folder, "floor");
        let nginx = |listen: &str, port: u16, scheme: &str| {
            format!(
                "{head} log_format short '$time_iso8601 $remote_addr $host \"$request\" $status $bytes_sent';
                 access_log {at}/access.log short buffer=64k flush=50ms;
                 upstream origin {{ server {ip}:{port}; keepalive 128; keepalive_requests 10000000; }}
                 server {{
                   listen {ADDRESS} backlog=4096 {listen};
                   location / {{
                     proxy_pass {scheme}://origin; proxy_http_version 1.1; proxy_max_temp_file_size 0; proxy_ssl_protocols TLSv1.3;
                     proxy_set_header Connection ''; proxy_set_header Host $host;
                     proxy_set_header Authorization 'Bearer {TOKEN}';
                   }}
                 }} }}"
            )
        };
        let tls = format!(
            "ssl http2; ssl_protocols TLSv1.3; ssl_session_tickets off; ssl_certificate {at}/origin.pem; ssl_certificate_key {at}/origin.pem"
        );
        let haproxy = format!(
            "global\n nbthread 1\n maxconn 6000\n maxpipes 64\n tune.pipesize 1048576\n log stdout format raw local0
             listen {ORIGIN}\n bind {ADDRESS}\n mode tcp\n maxconn 6000\n log global\n option tcplog\n option splice-response
             timeout connect 10s\n timeout client 5m\n timeout server 5m\n server origin {ip}:8080\n"
        );
        let file = format!("{at}/floor.conf");
        let (settings, words) = match workload {
            Workload::Plain => (nginx("", 80, "http"), ["nginx", "-estderr", "-c", &file]),
            _ if workload.is_intercepted() => (nginx(&tls, 443, "https"), ["nginx", "-estderr", "-c", &file]),
            _ => (haproxy, ["haproxy", "-db", "-f", &file]),
        };
        fs::write(&file, settings).unwrap();
        Self::logging(site, &words, &Pki::trusted().pem(), false).await
    }

    async fn logging(site: &Site, words: &[&str], ca_pem: &str, takes_connect: bool) -> Self {
        let folder = site.folder.path();
        let proxy = ADDRESS.parse().unwrap();
        let process = start(folder, &[&["taskset", "-c", PROXY_CORE], words].concat());
        listening(proxy).await;
        let session = json!({"ca_pem": ca_pem});
        Self {
            sandboxes: vec![Sandbox {
                proxy,
                session,
                credentials: None,
                source: "127.0.0.1",
                has_tls: false,
            }],
            pid: process.0.id(),
            further_fields: String::new(),
            speaks_http2: words[0] == "nginx",
            takes_connect,
            log: Log::File { _process: process, path: folder.join("access.log") },
        }
    }

    pub fn into_server(self) -> Option<Server> {
        if let Log::Trail { server, .. } = self.log { Some(*server) } else { None }
    }

    pub async fn tunnel(&self, sandbox: &Sandbox, port: u16) -> Socket {
        if self.takes_connect {
            sandbox.tunnel(&format!("{ORIGIN}:{port}")).await
        } else {
            sandbox.socket().await
        }
    }

    /// Waits until the log holds `expected` requests and tunnels, so that no saving comes from not recording.
    pub async fn assert_recorded(&self, expected: usize) {
        match &self.log {
            Log::File { path, .. } => {
                let lines =
                    || fs::read_to_string(path).unwrap().lines().filter(|line| line.contains(ORIGIN)).count();
                eventually("the log", async || (lines() >= expected).then_some(())).await;
            }
            Log::Trail { admins, since, .. } => {
                let path = format!("/v1/audit?host={ORIGIN}&decision=allow&since={since}&limit=1000");
                let recorded = eventually("the trail", async || {
                    let mut count = 0;
                    for admin in admins {
                        count +=
                            admin.list(&path).await.iter().filter(|record| record["end"].is_string()).count();
                    }
                    Some(count).filter(|count| *count >= expected)
                });
                assert_eq!(recorded.await, expected);
            }
        }
    }
}
