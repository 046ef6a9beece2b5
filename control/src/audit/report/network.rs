//! Reports which hosts sandboxes can reach, and where they can upload.

use lockkeeper_policy::{
    Egress, Mode, NetworkAfterRead, Otherwise, Policy, Rule, Rulebook, RulesByHost, address::ConnectBy,
};
use lockkeeper_store::OrgStore;
use serde::Serialize;
use utoipa::ToSchema;

use super::Listed;
use crate::{Reporter, Result};

const BY_PACKAGES: &str = "the network: the names of the packages that it asks for";

#[derive(Debug, Serialize, ToSchema)]
pub struct Network {
    pub mode: Mode,
    pub report_only: bool,
    /// By open mode, or by `report_only`.
    pub uploads_anywhere: bool,
    /// The allow rules that let a body or any bytes through.
    pub takes_uploads: Listed<Allowing>,
    /// The others, unless one of those has the same host and port. Their URLs and headers can still carry a little.
    pub download_only: Listed<Allowing>,
    /// The rules for package indexes. Only the choice and the timing of names leave by them.
    pub packages: Listed<Allowing>,
    /// The allow rules whose TLS is relayed unseen, so that another site behind the same name can be reached. Where
    /// uploads may go anywhere, the same holds for every host that no rule names.
    pub unopened: Listed<Allowing>,
    /// The allow rules under which a person can approve any other request to the host, one at a time.
    pub asking: Listed<Allowing>,
    /// Whether a person can allow a host that no rule names, for their own session.
    pub asks_about_hosts: bool,
    pub deny_rules: usize,
    /// How the parent proxy is asked to connect, if there is one. With `name`, the parent looks names up, so the address
    /// guard cannot refuse a name that leads to a private address.
    pub parent_proxy: Option<ConnectBy>,
    /// The mode of a session that holds private data.
    pub mode_when_private: Mode,
    /// Whether such a session is left only the rules for package indexes.
    pub only_packages_when_private: bool,
    /// Where MCP servers may be.
    pub mcp_mode: Mode,
    #[serde(skip)]
    reports_only_when_private: bool,
    #[serde(skip)]
    asks_about_hosts_when_private: bool,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct Allowing {
    pub rule: String,
    /// The named list that it stands in, if any.
    pub list: Option<String>,
}

/// Describes how data can leave by the network: first before a session holds private data, and then after. `None` means
/// that no data can leave.
pub(super) struct WaysOut(pub Option<String>, pub Option<String>);

impl Reporter {
    pub(super) async fn network(
        &self,
        rows: &mut OrgStore,
        policy: &Policy,
        parent_proxy: Option<ConnectBy>,
    ) -> Result<Network> {
        let Egress { mode, allow, deny, allow_lists, deny_lists, report_only, unlisted, .. } = &policy.egress;
        let mut read = async |own: &[Rule], names: &[String]| {
            let mut rules: Vec<_> = own.iter().map(|rule| (rule.clone(), None)).collect();
            for name in names {
                let listed = rows.list(name).await?.or_else(|| self.shared_lists.rules.get(name).cloned());
                rules.extend(listed.into_iter().flatten().map(|rule| (rule, Some(name.clone()))));
            }
            Result::Ok(rules)
        };
        let mut allowing = read(allow, allow_lists).await?;
        let denying = read(deny, deny_lists).await?;
        let denied = Rulebook::of_policy(&Egress {
            mode: Mode::Open,
            deny: denying.iter().map(|(rule, _)| rule.clone()).collect(),
            ..Egress::default()
        });
        allowing.retain(|(rule, _)| *mode != Mode::Off && !denied.denies_all_of(rule));
        let by_host = RulesByHost::new(allowing.iter().map(|(rule, _)| rule));
        let listed = |is_wanted: &dyn Fn(&Rule) -> bool| {
            let chosen = allowing.iter().filter(|(rule, _)| is_wanted(rule));
            chosen.map(|(rule, list)| Allowing { rule: rule.to_string(), list: list.clone() }).collect()
        };
        let when_private = policy.egress_when_private();
        let asks_about_hosts = *mode == Mode::Allowlist && !report_only && *unlisted == Otherwise::Ask;
        Ok(Network {
            asking: listed(&|rule| rule.otherwise == Otherwise::Ask),
            asks_about_hosts,
            asks_about_hosts_when_private: asks_about_hosts && when_private.is_none(),
            mode: *mode,
            report_only: *report_only,
            uploads_anywhere: is_open(*mode, *report_only),
            takes_uploads: listed(&takes_uploads),
            packages: listed(&|rule| rule.packages.is_some()),
            only_packages_when_private: policy.after_private_read.network == NetworkAfterRead::Packages,
            download_only: listed(&|rule| {
                rule.packages.is_none() && !by_host.adding_up_with(rule).any(takes_uploads)
            }),
            unopened: listed(&|rule| by_host.is_unopened(*mode, rule)),
            deny_rules: denying.len(),
            parent_proxy,
            mode_when_private: when_private.as_ref().map_or(*mode, |egress| egress.mode),
            mcp_mode: policy.mcp.egress.mode,
            reports_only_when_private: *report_only && when_private.is_none(),
        })
    }
}

impl Network {
    pub(super) fn ways_out(&self) -> WaysOut {
        let by_packages = || (self.packages.count > 0).then(|| BY_PACKAGES.to_owned());
        let way = |mode, report_only, asks| match (self.takes_uploads.count, self.download_only.count) {
            _ if is_open(mode, report_only) => Some("the network: any public host".to_owned()),
            _ if mode == Mode::Off => None,
            // Once a host is allowed, what is sent there needs no approval.
            _ if asks => {
                Some("the network: allowed hosts, and any public host that the person allows".to_owned())
            }
            (0, 0) => by_packages(),
            (0, _) => Some("the network: the URLs and headers of requests to allowed hosts".to_owned()),
            _ => Some("the network: allowed hosts that take uploads".to_owned()),
        };
        WaysOut(
            way(self.mode, self.report_only, self.asks_about_hosts),
            if self.only_packages_when_private {
                by_packages()
            } else {
                way(
                    self.mode_when_private,
                    self.reports_only_when_private,
                    self.asks_about_hosts_when_private,
                )
            },
        )
    }
}

fn is_open(mode: Mode, report_only: bool) -> bool {
    mode == Mode::Open || mode == Mode::Allowlist && report_only
}

/// Whether a rule lets a request body through. A rule that lists only GET still lets a GET have a body.
fn takes_uploads(rule: &Rule) -> bool {
    rule.packages.is_none() && (!rule.download_only || !rule.methods.is_empty() || !rule.push.is_empty())
}
