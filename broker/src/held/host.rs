//! Asks a person about a host that no rule names, and adds their answer to the session.

use std::sync::Arc;

use lockkeeper_policy::{Author, CallCode, HostAnswer, Kind, Record, SessionSpec, Target};
use lockkeeper_state::{Session, approvals::Question};
use lockkeeper_store::{CallRow, Change, ChangeKind, HeldFacts, StoreError};
use serde_json::{json, value::to_raw_value};

use super::{
    HeldTraffic,
    ask::{Draft, Earlier},
    fingerprint,
    request_card::{credentials_in_words, warn_of_place},
};
use crate::{
    CallView, Card,
    approvals::frozen::Work,
    calls::record::record,
    failure::{CallFailure, Result},
};

const CAN_CARRY: &str = "The sandbox chose this name, and has not said what it wants there. Even a download can carry \
    a little data out, in its URL and headers.";

impl HeldTraffic {
    pub(super) async fn ask_host(self, session: Arc<Session>, target: Target) -> Result<Question> {
        let about = HostAnswer::new(&target, None);
        let fingerprint = fingerprint::of(&self.call_store.keyring, &session, &json!(["host", about]))?;
        let _turn = session.asking.lock().await;
        if let Earlier::Standing(id) = self.earlier(&session, &fingerprint).await? {
            return Ok(self.standing(&id));
        } else if session.spec().host_answers.len() >= HostAnswer::MOST {
            let advice = format!(
                "the person has been asked about {} hosts in this session, and is asked about no more; an \
                 administrator can add rules",
                HostAnswer::MOST
            );
            return Err(CallFailure::new(CallCode::TooManyApprovals, advice));
        }
        let facts = HeldFacts {
            host: about.host.clone(),
            port: target.port,
            method: None,
            path: None,
            content: None,
        };
        let card = card(&session, &target, &about);
        let draft = Draft { card, work: Work::Host(about), facts, rule: Some("unlisted: ask".into()) };
        self.ask(&session, &fingerprint, draft).await
    }

    /// Adds the person's `answer` to the session, in place of any earlier one, and ends the card.
    pub(crate) async fn answer_host(
        &self,
        mut change: Change,
        mut row: CallRow,
        answer: HostAnswer,
        by: &Author,
    ) -> Result<CallView> {
        let calls = &self.call_store;
        let session =
            change.session(row.session.as_str()).await?.filter(|session| session.ended_at.is_none());
        let mut session = session.ok_or_else(CallFailure::session_ended)?;
        let add_to = |spec: &mut SessionSpec| {
            spec.host_answers.retain(|other| (&other.host, other.port) != (&answer.host, answer.port));
            spec.host_answers.push(answer.clone());
        };
        add_to(&mut session.spec);
        change.update_session(&session).await?;

        let result = match answer.access {
            Some(access) => Ok(to_raw_value(&json!({"access": access})).map_err(StoreError::from)?),
            None => Err(CallFailure::rejected()),
        };
        row.progress.facts.approved_by = answer.access.map(|_| by.clone());
        let row = calls.put_ending(&mut change, row, &result).await?;
        let kind = if result.is_ok() { Kind::HostAllowed } else { Kind::Call };
        let record = Record { by: Some(by), ..record(kind, &row, &session.spec, result.as_ref().err()) };
        let record = record.with_detail(answer.access.map(|access| ("access", access.to_string())));
        calls.trail.publish(change.commit(ChangeKind::Session(session.id.clone()), record).await?);
        calls.replica.change_standalone(add_to);
        calls.replica.apply_changes().await?;
        Ok(calls.view_of(&row, Some(result)))
    }
}

fn card(session: &Session, target: &Target, about: &HostAnswer) -> Card {
    let place = about.port.map_or_else(|| target.host.to_string(), |_| target.to_string());
    let policy = session.effective_policy();
    let secrets = policy.secrets_for(target).map(|secret| format!("secret:{}", secret.name));
    let connectors =
        policy.oauth_connectors_for(target).map(|connector| format!("connector:{}", connector.name));
    let card = Card::new(&format!("Reach {place}"))
        .text("Host", &target.host.to_string())
        .text("Port", &about.port.map_or_else(|| "80 and 443".into(), |port| port.to_string()))
        .text("Credential to be added", &credentials_in_words(&Vec::from_iter(secrets.chain(connectors))))
        .warn_if(true, CAN_CARRY);
    warn_of_place(card, session, target)
}
