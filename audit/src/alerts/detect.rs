//! Detects suspicious activity in one organisation's records. It uses the records' own times, and has
//! no clock or store.

use std::{
    collections::{BTreeMap, HashMap},
    net::IpAddr,
    time::Duration,
};

use jiff::Timestamp;
use lockkeeper_policy::{
    Alert, AlertKind, AlertRules, Allowance, Evidence, Kind, Severity,
    address::{Reserved, classify},
};

use super::{save::summary_of_bursts, uploads::Uploads};
use crate::{Position, stored_record::StoredRecord};

const REFUSALS_WITHIN: Duration = Duration::from_secs(60);
/// A burst of refusals at this many hosts is severe. A client that retries names few hosts, while a client that scans,
/// or hides data in host names, names many.
const MANY_HOSTS: usize = Evidence::MOST_LISTED;
/// The codes that do not count towards a burst. They say that a session is busy, waiting or over, or that something is down, and
/// say nothing of what the session tried.
const NOT_ATTEMPTS: [&str; 10] = [
    "approval_pending",
    "package_elsewhere",
    "rate_limited",
    "budget_exhausted",
    "session_inactive",
    "audit_unavailable",
    "unavailable",
    "dns_failed",
    "upstream_failed",
    "time_limit",
];

const BY_POLICY: [&str; 4] = ["internet_off", "host_not_allowed", "host_denied", "port_not_allowed"];

pub(super) struct Detector {
    uploads: Uploads,
    refusals: HashMap<String, RefusalBurst>,
    /// The id and time of the latest alert for each subject. A burst that continues adds to that alert, even after the
    /// alert is acknowledged.
    last_alerts: HashMap<String, (String, Timestamp)>,
}

pub(super) struct Finding {
    /// Findings with the same subject are merged into one alert.
    pub subject: String,
    /// A `count` of 0 means no new occurrence: the alert holds only what a burst has added since it was last reported.
    pub alert: Alert,
}

struct RefusalBurst {
    began: Timestamp,
    count: u64,
    /// The first `MANY_HOSTS` hosts of the burst, each with its count of refusals.
    by_host: BTreeMap<String, u64>,
    /// Whether the burst includes refusals that are not counted by host.
    has_uncounted_hosts: bool,
    is_told: bool,
}

impl Finding {
    /// Makes a finding with the record as its evidence. `about` distinguishes the subject from others of the same kind.
    pub fn new(
        kind: AlertKind,
        severity: Severity,
        about: &str,
        summary: String,
        (position, record): (Position, &StoredRecord<'_>),
    ) -> Self {
        let evidence = Evidence {
            actors: Vec::from_iter(record.actor()),
            sessions: Vec::from_iter(record.session.map(|id| id.to_owned().into())),
            hosts: record.all_hosts().map(str::to_owned).collect(),
            records: vec![position.to_string()],
            ..Evidence::default()
        };
        let at = record.made_at();
        let id = String::new();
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
            later_notes: Vec::new(),
        };
        Self { subject: format!("{kind} {about}"), alert }
    }

    /// Adds the figures of one session's burst. `is_new` is true only for the burst's first finding. In later findings,
    /// `measured` and `by_host` hold only what has been added.
    pub fn with_burst(mut self, is_new: bool, measured: u64, by_host: Vec<(String, u64)>) -> Self {
        self.alert.count = is_new.into();
        let evidence = &mut self.alert.evidence;
        evidence.measured = Some(measured);
        if !by_host.is_empty() {
            evidence.hosts = by_host.iter().map(|(host, _)| host.clone()).collect();
        }
        evidence.by_host = by_host.into_iter().collect();
        self.alert.summary = summary_of_bursts(&self.alert);
        self
    }
}

impl Detector {
    /// Makes a detector. `baseline` is the text that [`Detector::baseline`] last returned.
    pub fn new(baseline: Option<&str>) -> Self {
        let baseline = baseline.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
        Self { uploads: Uploads::new(baseline), refusals: HashMap::new(), last_alerts: HashMap::new() }
    }

    pub fn baseline(&self) -> String {
        serde_json::to_string(&self.uploads.baseline).unwrap_or_default()
    }

    pub fn see(&mut self, rules: &AlertRules, position: Position, record: &StoredRecord<'_>) -> Vec<Finding> {
        let mut findings = self.uploads.see(rules, position, record);
        if record.code.is_some() || !record.echoed.is_empty() {
            findings.extend(on_its_own(position, record));
            findings.extend(self.count_refusal(rules, position, record));
        }
        findings
    }

    pub fn last_alert(&self, subject: &str) -> Option<&str> {
        self.last_alerts.get(subject).map(|(id, _)| id.as_str())
    }

    pub fn note_alert(&mut self, subject: String, alert: &Alert) {
        self.last_alerts.insert(subject, (alert.id.clone(), alert.last_at));
    }

    /// Drops expired windows and alert ids. Returns true if no upload or refusal window is left, so that only the
    /// baseline needs keeping.
    pub fn tidy(&mut self, now: Timestamp) -> bool {
        self.last_alerts.retain(|_, (_, at)| is_within(*at, Duration::from_secs(3600), now));
        self.refusals.retain(|_, refusals| is_within(refusals.began, REFUSALS_WITHIN, now));
        self.uploads.tidy(now) && self.refusals.is_empty()
    }

    fn count_refusal(
        &mut self,
        rules: &AlertRules,
        position: Position,
        record: &StoredRecord<'_>,
    ) -> Option<Finding> {
        // Refusals of any code can use up a session's budget of destinations, and a real attempt can then hide among
        // those that are not counted by host.
        let hides_hosts = record.has_uncounted_hosts() && record.code != Some("audit_unavailable");
        let is_attempt = record.is_refusal()
            && (hides_hosts || record.code.is_some_and(|code| !NOT_ATTEMPTS.contains(&code)));
        let session = record.session.filter(|_| is_attempt)?;
        let at = record.made_at();
        let fresh = || RefusalBurst {
            began: at,
            count: 0,
            by_host: BTreeMap::new(),
            has_uncounted_hosts: false,
            is_told: false,
        };
        let window = self.refusals.entry(session.to_owned()).or_insert_with(fresh);
        if !is_within(window.began, REFUSALS_WITHIN, at) {
            *window = fresh();
        }
        let count = record.count.unwrap_or(1);
        window.count = window.count.saturating_add(count);
        window.has_uncounted_hosts |= record.has_uncounted_hosts();
        let host = record
            .only_host()
            .filter(|host| window.by_host.len() < MANY_HOSTS || window.by_host.contains_key(*host));
        if let Some(host) = host {
            *window.by_host.entry(host.to_owned()).or_default() += count;
        }

        let threshold = rules.refusals.get().into();
        if window.count < threshold && !hides_hosts && !window.is_told {
            return None;
        }
        let is_wide = window.by_host.len() >= MANY_HOSTS || window.has_uncounted_hosts;
        let severity = if is_wide { Severity::High } else { Severity::Low };
        let mut finding = Finding::new(
            AlertKind::RefusalBurst,
            severity,
            &actor_of(record),
            String::new(),
            (position, record),
        );
        finding.alert.evidence.threshold = Some(threshold);
        if std::mem::replace(&mut window.is_told, true) {
            let by_host = record.only_host().map(|host| (host.to_owned(), count));
            Some(finding.with_burst(false, count, Vec::from_iter(by_host)))
        } else {
            Some(finding.with_burst(true, window.count, Vec::from_iter(window.by_host.clone())))
        }
    }
}

/// Returns the finding, if any, that a single record is enough to raise.
fn on_its_own(position: Position, record: &StoredRecord<'_>) -> Option<Finding> {
    let found = |kind, severity, about: &str, summary: &str| {
        let mut finding = Finding::new(kind, severity, about, summary.to_owned(), (position, record));
        // In a coalesced record of several hosts, only one refusal is sure to have named the host that matters.
        let is_sure = !record.has_uncounted_hosts() || record.code == Some(kind.as_str());
        finding.alert.count = record.count.filter(|_| is_sure).unwrap_or(1);
        finding
            .alert
            .evidence
            .by_host
            .extend(record.only_host().map(|host| (host.to_owned(), finding.alert.count)));
        Some(finding)
    };
    let host = record.host.unwrap_or_default();
    let connector = record.connector.unwrap_or_default();
    let tools = record.detail.as_ref().and_then(|detail| detail.tools.as_deref()).unwrap_or_default();
    // The policy is checked before the address guard, so an allowlist refuses a private address with
    // one of the policy's codes. If the refusal had another cause, such as size, the address may well
    // be one that the operator has excepted.
    let is_by_policy =
        record.has_uncounted_hosts() || record.code.is_some_and(|code| BY_POLICY.contains(&code));
    let written = record
        .all_hosts()
        .filter(|_| record.is_refusal() && !record.is(Kind::Call))
        .filter_map(|host| classify(host.parse::<IpAddr>().ok()?))
        .find(|range| is_by_policy || matches!(range, Reserved::LinkLocal | Reserved::Platform));
    match record.code {
        _ if record.is_interim() => None,
        code if code == Some(AlertKind::SecretEchoed.as_str()) || !record.echoed.is_empty() => found(
            AlertKind::SecretEchoed,
            Severity::High,
            host,
            &format!("{host} sent a credential back, which was masked"),
        ),
        Some("foreign_credential") => found(
            AlertKind::ForeignCredential,
            Severity::High,
            &actor_of(record),
            "a sandbox sent a credential that is not its session's to a secret's host, and was stopped",
        ),
        Some("missing_packages") => found(
            AlertKind::MissingPackages,
            Severity::High,
            &actor_of(record),
            "a session has asked for 100 packages that do not exist, whose names could spell out data",
        ),
        Some("tool_changed") if record.is(Kind::ToolChanged) => found(
            AlertKind::ToolChanged,
            Severity::High,
            connector,
            &format!("the MCP server {connector} has changed reviewed tools: {tools:.200}"),
        ),
        Some("issuer_changed") if record.is(Kind::IssuerChanged) => found(
            AlertKind::IssuerChanged,
            Severity::High,
            connector,
            &format!("the MCP server {connector} names another authorization server"),
        ),
        Some("budget_exhausted" | "quota_reached") => {
            match record.limit.and_then(|limit| limit.parse::<Allowance>().ok()) {
                Some(quota) => found(
                    AlertKind::BudgetExhausted,
                    Severity::High,
                    quota.as_str(),
                    &format!("the organisation has used up its quota {quota}"),
                ),
                None => found(
                    AlertKind::BudgetExhausted,
                    Severity::Medium,
                    &actor_of(record),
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
                &actor_of(record),
                "an attempt on a private address was refused",
            )
        }
        _ => None,
    }
}

pub(super) fn actor_of(record: &StoredRecord<'_>) -> String {
    record.name(lockkeeper_store::Dimension::Actor)
}

/// Whether `at` is less than `length` from `began`. Both directions count, so that a clock which is set
/// back holds no window open.
pub(super) fn is_within(began: Timestamp, length: Duration, at: Timestamp) -> bool {
    at.duration_since(began).unsigned_abs() < length
}

#[cfg(test)]
mod tests;
