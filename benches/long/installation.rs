//! What sessions and records cost PostgreSQL, with one replica and with three. `LOCKKEEPER_BESIDE` names another binary
//! to measure too.

mod database;

use std::time::Duration;

use futures_util::{StreamExt, future::join_all, stream};
use lockkeeper_testkit::{
    Api, Cable, Dns, Launch, Origin, Sandbox, Server, Socket, Way, new_postgres_database,
};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, sleep_until};

use self::database::{Cost, cost_of};
use crate::Org;

const AWAY: Duration = Duration::from_millis(1);
const CALLERS: usize = 32;
const CALLING_FOR: Duration = Duration::from_secs(10);
const BUSY_ORGS: usize = 1000;
/// The seconds before the measurement, and those of it. Work that comes once for each 64 records is done once in them.
const SECONDS: (u32, u32) = (8, 64);
const SIGNED_WITHIN: f64 = 3.0;

struct Installation {
    launch: Launch,
    url: String,
    orgs: Vec<Org>,
    _dns: Dns,
}

pub async fn measure(only: Option<&str>) -> bool {
    let mut binaries = vec![("This", env!("CARGO_BIN_EXE_lockkeeper").to_owned())];
    binaries.extend(std::env::var("LOCKKEEPER_BESIDE").map(|path| ("The other", path)));
    if only != Some("records") {
        println!(
            "| Binary | Organisations | Replicas | Database | Sessions a second | Statements each | Commits each | Waiting for a lock |"
        );
        for (name, binary) in &binaries {
            let installation = Installation::new(binary, CALLERS).await;
            for (orgs, replicas, is_away) in
                [(CALLERS, 1, false), (CALLERS, 1, true), (CALLERS, 3, true), (1, 3, true)]
            {
                let (cost, count) = installation.open_and_end(orgs, replicas, is_away).await;
                println!(
                    "| {name} | {orgs} | {replicas} | {} | {:.0} | {:.1} | {:.1} | {:.2} |",
                    if is_away { "1 ms away" } else { "Local" },
                    count / CALLING_FOR.as_secs_f64(),
                    cost.statements / count,
                    cost.commits / count,
                    cost.waiting
                );
            }
        }
    }
    let mut is_met = true;
    if only != Some("sessions") {
        println!(
            "| Binary | Replicas | Statements | Commits | WAL (bytes) | Disk (bytes) | Waiting for a lock | Signed within (s) |"
        );
        for (name, binary) in &binaries {
            let installation = Installation::new(binary, BUSY_ORGS).await;
            for replicas in [1, 3] {
                let cost = installation.make_records(replicas).await;
                let [statements, commits, wal, disk] =
                    [cost.statements, cost.commits, cost.wal_bytes, cost.trail_bytes]
                        .map(|all| all / (BUSY_ORGS as f64 * f64::from(SECONDS.1)));
                let Cost { waiting, unsigned_for, .. } = cost;
                println!(
                    "| {name} | {replicas} | {statements:.2} | {commits:.3} | {wal:.0} | {disk:.0} | {waiting:.2} | {unsigned_for:.1} |"
                );
                is_met &= *name != "This" || unsigned_for <= SIGNED_WITHIN;
            }
        }
    }
    is_met
}

impl Installation {
    async fn new(binary: &str, orgs: usize) -> Self {
        let dns = Dns::start().await;
        let url = new_postgres_database().await;
        let mut launch = Launch::new(binary, dns.address);
        launch.settings["log"] = json!({});
        launch.settings["database_url"] = url.as_str().into();
        let server = launch.start().await;
        let new = async |number| Org::new(&server, &format!("org-{number}"), 443).await;
        let orgs = stream::iter(0..orgs).map(new).buffered(4).collect().await;
        stop(vec![server]).await;
        Self { launch, url, orgs, _dns: dns }
    }

    async fn start(&self, replicas: usize, is_away: bool) -> (Vec<Server>, Cable) {
        let cable = Cable::with_delay(&self.url, AWAY).await;
        let mut launch = self.launch.clone();
        if is_away {
            launch.settings["database_url"] = cable.url.as_str().into();
        }
        let mut servers = Vec::new();
        for _ in 0..replicas {
            servers.push(launch.start().await);
        }
        (servers, cable)
    }

    /// Returns the cost, and the number of sessions.
    async fn open_and_end(&self, orgs: usize, replicas: usize, is_away: bool) -> (Cost, f64) {
        let (servers, _cable) = self.start(replicas, is_away).await;
        sleep(Duration::from_secs(2)).await;
        let call = async |caller: usize| {
            let service = servers[caller % replicas].with_key(&self.orgs[caller % orgs].service.key);
            let mut socket = Socket::connect("127.0.0.1", service.address).await;
            let wanted = json!({"actor": {"kind": "agent", "id": "a"}, "grants": ["secret:api"]}).to_string();
            let until = Instant::now() + CALLING_FOR;
            let mut count = 0.0;
            while Instant::now() < until {
                let session = ask(&mut socket, &service, "POST /v1/sessions", &wanted).await;
                ask(
                    &mut socket,
                    &service,
                    &format!("DELETE /v1/sessions/{}", session["id"].as_str().unwrap()),
                    "",
                )
                .await;
                count += 1.0;
            }
            count
        };
        let (cost, counts) = cost_of(&self.url, join_all((0..CALLERS).map(call))).await;
        stop(servers).await;
        (cost, counts.into_iter().sum())
    }

    /// Has each organisation's one sandbox make a request each second.
    async fn make_records(&self, replicas: usize) -> Cost {
        let origin = Origin::start().await;
        let host = origin.at("a.test");
        let (servers, _cable) = self.start(replicas, true).await;
        let open = async |(number, org): (usize, &Org)| org.at(&servers[number % replicas]).sandbox().await;
        let sandboxes: Vec<Sandbox> =
            stream::iter(self.orgs.iter().enumerate()).map(open).buffered(8).collect().await;
        let begins = Instant::now();
        let request = async |(number, sandbox): (usize, &Sandbox)| {
            let first = begins + Duration::from_secs(1) * number as u32 / BUSY_ORGS as u32;
            sleep_until(first).await;
            let mut http = sandbox.open(Way::Plain, &host).await;
            for second in 0..SECONDS.0 + SECONDS.1 {
                sleep_until(first + Duration::from_secs(second.into())).await;
                http.get(&format!("/v1/items/{}", fastrand::u32(..))).await.assert_served();
            }
        };
        let measuring = async {
            sleep(Duration::from_secs(SECONDS.0.into())).await;
            cost_of(&self.url, sleep(Duration::from_secs(SECONDS.1.into()))).await.0
        };
        let (_, cost) = tokio::join!(join_all(sandboxes.iter().enumerate().map(request)), measuring);
        stop(servers).await;
        cost
    }
}

/// Makes one request on a kept-alive connection. A connection for each would use up the ports.
async fn ask(socket: &mut Socket, api: &Api, line: &str, body: &str) -> Value {
    let fields = format!("Host: api\r\nAuthorization: Bearer {}\r\nContent-Length: {}", api.key, body.len());
    socket.ask(format!("{line} HTTP/1.1\r\n{fields}\r\n\r\n{body}")).await.ok()
}

async fn stop(servers: Vec<Server>) {
    for mut server in servers {
        server.terminate();
        server.wait().await;
    }
}
