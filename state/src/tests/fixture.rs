//! Rows and dependencies for the in-process tests of this crate and of the proxy.

use std::{net::Ipv4Addr, sync::Arc};

use jiff::Timestamp;
use lockkeeper_dial::{Dialer, DialerOptions};
use lockkeeper_policy::{
    AuthorityId, Entitlement, OrgId, SessionId, SessionState, Size, address::AddressGuard,
};
use lockkeeper_store::{
    AuthorityRow, Keyring, OrgRow, OrgSettings, SealContext, SessionRow, Store, TokenHash, random_id,
};
use serde_json::json;

use super::StateDeps;

pub fn org_row() -> OrgRow {
    let settings = OrgSettings {
        suspended: false,
        entitlements: Entitlement::ALL.iter().copied().collect(),
        quotas: Default::default(),
    };
    OrgRow { id: random_id(OrgId::PREFIX), name: "acme".into(), settings, created_at: Timestamp::now() }
}

/// No test here intercepts TLS, so the authority has no key.
pub fn authority_row(keyring: &Keyring, org: &OrgId) -> AuthorityRow {
    AuthorityRow {
        id: random_id(AuthorityId::PREFIX),
        pem: String::new(),
        key: keyring.seal_bytes(b"", org, SealContext::FingerprintKey).unwrap(),
        created_at: Timestamp::now(),
        starts_at: None,
    }
}

pub fn session_row(org: &OrgId, authority: &AuthorityRow) -> SessionRow {
    let actor = json!({"kind": "agent", "id": "builder"});
    let spec = json!({"actor": actor, "grants": [], "restrictions": [], "private": false, "labels": {}, "mcp": false});
    SessionRow {
        id: random_id(SessionId::PREFIX),
        org: org.clone(),
        state: SessionState::Active,
        spec: serde_json::from_value(spec).unwrap(),
        authority: authority.id.clone(),
        sandbox_hash: TokenHash::of(b"sandbox"),
        worker_hash: TokenHash::of(b"worker"),
        created_at: Timestamp::now(),
        active_at: Timestamp::now(),
        ended_at: None,
        usage: Default::default(),
        is_damaged: false,
    }
}

pub fn state_deps(store: &Arc<Store>, keyring: &Arc<Keyring>, guard: AddressGuard) -> StateDeps {
    let tls =
        rustls::ClientConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()))
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(rustls::RootCertStore::empty())
            .with_no_client_auth();
    let options = DialerOptions {
        parent: None,
        guard,
        // No test looks a name up.
        name_servers: vec![(Ipv4Addr::LOCALHOST, 9).into()],
        tls,
        lookup_timeout: "1s".parse().unwrap(),
        connect_timeout: "10s".parse().unwrap(),
        idle_connections: 8,
    };
    StateDeps {
        store: store.clone(),
        keyring: keyring.clone(),
        dialer: Dialer::new(options).unwrap(),
        shared_lists: Default::default(),
        connections: 100,
        calls: 100,
        buffered: Size(64 << 20),
    }
}
