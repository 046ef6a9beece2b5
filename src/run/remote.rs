//! Runs the command in a session on a running server. The session's policy, grants and records are on that server, and
//! the session's token stays outside the jail.

use std::{collections::BTreeMap, io, path::Path};

use anyhow::{Result, anyhow};
use lockkeeper_certs::Roots;
use lockkeeper_config::Diagnostic;
use lockkeeper_policy::{Rule, Target};
use lockkeeper_proxy::Forwarder;
use serde::Deserialize;
use url::Url;

use super::{StartingJail, env::SessionEnv, summary};
use crate::{
    cli::{read_file, shell_word},
    descriptors::Descriptors,
};

/// The fields that `run` needs from the reply to `POST /v1/sessions`.
#[derive(Deserialize)]
struct SessionReply {
    id: String,
    sandbox_token: String,
    env: BTreeMap<String, String>,
    #[serde(default)]
    files: BTreeMap<String, String>,
    ca_pem: String,
    ca_bundle: String,
}

pub struct RemoteSession {
    created: SessionReply,
    server: Target,
    has_tls: bool,
}

impl RemoteSession {
    pub fn read(file: &Path) -> Result<Self> {
        let read = |text: &str| {
            let created: SessionReply = serde_json::from_str(text).ok()?;
            let proxy = Url::parse(created.env.get("https_proxy")?).ok()?;
            let server = Target::parse(proxy.host_str()?, proxy.port_or_known_default()).ok()?;
            Some(Self { created, server, has_tls: proxy.scheme() == "https" })
        };
        let advice = "this is not a session; save what `lockkeeper session create --json` prints";
        read_file(file, |text| read(text).ok_or_else(|| Diagnostic::new(advice).into()))
    }

    pub async fn run(self, sandbox: StartingJail) -> Result<u8> {
        let Self {
            created: SessionReply { id, sandbox_token, env, files, ca_pem, ca_bundle },
            server,
            has_tls,
        } = self;
        let tls = has_tls.then(|| Roots::of_pem(&ca_bundle).client_config()).transpose()?;
        let forwarder =
            Forwarder::new(server.clone(), tls, &id, &sandbox_token, Descriptors::claim().connections);
        let began = forwarder.authenticate().await.map_err(|error| {
            let advice = format!(
                "\nIf the session is resting, resume it: lockkeeper session resume {}",
                shell_word(&id)
            );
            let advice = if error.kind() == io::ErrorKind::PermissionDenied { advice.as_str() } else { "" };
            anyhow!("cannot join the session at {server}: {error}{advice}")
        })?;
        let session_env = SessionEnv { env, files, ca_pem, ca_bundle };

        let status = sandbox.run(session_env, |sockets| forwarder.clone().serve(sockets)).await;

        let advice = |missing: summary::MissingRules| {
            let unlisted = summary::as_words("", missing.unlisted.into_iter().map(|(rule, _)| rule));
            let exempt = missing.inspected.iter().map(|target| Rule::uninspected(target, false));
            let lines = [
                unlisted.map(|rules| format!("An administrator can add to the allowlist: lockkeeper policy allow{rules}")),
                summary::as_words("", exempt).map(|rules| {
                    format!("Unless a rule or a secret needs the host inspected, an administrator can stop that: lockkeeper policy allow{rules}")
                }),
            ];
            lines.into_iter().flatten().collect()
        };
        summary::print(
            forwarder.refusals(began).await.ok(),
            advice,
            &format!("lockkeeper audit list --session {}", shell_word(&id)),
        );
        status
    }
}
