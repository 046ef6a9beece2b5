//! Implements `policy check`, which gives the proxy's own decision for one URL.

use std::{path::Path, process::ExitCode};

use anyhow::Result;
use http::Method;
use lockkeeper_config::{ReadPolicy, Settings};
use lockkeeper_control::{Judgement, Outlook, Question};
use lockkeeper_policy::{
    Allowed, Decision, Denial, Egress, Lists, Refused, Role, Rulebook, Target, Traffic,
    address::{AddressGuard, Requester, Use},
    decide_without_session,
};
use serde_json::{Value, json};

use crate::{
    cli::{
        Context, bad_input, given,
        output::{cell, printable, say, say_json},
        read_settings,
    },
    data_dir::FIRST_ORG,
};

/// Makes as much of the proxy's decision as needs no DNS look-up.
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

    pub fn decide(&self, target: &Target, traffic: Traffic<'_>) -> Result<Allowed, Refused> {
        let Self { rulebook, lists, guard, requester } = self;
        let verdict = decide_without_session(rulebook, lists, target, traffic);
        if Outlook::of(&verdict) != Outlook::Deny {
            guard.check_unresolved(requester, target).map_err(Denial::PrivateAddress)?;
        }
        verdict
    }
}

pub fn check(context: &Context, file: Option<&Path>, question: &Question) -> Result<ExitCode> {
    let Question { url, method, push, graphql } = question;
    if let Some(file) = file.filter(|file| !file.exists() && *file != Path::new("-")) {
        let usage = "write `policy check [FILE] URL [--method M]`";
        return Err(bad_input(format!("there is no file {}; {usage}", file.display())));
    }
    let policy = file.map(super::read).transpose()?;
    let typed = question.read().map_err(|why| bad_input(format!("{url}: {why}")))?;
    let judgement = if let Some(ReadPolicy { policy, .. }) = policy {
        let settings = read_settings(context.config.as_deref())?;
        let offline = Offline::new(&policy.egress, &settings, context.org.as_deref().unwrap_or(FIRST_ORG))?;
        serde_json::to_value(Judgement::from(&offline.decide(&typed.target, typed.ask())))?
    } else if Path::new(url).is_file() {
        return Err(bad_input(format!("{url} is a file; write the URL to check after it")));
    } else {
        let question = given(json!({"url": url, "method": method, "push": push, "graphql": graphql}));
        let ask =
            || context.as_member(Role::Admin)?.send(Method::POST, &["policy", "check"], Some(&question));
        // To a script, an exit status of 1 would say that the URL is refused.
        ask().map_err(|error| bad_input(format!("{error:#}")))?
    };

    let is_allowed = cell(&judgement, "/decision") == Decision::Allow.as_str();
    if context.json { say_json(&judgement) } else { say(in_words(&judgement, is_allowed)) }?;
    Ok(if is_allowed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn in_words(judgement: &Value, is_allowed: bool) -> String {
    let text = |name| judgement.get(name).and_then(Value::as_str).map(printable);
    let why = text("code").zip(text("reason")).map(|(code, reason)| format!("({code}): {reason}"));
    let verdict = match why {
        _ if cell(judgement, "/decision") == "ask" => {
            let cause = text("reason").unwrap_or_default();
            format!(
                "asks the session's person; an agent is refused\n  why: {}",
                cause.split(';').next().unwrap_or_default()
            )
        }
        _ if cell(judgement, "/decision") == "depends" => {
            "depends on the body; give it with --push REF or --graphql DOCUMENT".into()
        }
        Some(why) if is_allowed => format!("allowed only by report_only, and recorded {why}"),
        Some(why) => format!("refused {why}"),
        None if judgement.get("inspect") == Some(&true.into()) => "allowed, looking inside TLS".into(),
        None => "allowed".into(),
    };
    let line = |label, name| text(name).map(|text| format!("\n  {label}: {text}")).unwrap_or_default();
    verdict + &line("only if", "only_if") + &line("rule", "rule") + &line("near miss", "near_miss")
}
