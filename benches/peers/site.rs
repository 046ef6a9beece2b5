//! The origin and its name server, and the files that the proxies share.

use std::{fs, net::SocketAddr, path::Path, process::Command};

use lockkeeper_testkit::{Answer, Dns, PUBLIC_RANGE, Pki, eventually, process::Running};
use tempfile::TempDir;

pub const ORIGIN: &str = "origin.example.org";
pub const SMALL_BYTES: usize = 1024;
pub const LARGE_BYTES: usize = 256 << 20;
pub const AWS_KEY_ID: &str = "AKIABENCH";
pub const TOKEN: &str = "sk-bench-4f9d2c7a1b8e6035";

pub struct Site {
    pub dns: Dns,
    pub folder: TempDir,
    pub ip: String,
    _nginx: Running,
}

pub fn allowlist() -> impl Iterator<Item = String> {
    (1..1000).map(|n| format!("host{n}.example{}.org", n % 50)).chain([ORIGIN.to_owned()])
}

/// Both of the origin's files are this, over and over.
pub fn small() -> String {
    r#"{"id": 17, "name": "a sample item", "tags": ["stock", "sale"]}, "#.repeat(SMALL_BYTES / 64)
}

/// What every nginx here begins with. It leaves the `http` block open.
pub fn nginx_head(folder: &Path, name: &str) -> String {
    let at = folder.display();
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path {at};"))
        .concat();
    format!(
        "daemon off; master_process off; pid {at}/{name}.pid; events {{ worker_connections 16000; }}
         http {{ {temporary} keepalive_requests 10000000; keepalive_timeout 600;"
    )
}

/// Its standard output goes to `access.log`.
pub fn start(folder: &Path, words: &[&str]) -> Running {
    let log = fs::File::create(folder.join("access.log")).unwrap();
    let mut command = Command::new(words[0]);
    command.args(&words[1..]).current_dir(folder).env("OPENSSL_CONF", folder.join("openssl.cnf")).stdout(log);
    Running(command.spawn().unwrap())
}

#[expect(clippy::disallowed_methods, reason = "it waits for our own peers, inside the namespace")]
pub async fn listening(address: SocketAddr) {
    eventually("a listener", async || tokio::net::TcpStream::connect(address).await.ok()).await;
}

impl Site {
    pub async fn start() -> Self {
        let [a, b, c] = PUBLIC_RANGE;
        let folder = tempfile::tempdir().unwrap();
        let ip = format!("{a}.{b}.{c}.14");
        let at = folder.path().display();
        let dns = Dns::start_on(53).await;
        dns.answer(ORIGIN, Answer::Addresses { ips: vec![ip.parse().unwrap()], ttl: 60 });

        let write = |name: &str, text: &str| fs::write(folder.path().join(name), text).unwrap();
        let (leaf, key) = Pki::trusted().leaf(ORIGIN);
        write("origin.pem", &(leaf.pem() + &key.serialize_pem()));
        write("origins.pem", &Pki::trusted().pem());
        write("allowlist", &allowlist().collect::<Vec<_>>().join("\n"));
        write("small", &small());
        write("large", &small().repeat(LARGE_BYTES / SMALL_BYTES));
        // The curves and cipher that Lockkeeper prefers, so that Squid's handshakes are not unfairly dear.
        write(
            "openssl.cnf",
            "openssl_conf = a\n[a]\nssl_conf = b\n[b]\nsystem_default = c\n[c]\nGroups = X25519:P-256\nCiphersuites = TLS_AES_128_GCM_SHA256\n",
        );
        let head = nginx_head(folder.path(), "origin");
        write(
            "nginx.conf",
            &format!(
                "{head} access_log off; sendfile on; root {at}; open_file_cache max=8;
               server {{ listen {ip}:80 backlog=4096; listen {ip}:8080 backlog=4096; }}
               server {{
                 listen {ip}:443 ssl http2 backlog=4096; ssl_protocols TLSv1.3;
                 ssl_certificate {at}/origin.pem; ssl_certificate_key {at}/origin.pem;
                 if ($http_authorization !~ \"^(Bearer {TOKEN}$|AWS4-HMAC-SHA256 Credential={AWS_KEY_ID}/)\") {{ return 401; }}
               }}
               server {{
                 listen {ip}:8443 ssl; ssl_certificate {at}/origin.pem; ssl_certificate_key {at}/origin.pem;
                 default_type application/json;
                 return 200 '{{\"access_token\": \"{TOKEN}\", \"token_type\": \"Bearer\", \"expires_in\": 3600}}';
               }}
             }}"
            ),
        );
        let nginx = start(folder.path(), &["nginx", "-e", "stderr", "-c", &format!("{at}/nginx.conf")]);
        listening(format!("{ip}:443").parse().unwrap()).await;
        Self { dns, folder, ip, _nginx: nginx }
    }
}
