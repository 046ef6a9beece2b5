//! Reads the audit trail through the API, or from the store itself if no server is running on that store.

use std::{io::Write, sync::Arc};

use anyhow::Result;
use http::Method;
use lockkeeper_api::OfflineAudit;
use lockkeeper_audit::{Bom, Trail, TrailSigner};
use lockkeeper_control::TrailReader;
use lockkeeper_policy::Role;
use lockkeeper_store::Store;
use prometheus_client::registry::Registry;
use serde_json::{Value, json};

use crate::{
    cli::{
        Context, bad_input,
        client::{ApiClient, ApiRequest},
    },
    keys, wiring,
};

type QueryPairs<'a> = &'a [(&'a str, String)];

pub struct TrailSource {
    own: Option<OfflineTrail>,
    client: ApiClient,
}

struct OfflineTrail {
    store: Arc<Store>,
    trail: Arc<Trail>,
    routes: OfflineAudit,
}

impl TrailSource {
    pub fn open(context: &Context) -> Result<Self> {
        Self::open_as(context, Role::Admin)
    }

    pub fn open_as(context: &Context, role: Role) -> Result<Self> {
        let client = context.as_member(role)?;
        let open = async {
            let store = wiring::store(&client.settings, &client.folder).await?;
            let org = wiring::org(&store, &client.org).await?;
            let trail = Trail::new(store.clone(), &mut Registry::default());
            anyhow::Ok(OfflineTrail {
                routes: OfflineAudit(TrailReader::for_operator(trail.clone(), org.id)),
                store,
                trail,
            })
        };
        let own = client.is_unserved(context).then(|| client.runtime().block_on(open)).transpose()?;
        Ok(Self { own, client })
    }

    pub fn records(&self, query: QueryPairs<'_>) -> Result<Value> {
        let Some(own) = &self.own else { return self.client.page(&["audit"], query) };
        self.work(own, async { own.routes.search(&encode(query)).await.map_err(bad_input) })
    }

    pub fn totals(&self, query: QueryPairs<'_>) -> Result<Value> {
        let Some(own) = &self.own else { return self.client.page(&["audit", "totals"], query) };
        self.work(own, async { own.routes.totals(&encode(query)).await.map_err(bad_input) })
    }

    pub fn packages(&self, query: QueryPairs<'_>) -> Result<Value> {
        let Some(own) = &self.own else { return self.client.page(&["packages"], query) };
        self.work(own, async { own.routes.packages(&encode(query)).await.map_err(bad_input) })
    }

    pub fn packages_of(&self, session: &str, as_cyclonedx: bool) -> Result<Value> {
        let Some(own) = &self.own else {
            let path = Vec::from_iter(
                ["sessions", session, "packages"].into_iter().chain(as_cyclonedx.then_some("cyclonedx")),
            );
            return self.client.page(&path, &[]);
        };
        let fetched = self.work(own, async { own.routes.0.packages_of(session).await.map_err(bad_input) })?;
        Ok(if as_cyclonedx { json!(Bom::of_session(session, &fetched)) } else { json!(fetched) })
    }

    pub fn signature(&self) -> Result<Value> {
        let Some(own) = &self.own else { return self.client.page(&["audit", "signature"], &[]) };
        self.work(own, async { Ok(json!(own.routes.0.signature(&*self.signer(own).await?).await?)) })
    }

    pub fn export(&self, query: QueryPairs<'_>, to: &mut dyn Write) -> Result<()> {
        let Some(own) = &self.own else {
            return self
                .client
                .download(&ApiRequest { query, ..ApiRequest::new(Method::GET, &["audit", "export"]) }, to);
        };
        self.work(own, async {
            let mut export = own
                .routes
                .export(&self.signer(own).await?, &encode(query))
                .await
                .map_err(anyhow::Error::msg)?;
            while let Some(lines) = export.next().await? {
                to.write_all(&lines)?;
            }
            Ok(())
        })
    }

    /// Runs `read` and then flushes the trail. With no server, nothing else would commit the audit record of the read.
    fn work<T>(&self, own: &OfflineTrail, read: impl Future<Output = Result<T>>) -> Result<T> {
        self.client.runtime().block_on(async {
            let outcome = read.await;
            wiring::flush(&own.trail).await.and(outcome)
        })
    }

    async fn signer(&self, own: &OfflineTrail) -> Result<Arc<TrailSigner>> {
        let (keyring, _) =
            keys::ExistingKeys::read(&self.client.folder)?.complete(&self.client.folder, &own.store).await?;
        own.trail.recover().await?;
        Ok(Arc::new(TrailSigner::new(own.trail.clone(), keyring)))
    }
}

/// The store's connections can only be closed inside the runtime.
impl Drop for TrailSource {
    fn drop(&mut self) {
        let _inside = self.client.runtime().enter();
        self.own = None;
    }
}

fn encode(query: QueryPairs<'_>) -> String {
    url::form_urlencoded::Serializer::new(String::new()).extend_pairs(query).finish()
}
