//! Binds source addresses to sessions. Only the operator can vouch for an address.

use std::net::IpAddr;

use jiff::Timestamp;
use lockkeeper_policy::{Author, HumanDuration, Kind, OrgId, Record, SessionId, SessionState};
use lockkeeper_store::{AddressRow, Change, ChangeKind};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Error, Operator, Page, Paging, RequestInput, Result, Sessions, now, record};

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewAddress {
    pub session: String,
    /// If omitted, it lasts until the session rests or ends.
    pub expires_in: Option<HumanDuration>,
}

impl RequestInput for NewAddress {}

#[derive(Debug, Serialize, ToSchema)]
pub struct AddressView {
    #[schema(value_type = String)]
    pub ip: IpAddr,
    pub org: OrgId,
    pub session: SessionId,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub expires_at: Option<Timestamp>,
}

impl Sessions {
    /// Binds `ip` to a session. A session has at most one address of each family, so this releases any other address
    /// that the session has in that family.
    pub async fn bind_address(&self, _: &Operator, ip: IpAddr, new: NewAddress) -> Result<AddressView> {
        let org = self.store.find_session(&new.session).await?.ok_or(Error::NotFound("session"))?.org;
        let (mut change, session) = self.begin_on_session(&org, &new.session).await?;
        if session.state != SessionState::Active {
            return Err(Error::SessionInactive("not active; resume it, or open a new one"));
        }
        let expires_at = new.expires_in.map(|span| now() + span.duration());
        let row = AddressRow { ip: ip.to_canonical(), org, session: session.id.clone(), expires_at };

        let last = change.holder_of(row.ip).await?.filter(|last| last.session != row.session);
        let mut own = change.addresses_of(&row.session).await?;
        own.retain(|old| old.ip != row.ip && old.ip.is_ipv4() == row.ip.is_ipv4());
        let mut to_release = Vec::from_iter(last.into_iter().chain(own));
        // In order, so that two sessions which swap their addresses cannot deadlock.
        to_release.sort_by_key(|old| old.ip);
        for old in &to_release {
            let cause = if old.ip == row.ip { "given to another session" } else { "moved" };
            release(&mut change, old, &Author::Operator, cause).await?;
        }
        change.bind_address(&row).await?;
        let detail = [("address", row.ip.to_string())]
            .into_iter()
            .chain(expires_at.map(|at| ("expires_at", at.to_string())));
        let record = record(Kind::AddressBound, &Author::Operator).of_session(&session.id, &session.spec);
        self.changes
            .commit(change, ChangeKind::Addresses(session.id.clone()), record.with_detail(detail))
            .await?;
        // A replica that is behind may still attribute the address to the session that held it before.
        self.replica.wait_for_replicas(&row.org).await;
        Ok(row.into())
    }

    pub async fn address(&self, _: &Operator, ip: IpAddr) -> Result<AddressView> {
        self.store
            .find_address(ip.to_canonical())
            .await?
            .map(AddressView::from)
            .ok_or(Error::NotFound("bound address"))
    }

    pub async fn addresses(&self, _: &Operator, paging: &Paging) -> Result<Page<AddressView>> {
        let all = self.store.addresses().await?.into_iter().map(AddressView::from).collect();
        paging.page_of_all(all, |address| address.ip.to_string())
    }

    pub async fn release_address(&self, _: &Operator, ip: IpAddr) -> Result<()> {
        self.release_if(ip.to_canonical(), &Author::Operator, "released", |_| true).await
    }

    /// Releases `ip` if `applies` returns true for its binding. The binding is checked while nothing else can change it.
    pub(crate) async fn release_if(
        &self,
        ip: IpAddr,
        by: &Author,
        cause: &str,
        applies: impl Fn(&AddressRow) -> bool,
    ) -> Result<()> {
        let seen = self.store.find_address(ip).await?.ok_or(Error::NotFound("bound address"))?;
        let (mut change, _) = self.begin_on_session(&seen.org, seen.session.as_str()).await?;
        let row = change.holder_of(ip).await?.filter(|row| row.session == seen.session && applies(row));
        let row = row.ok_or(Error::NotFound("bound address"))?;
        change.release_address(&row).await?;
        self.changes
            .commit(change, ChangeKind::Addresses(row.session.clone()), released(&row, by, cause))
            .await
    }
}

/// Releases an address as part of a larger change. The session that holds it may belong to another organisation.
pub(crate) async fn release(change: &mut Change, row: &AddressRow, by: &Author, cause: &str) -> Result<()> {
    if change.release_address(row).await? {
        change.also(&row.org, ChangeKind::Addresses(row.session.clone()), released(row, by, cause));
    }
    Ok(())
}

fn released<'a>(row: &'a AddressRow, by: &'a Author, cause: &str) -> Record<'a> {
    let record = Record { session: Some(&row.session), ..record(Kind::AddressReleased, by) };
    record.with_detail([("address", row.ip.to_string()), ("cause", cause.to_owned())])
}

impl From<AddressRow> for AddressView {
    fn from(AddressRow { ip, org, session, expires_at }: AddressRow) -> Self {
        Self { ip, org, session, expires_at }
    }
}
