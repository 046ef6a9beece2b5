//! Checks that Lockkeeper can reach a host, as it would for a sandbox.

use anyhow::Result;
use bytes::Bytes;
use http::Request;
use lockkeeper_config::Settings;
use lockkeeper_dial::{Client, Retry};
use lockkeeper_policy::{
    Denial, Egress, Mode, Rule, Target, Traffic,
    address::{ConnectBy, ParentProxy, Requester, Use},
};
use tokio::time::{Duration, timeout};

use super::Check;
use crate::{
    cli::{bad_input, policy::Offline},
    data_dir::FIRST_ORG,
    descriptors::Descriptors,
    run::parent,
    wiring,
};

const NAME: &str = "way out";
const PATIENCE: Duration = Duration::from_secs(30);

pub(super) fn target_of(typed: &str) -> Result<Target> {
    let rule: Rule = typed.parse().map_err(bad_input)?;
    Ok(Target { host: rule.host.base().clone(), port: rule.port.unwrap_or(443) })
}

pub(super) fn check(settings: &Settings, connect_by: Option<ConnectBy>, target: &Target) -> Result<Check> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let parent = parent::of_caller(settings, connect_by)?;
    let through = parent
        .as_ref()
        .map(|parent| format!(", through {} by {}", parent.target, parent.connect_by))
        .unwrap_or_default();
    let is_by_address = parent.as_ref().is_some_and(|parent| parent.connect_by == ConnectBy::Address);
    let Some(denial) = runtime.block_on(failure(settings, parent, target))? else {
        return Ok(Check::ok(NAME, format!("{target} answered over TLS{through}")));
    };
    let mend = match denial.code() {
        "private_address" => {
            "If that address is meant, list the host under network.private_hosts in the settings."
        }
        _ if denial == Denial::UNKNOWN_ISSUER => {
            "If your network inspects TLS, list its root certificate under network.extra_ca_files in the settings."
        }
        "dns_failed" if is_by_address => "If only the proxy can look names up, add --connect-by name.",
        "parent_proxy_failed" => {
            "Check HTTPS_PROXY, or network.parent_proxy in the settings. For a proxy that takes only names, add --connect-by name."
        }
        "dns_failed" => {
            "Check /etc/resolv.conf, or name your name servers under network.dns_servers in the settings."
        }
        _ => {
            "Check that this machine is online, and that its firewall lets port 443 out. Behind a proxy, set HTTPS_PROXY."
        }
    };
    Ok(Check::failed(NAME, format!("{target}{through}: {denial}"), mend))
}

/// Returns the reason for which a request to `target` fails, if it does.
async fn failure(
    settings: &Settings,
    parent: Option<ParentProxy>,
    target: &Target,
) -> Result<Option<Denial>> {
    let open = Egress { mode: Mode::Open, ..Egress::default() };
    let allowed = match Offline::new(&open, settings, FIRST_ORG)?.decide(target, Traffic::Tunnel) {
        Ok(allowed) => allowed,
        Err(refused) => return Ok(Some(refused.denial)),
    };
    let (dialer, _) = wiring::dialer(settings, parent, Vec::new(), Descriptors::claim())?;
    let requester =
        Requester { org: FIRST_ORG.to_owned().into(), org_name: FIRST_ORG.into(), purpose: Use::Egress };
    let client = Client::new(dialer.for_org(requester).into());
    let request = Request::head(format!("https://{target}/")).body(Bytes::new())?;
    Ok(match timeout(PATIENCE, client.send(&allowed, request, Retry::Never)).await {
        Ok(Ok(_)) => None,
        Ok(Err(error)) => Some(error.denial),
        Err(_) => Some(Denial::UpstreamFailed("did not answer")),
    })
}
