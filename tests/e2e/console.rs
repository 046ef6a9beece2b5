//! The console, in Chromium and on the wire.

mod browser;
mod editing;
mod gallery;
mod issuer;
mod journeys;
mod managing;
mod merging;
mod repeating;
mod results;
mod reviewing;
mod safety;
mod signing_in;
mod trail;
mod wording;

use lockkeeper_testkit::{
    form::{Form, rows, words},
    tab::Tab,
};

pub use self::browser::Browser;
use crate::{broker::mcp::gateway::*, evidence::with_webhooks};

pub const SITE: &str = "http://console.test";
/// Markup that would run, and load something, wherever it stopped being text.
const HOSTILE: &str =
    r#"</textarea></pre>"'><img src=//far.test/x onerror=alert(1)><script>alert(2)</script>"#;

pub fn with_console(launch: &mut Launch) {
    launch.settings["public_url"] = SITE.into();
    with_webhooks(launch);
}

async fn world() -> World {
    World::with(with_console).await
}

async fn office() -> Office {
    Office::with(Kind::Microsoft, with_console).await
}

async fn gateway() -> Gateway {
    Gateway::in_office(office().await, McpServer::start(Style::Modern).await, json!({})).await
}

impl World {
    /// A one-time link for `who`, which is a role or else a person.
    pub async fn link(&self, who: &str) -> String {
        let (maker, wanted) = match who {
            "admin" | "auditor" => (&self.admin, json!({"role": who})),
            _ => (&self.service, json!({"person": who})),
        };
        text(&maker.post("/v1/sign-in-links", wanted).await.ok()["url"]).into()
    }

    pub async fn tab(&self, who: &str) -> Tab {
        let mut tab = Tab::new(&self.server);
        assert_eq!(tab.use_link(&self.link(who).await).await.status, 303);
        tab
    }

    async fn policy(&self) -> Value {
        self.admin.get("/v1/policy").await.ok()
    }

    /// All that has been recorded, but for reads. Every change leaves a record.
    async fn changes(&self) -> Vec<Value> {
        let mut records = self.records("").await;
        records.retain(|record| record["by"].is_object() && record["kind"] != "report_read");
        records
    }

    /// Once the trail has `count` records that match.
    async fn recorded(&self, filter: &str, count: usize) -> Vec<Value> {
        eventually(filter, async || Some(self.records(filter).await).filter(|all| all.len() >= count)).await
    }
}

/// A page's text, in place of its markup.
#[track_caller]
fn assert_reads(page: &str, parts: &[&str]) {
    assert_says(&words(page), parts);
}
