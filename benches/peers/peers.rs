//! The origin, and the two proxies with the same allowlist, address guard and logging.

use std::{
    fs,
    net::SocketAddr,
    path::Path,
    process::{Command, Stdio},
};

use lockkeeper_testkit::{
    Answer, Api, Dns, Launch, PUBLIC_RANGE, Pki, Sandbox, Server, eventually,
    process::{PROXY_CORE, Running},
};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::load::Workload;

pub const ORIGIN: &str = "origin.example.org";
pub const SMALL_BYTES: usize = 1024;
pub const LARGE_BYTES: usize = 256 << 20;
const TOKEN: &str = "sk-bench-4f9d2c7a1b8e6035";

pub struct Site {
    dns: Dns,
    folder: TempDir,
    _nginx: Running,
}

/// A proxy that has just started.
pub struct Peer {
    pub sandbox: Sandbox,
    pub pid: u32,
    kind: Kind,
}

enum Kind {
    Squid { _process: Running, log: std::path::PathBuf },
    Lockkeeper { _server: Box<Server>, admin: Api },
}

fn allowlist() -> impl Iterator<Item = String> {
    (1..1000).map(|n| format!("host{n}.example{}.org", n % 50)).chain([ORIGIN.to_owned()])
}

fn start(folder: &Path, words: &[&str]) -> Running {
    let mut command = Command::new(words[0]);
    command
        .args(&words[1..])
        .current_dir(folder)
        .env("OPENSSL_CONF", folder.join("openssl.cnf"))
        .stdout(Stdio::null());
    Running(command.spawn().unwrap())
}

#[expect(clippy::disallowed_methods, reason = "it waits for our own peers, inside the namespace")]
async fn listening(address: SocketAddr) {
    eventually("a listener", async || tokio::net::TcpStream::connect(address).await.ok()).await;
}

impl Site {
    pub async fn start() -> Self {
        let ([a, b, c], folder) = (PUBLIC_RANGE, tempfile::tempdir().unwrap());
        let (ip, at) = (format!("{a}.{b}.{c}.14"), folder.path().display());
        let dns = Dns::start_on(53).await;
        dns.answer(ORIGIN, Answer::Addresses { ips: vec![ip.parse().unwrap()], ttl: 60 });

        let write = |name: &str, text: &str| fs::write(folder.path().join(name), text).unwrap();
        let (leaf, key) = Pki::trusted().leaf(ORIGIN);
        write("origin.pem", &(leaf.pem() + &key.serialize_pem()));
        write("origins.pem", &Pki::trusted().pem());
        write("allowlist", &allowlist().collect::<Vec<_>>().join("\n"));
        write(
            "small",
            &r#"{"id": 17, "name": "a sample item", "tags": ["stock", "sale"]}, "#.repeat(SMALL_BYTES / 64),
        );
        fs::File::create(folder.path().join("large")).unwrap().set_len(LARGE_BYTES as u64).unwrap();
        // The curves and cipher that Lockkeeper prefers, so that Squid's handshakes are not unfairly dear.
        write(
            "openssl.cnf",
            "openssl_conf = a\n[a]\nssl_conf = b\n[b]\nsystem_default = c\n[c]\nGroups = X25519:P-256\nCiphersuites = TLS_AES_128_GCM_SHA256\n",
        );
        let temporary: String = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path {at};"))
            .concat();
        write(
            "nginx.conf",
            &format!(
                "daemon off; master_process off; pid {at}/nginx.pid; events {{ worker_connections 16000; }}
             http {{
               {temporary} access_log off; sendfile on; root {at}; open_file_cache max=8;
               keepalive_requests 10000000; keepalive_timeout 600;
               server {{ listen {ip}:80 backlog=4096; listen {ip}:8080 backlog=4096; }}
               server {{
                 listen {ip}:443 ssl backlog=4096; ssl_protocols TLSv1.3;
                 ssl_certificate {at}/origin.pem; ssl_certificate_key {at}/origin.pem;
                 if ($http_authorization != \"Bearer {TOKEN}\") {{ return 401; }}
               }}
             }}"
            ),
        );
        let nginx = start(folder.path(), &["nginx", "-e", "stderr", "-c", &format!("{at}/nginx.conf")]);
        listening(format!("{ip}:443").parse().unwrap()).await;
        Self { dns, folder, _nginx: nginx }
    }
}

impl Peer {
    pub async fn squid(site: &Site, workload: Workload) -> Self {
        let folder = site.folder.path();
        let (at, log) = (folder.display(), folder.join("access.log"));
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
        fs::write(&log, "").unwrap();
        let port = match workload.is_intercepted() {
            false => "http_port 127.0.0.1:3128".to_owned(),
            true => format!(
                "http_port 127.0.0.1:3128 ssl-bump tls-cert={at}/squid.pem tls-key={at}/squid.key dynamic_cert_mem_cache_size=16MB
                 sslcrtd_program /usr/lib/squid/security_file_certgen
                 ssl_bump bump all
                 tls_outgoing_options cafile={at}/origins.pem
                 request_header_add Authorization \"Bearer {TOKEN}\" all"
            ),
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
        let process = start(
            folder,
            &["taskset", "-c", PROXY_CORE, "squid", "-N", "-n", "lockkeeperbench", "-f", "squid.conf"],
        );
        let proxy = "127.0.0.1:3128".parse().unwrap();
        listening(proxy).await;
        let sandbox = Sandbox {
            proxy,
            session: json!({"ca_pem": fs::read_to_string(folder.join("squid.pem")).unwrap()}),
            credentials: None,
            source: "127.0.0.1",
            has_tls: false,
        };
        Self { sandbox, pid: process.0.id(), kind: Kind::Squid { _process: process, log } }
    }

    pub async fn lockkeeper(site: &Site, intercepts: bool) -> Self {
        let mut launch = Launch::new(env!("CARGO_BIN_EXE_lockkeeper"), site.dns.address);
        launch.settings["network"]["private_hosts"] = json!([]);
        launch.settings["log"] = json!({});
        launch.through = ["taskset", "-c", PROXY_CORE].map(String::from).into();
        let server = launch.start().await;
        let org = server.operator().post("/v1/orgs", json!({"name": "bench"})).await.ok();
        let [admin, service] =
            ["admin_key", "service_key"].map(|key| server.with_key(org[key].as_str().unwrap()));

        let allow: Value = allowlist().chain([format!("{ORIGIN}:8080")]).collect();
        admin
            .put(
                "/v1/policy",
                json!({"egress": {"mode": "allowlist", "allow": allow}, "limits": {"connections": 9000}}),
            )
            .await
            .ok();
        admin.put("/v1/secrets/api", json!({"value": TOKEN, "hosts": [ORIGIN]})).await.ok();
        let grants = if intercepts { vec!["secret:api"] } else { Vec::new() };
        let session = service
            .post("/v1/sessions", json!({"actor": {"kind": "agent", "id": "bench"}, "grants": grants}))
            .await
            .ok();
        Self {
            sandbox: Sandbox::new(server.proxy, session),
            pid: server.pid(),
            kind: Kind::Lockkeeper { _server: Box::new(server), admin },
        }
    }

    /// Waits until the log holds `expected` requests and tunnels, so that no saving comes from not recording.
    pub async fn assert_recorded(&self, expected: usize) {
        match &self.kind {
            Kind::Squid { log, .. } => {
                let lines =
                    || fs::read_to_string(log).unwrap().lines().filter(|line| line.contains(ORIGIN)).count();
                eventually("Squid's log", async || (lines() >= expected).then_some(())).await;
            }
            Kind::Lockkeeper { admin, .. } => {
                let recorded = eventually("the trail", async || {
                    let records =
                        admin.list(&format!("/v1/audit?host={ORIGIN}&decision=allow&limit=1000")).await;
                    Some(records.iter().filter(|record| record["end"].is_string()).count())
                        .filter(|count| *count >= expected)
                });
                assert_eq!(recorded.await, expected);
            }
        }
    }
}
