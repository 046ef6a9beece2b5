//! `policy check`: the proxy's own decision, for one URL.

use std::{path::Path, process::ExitCode};

use anyhow::Result;
use http::{HeaderMap, Method, Uri};
use lockkeeper_config::Settings;
use lockkeeper_policy::{
    Allowed, Ask, Denial, Egress, Host, Lists, Refused, Request, Rulebook, Target,
    address::{AddressGuard, Requester, Use},
    decide,
};
use serde_json::json;

use crate::{
    cli::{
        Context, bad_input, given,
        output::{say, say_json},
        read_settings,
    },
    data_dir::FIRST_ORG,
};

/// As much of the proxy's decision as needs no look-up.
pub struct Offline {
    rulebook: Rulebook,
    lists: Lists,
    guard: AddressGuard,
    requester: Requester,
}

impl Offline {
    pub fn new(egress: &Egress, settings: &Settings, org: &str) -> Result<Self> {
        Ok(Self {
            rulebook: Rulebook::of_policy(egress),
            lists: super::lists_for(egress, settings)?,
            guard: settings.address_guard(),
            requester: Requester { org: org.to_owned().into(), org_name: org.into(), purpose: Use::Egress },
        })
    }

    pub fn decide(&self, target: &Target, ask: Ask<'_>) -> Result<Allowed, Refused> {
        let Self { rulebook, lists, guard, requester } = self;
        let allowed = decide(rulebook, &[], lists, target, ask)?;
        let address = || target.host.ip().map(|ip| guard.check_address(requester, target, ip)).transpose();
        guard.check_name(requester, target).and_then(|()| address()).map_err(Denial::PrivateAddress)?;
        Ok(allowed)
    }
}

pub fn check(context: &Context, file: &Path, url: &str, method: &str) -> Result<ExitCode> {
    let policy = super::read(file)?.policy;
    let method =
        method.to_ascii_uppercase().parse().map_err(|_| bad_input(format!("{method:?} is not a method")))?;
    let (target, request) = read_url(url, &method).map_err(|why| bad_input(format!("{url}: {why}")))?;

    let settings = read_settings(context.config.as_deref())?;
    let offline = Offline::new(&policy.egress, &settings, context.org.as_deref().unwrap_or(FIRST_ORG))?;
    let verdict = offline.decide(&target, request.as_ref().map_or(Ask::Tunnel, Ask::Request));

    if context.json { say_json(&as_json(&verdict)) } else { say(in_words(&verdict)) }?;
    Ok(if verdict.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// A bare name means https, and `host:port` a tunnel.
fn read_url(url: &str, method: &Method) -> Result<(Target, Option<Request>)> {
    let (scheme, rest) = url.split_once("://").map_or((None, url), |(scheme, rest)| (Some(scheme), rest));
    let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    // A client turns an international name into ASCII before the proxy sees it.
    let authority = match authority.split_once(':') {
        _ if authority.is_ascii() => authority.to_owned(),
        Some((host, port)) => format!("{}:{port}", Host::parse_typed(host)?),
        None => Host::parse_typed(authority)?.to_string(),
    };
    let is_web =
        |scheme: &str| ["http", "https", "ws", "wss"].iter().any(|web| scheme.eq_ignore_ascii_case(web));
    match (scheme, Target::parse(&authority, None)) {
        (None, Ok(target)) if path.is_empty() => return Ok((target, None)),
        (Some(scheme), target) if !is_web(scheme) => return Ok((target?, None)),
        _ => {}
    }
    let uri: Uri =
        format!("{}://{authority}{path}", scheme.unwrap_or("https").to_ascii_lowercase()).parse()?;
    let request = (method != Method::CONNECT).then(|| Request::new(method, &uri, &HeaderMap::new()));
    Ok((Target::of_url(&uri)?.0, request))
}

fn in_words(verdict: &Result<Allowed, Refused>) -> String {
    let why = |Refused { denial, rule, near_miss }: &Refused| {
        let line = |label, text: &Option<_>| {
            text.as_ref().map(|text| format!("\n  {label}: {text}")).unwrap_or_default()
        };
        format!("({}): {denial}{}{}", denial.code(), line("rule", rule), line("near miss", near_miss))
    };
    match verdict {
        Err(refused) => format!("refused {}", why(refused)),
        Ok(allowed) => match allowed.waived() {
            Some(waived) => format!("allowed only by report_only, and recorded {}", why(waived)),
            None if allowed.must_inspect() => {
                format!("allowed, looking inside TLS\n  rule: {}", allowed.rule())
            }
            None => format!("allowed\n  rule: {}", allowed.rule()),
        },
    }
}

fn as_json(verdict: &Result<Allowed, Refused>) -> serde_json::Value {
    let (allowed, refused) = (verdict.as_ref().ok(), verdict.as_ref().map_or_else(Some, Allowed::waived));
    given(json!({
        "decision": if allowed.is_some() { "allow" } else { "deny" },
        "rule": allowed.map(Allowed::rule).or(refused.and_then(|refused| refused.rule.as_deref())),
        "inspect": allowed.map(Allowed::must_inspect),
        "code": refused.map(|refused| refused.denial.code()),
        "reason": refused.map(|refused| refused.denial.to_string()),
        "near_miss": refused.and_then(|refused| refused.near_miss.as_deref()),
    }))
}
