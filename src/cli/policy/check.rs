//! `policy check`: the proxy's own decision, for one URL.

use std::{path::Path, process::ExitCode};

use anyhow::Result;
use lockkeeper_config::{Settings, TypedUrl};
use lockkeeper_control::Judgement;
use lockkeeper_policy::{
    Allowed, Ask, Denial, Egress, Lists, Refused, Rulebook, Target,
    address::{AddressGuard, Requester, Use},
    decide,
};

use crate::{
    cli::{
        Context, bad_input,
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
        guard.check_unresolved(requester, target).map_err(Denial::PrivateAddress)?;
        Ok(allowed)
    }
}

pub fn check(context: &Context, file: &Path, url: &str, method: &str) -> Result<ExitCode> {
    let policy = super::read(file)?.policy;
    let url = TypedUrl::read(url, method).map_err(|why| bad_input(format!("{url}: {why}")))?;

    let settings = read_settings(context.config.as_deref())?;
    let offline = Offline::new(&policy.egress, &settings, context.org.as_deref().unwrap_or(FIRST_ORG))?;
    let verdict = offline.decide(&url.target, url.ask());

    if context.json {
        say_json(&serde_json::to_value(Judgement::from(&verdict))?)
    } else {
        say(in_words(&verdict))
    }?;
    Ok(if verdict.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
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
