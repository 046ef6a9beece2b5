//! What looks wrong in one organisation's records. It goes by their times, and has no clock or store.

use std::{collections::HashMap, net::IpAddr, time::Duration};

use jiff::Timestamp;
use lockkeeper_policy::{
    Alert, AlertKind, AlertRules, Allowance, Evidence, Kind, Severity,
    address::{Reserved, classify},
};

use super::uploads::Uploads;
use crate::{Position, line::Line};

const REFUSALS_WITHIN: Duration = Duration::from_secs(60);
/// A client that retries names few hosts. One that scans, or hides data in names, names many.
const MANY_HOSTS: usize = Evidence::MOST_LISTED;
/// These say that a session is busy or over, or that something is down, and not what it has tried.
const NOT_ATTEMPTS: [&str; 8] = [
    "rate_limited",
    "budget_exhausted",
    "session_inactive",
    "audit_unavailable",
    "unavailable",
    "dns_failed",
    "upstream_failed",
    "time_limit",
];

pub(super) struct Detector {
    uploads: Uploads,
    refusals: HashMap<String, Refusals>,
}

pub(super) struct Finding {
    /// Findings with one subject are one alert.
    pub subject: String,
    pub alert: Alert,
}

struct Refusals {
    began: Timestamp,
    count: u64,
    hosts: Vec<String>,
    told: Option<Severity>,
}

impl Finding {
    /// With the record as its evidence. `about` tells it from others of its kind.
    pub fn new(
        kind: AlertKind,
        severity: Severity,
        about: &str,
        summary: String,
        (position, line): (Position, &Line<'_>),
    ) -> Self {
        let evidence = Evidence {
            actors: Vec::from_iter(line.actor()),
            sessions: Vec::from_iter(line.session.map(|id| id.to_owned().into())),
            hosts: line.all_hosts().map(str::to_owned).collect(),
            records: vec![position.to_string()],
            ..Evidence::default()
        };
        let (at, id) = (line.made_at(), String::new());
        let alert = Alert {
            id,
            kind,
            severity,
            summary,
            count: 1,
            first_at: at,
            last_at: at,
            evidence,
            acknowledged: None,
        };
        Self { subject: format!("{kind} {about}"), alert }
    }
}

impl Detector {
    /// `baseline` is what [`Detector::baseline`] last gave.
    pub fn new(baseline: Option<&str>) -> Self {
        let baseline = baseline.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
        Self { uploads: Uploads::new(baseline), refusals: HashMap::new() }
    }

    pub fn baseline(&self) -> String {
        serde_json::to_string(&self.uploads.baseline).unwrap_or_default()
    }

    pub fn see(&mut self, rules: &AlertRules, position: Position, line: &Line<'_>) -> Vec<Finding> {
        let mut findings = self.uploads.see(rules, position, line);
        if line.code.is_some() || !line.echoed.is_empty() {
            findings.extend(on_its_own(position, line));
            findings.extend(self.count_refusal(rules, position, line));
        }
        findings
    }

    /// True if nothing is left but the baseline.
    pub fn tidy(&mut self, now: Timestamp) -> bool {
        self.refusals.retain(|_, refusals| is_within(refusals.began, REFUSALS_WITHIN, now));
        self.uploads.tidy(now) && self.refusals.is_empty()
    }

    fn count_refusal(&mut self, rules: &AlertRules, position: Position, line: &Line<'_>) -> Option<Finding> {
        let is_attempt = line.is_refusal() && line.code.is_some_and(|code| !NOT_ATTEMPTS.contains(&code));
        let (session, at) = (line.session.filter(|_| is_attempt)?, line.made_at());
        let fresh = || Refusals { began: at, count: 0, hosts: Vec::new(), told: None };
        let window = self.refusals.entry(session.to_owned()).or_insert_with(fresh);
        if !is_within(window.began, REFUSALS_WITHIN, at) {
            *window = fresh();
        }
        window.count = window.count.saturating_add(line.count.unwrap_or(1));
        Evidence::add(&mut window.hosts, line.all_hosts().map(str::to_owned));

        let (threshold, is_wide) = (rules.refusals.get().into(), window.hosts.len() >= MANY_HOSTS);
        let severity = if is_wide { Severity::High } else { Severity::Low };
        if window.count < threshold || window.told.replace(severity) == Some(severity) {
            return None;
        }
        let summary = format!(
            "a session was refused {} times within a minute, at {} hosts",
            window.count,
            if is_wide { "many" } else { "few" }
        );
        let mut finding =
            Finding::new(AlertKind::RefusalBurst, severity, &actor_of(line), summary, (position, line));
        let evidence = &mut finding.alert.evidence;
        (evidence.hosts, evidence.measured, evidence.threshold) =
            (window.hosts.clone(), Some(window.count), Some(threshold));
        Some(finding)
    }
}

/// What one record is enough for.
fn on_its_own(position: Position, line: &Line<'_>) -> Option<Finding> {
    let found = |kind, severity, about: &str, summary: &str| {
        let mut finding = Finding::new(kind, severity, about, summary.to_owned(), (position, line));
        finding.alert.count = line.count.unwrap_or(1);
        Some(finding)
    };
    let (host, connector) = (line.host.unwrap_or_default(), line.connector.unwrap_or_default());
    let tools = line.detail.as_ref().and_then(|detail| detail.tools.as_deref()).unwrap_or_default();
    // The policy comes before the guard, so under an allowlist such an address is refused with another code.
    let written = line
        .all_hosts()
        .filter(|_| line.is_refusal())
        .find_map(|host| classify(host.parse::<IpAddr>().ok()?));
    match line.code {
        _ if line.is(Kind::RequestOpened) || line.is(Kind::TunnelOpened) || line.is(Kind::Uploading) => None,
        code if code == Some(AlertKind::SecretEchoed.as_str()) || !line.echoed.is_empty() => found(
            AlertKind::SecretEchoed,
            Severity::High,
            host,
            &format!("{host} sent a credential back, which was masked"),
        ),
        Some("foreign_credential") => found(
            AlertKind::ForeignCredential,
            Severity::High,
            &actor_of(line),
            "a sandbox sent a credential that is not its session's to a secret's host, and was stopped",
        ),
        Some("tool_changed") if line.is(Kind::ToolChanged) => found(
            AlertKind::ToolChanged,
            Severity::High,
            connector,
            &format!("the MCP server {connector} has changed reviewed tools: {tools:.200}"),
        ),
        Some("issuer_changed") if line.is(Kind::IssuerChanged) => found(
            AlertKind::IssuerChanged,
            Severity::High,
            connector,
            &format!("the MCP server {connector} names another authorization server"),
        ),
        Some("budget_exhausted" | "quota_reached") => {
            match line.limit.and_then(|limit| limit.parse::<Allowance>().ok()) {
                Some(quota) => found(
                    AlertKind::BudgetExhausted,
                    Severity::High,
                    quota.as_str(),
                    &format!("the organisation has used up its quota {quota}"),
                ),
                None => found(
                    AlertKind::BudgetExhausted,
                    Severity::Medium,
                    &actor_of(line),
                    "a session has reached a budget or a quota",
                ),
            }
        }
        code if code == Some("private_address") || written.is_some() => {
            let is_sure = code == Some("private_address")
                || matches!(written, Some(Reserved::LinkLocal | Reserved::Platform));
            let severity = if is_sure { Severity::High } else { Severity::Medium };
            found(
                AlertKind::PrivateAddress,
                severity,
                &actor_of(line),
                "an attempt on a private address was refused",
            )
        }
        _ => None,
    }
}

pub(super) fn actor_of(line: &Line<'_>) -> String {
    line.name(lockkeeper_store::Dimension::Actor)
}

/// In either direction, so that a clock which is set back holds no window open.
pub(super) fn is_within(began: Timestamp, length: Duration, at: Timestamp) -> bool {
    at.duration_since(began).unsigned_abs() < length
}

#[cfg(test)]
mod tests;
