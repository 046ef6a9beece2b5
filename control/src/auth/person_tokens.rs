//! Issues person tokens, and lets people read and answer their approvals.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use lockkeeper_broker::{Approval, Broker, CallView, Choice};
use lockkeeper_policy::{Author, HostAccess, HumanDuration, Kind, check_text};
use lockkeeper_store::{ChangeKind, Store, Token};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::caller::PERSON_TOKEN;
use crate::{Changes, Error, Issuer, Page, Paging, Person, RequestInput, Result, Service, now, record};

const USUAL_LIFE: HumanDuration = HumanDuration::seconds(15 * 60);
const LONGEST_LIFE: HumanDuration = HumanDuration::seconds(3600);

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewPersonToken {
    /// The id that their sessions have as `actor.id`.
    pub person: String,
    /// 15 minutes if omitted, and at most an hour.
    pub expires_in: Option<HumanDuration>,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct CreatedPersonToken {
    /// Shown only here. It is for the person's own pages, and never for a worker or a model.
    #[schema(value_type = String)]
    pub token: Token,
    #[schema(value_type = String, format = DateTime)]
    pub expires_at: Timestamp,
}

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Answer {
    pub decision: Choice,
    /// Of the card that the person read.
    pub digest: String,
    /// Only for approving a card about a host. `downloads` if omitted.
    pub access: Option<HostAccess>,
}

impl RequestInput for NewPersonToken {}
impl RequestInput for Answer {}

/// Issues people's tokens, and takes their answers to approvals.
pub struct People {
    pub(crate) store: Arc<Store>,
    pub(crate) broker: Arc<Broker>,
    pub(crate) issuer: Option<Arc<Issuer>>,
    pub(crate) changes: Arc<Changes>,
}

impl People {
    /// Creates a token for a person. A suspended organisation may do this too, so that its people can still reject
    /// calls and remove connections.
    pub async fn create_person_token(
        &self,
        service: &Service,
        new: NewPersonToken,
    ) -> Result<CreatedPersonToken> {
        check_text(&new.person, 256).map_err(|invalid| Error::in_field("person", invalid))?;
        let by @ Author::Key { id: voucher, .. } = &service.0.author else {
            return Err(Error::Forbidden("a service key"));
        };
        let token = Token::generate(PERSON_TOKEN);
        let expires_at = now() + life(new.expires_in)?;
        let mut change = self.store.change(&service.0.org).await?;
        change.key(voucher.as_str()).await?.ok_or(Error::Unauthenticated)?;
        change.insert_person_token(&token.hash(), &new.person, voucher, expires_at).await?;
        let detail = [("person", new.person), ("expires_at", expires_at.to_string())];
        self.changes
            .commit(change, ChangeKind::Key, record(Kind::PersonTokenCreated, by).with_detail(detail))
            .await?;
        Ok(CreatedPersonToken { token, expires_at })
    }

    /// Lists a person's approvals. Each comes with its whole card, so a page holds at most 100.
    pub async fn approvals(&self, person: &Person, paging: &Paging) -> Result<Page<Approval>> {
        let paging = Paging { limit: Some(paging.limit()?.min(100) as u32), cursor: paging.cursor.clone() };
        paging.page_of_numbered(
            self.broker
                .approvals
                .approvals(&person.0, paging.after_number()?, paging.rows_to_read()?)
                .await?,
        )
    }

    /// Whether the person may approve a call. The operator can require single sign-on for that. Anyone who can read a
    /// card can reject its call.
    pub fn may_approve(&self, person: &Person) -> bool {
        let is_required = self.issuer.as_ref().is_some_and(|issuer| issuer.settings.required_for_approvals);
        !is_required || person.0.author.voucher().issuer.is_some()
    }

    pub async fn answer(&self, person: &Person, id: &str, answer: &Answer) -> Result<CallView> {
        if answer.decision == Choice::Approve && !self.may_approve(person) {
            return Err(Error::Forbidden(
                "the person's own single sign-on, as the operator requires for approvals",
            ));
        }
        Ok(self
            .broker
            .approvals
            .answer(&person.0, id, answer.decision, answer.access, &answer.digest)
            .await?)
    }
}

/// Returns the lifetime of a person token or a login link: `expires_in`, or else the default.
pub(crate) fn life(expires_in: Option<HumanDuration>) -> Result<Duration> {
    let life = Some(expires_in.unwrap_or(USUAL_LIFE)).filter(|life| *life <= LONGEST_LIFE);
    life.map(HumanDuration::duration)
        .ok_or_else(|| Error::in_field("expires_in", format!("write at most {LONGEST_LIFE}")))
}
