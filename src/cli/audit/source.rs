//! Where the trail is read: through the API, or from the store itself if no server is running on it.

use std::{io::Write, sync::Arc};

use anyhow::Result;
use http::Method;
use lockkeeper_api::Unserved;
use lockkeeper_audit::{Notary, Trail};
use lockkeeper_control::Reader;
use lockkeeper_policy::Role;
use lockkeeper_store::Store;
use prometheus_client::registry::Registry;
use serde_json::{Value, json};

use crate::{
    cli::{
        Context, bad_input,
        client::{Call, Client},
    },
    keys, parts,
};

type Query<'a> = &'a [(&'a str, String)];

pub struct Source {
    own: Option<Own>,
    client: Client,
}

struct Own {
    store: Arc<Store>,
    trail: Arc<Trail>,
    routes: Unserved,
}

impl Source {
    pub fn open(context: &Context) -> Result<Self> {
        let client = context.as_member(Role::Admin)?;
        let open = async {
            let store = parts::store(&client.settings, &client.folder).await?;
            let (org, trail) =
                (parts::org(&store, &client.org).await?, Trail::new(store.clone(), &mut Registry::default()));
            anyhow::Ok(Own { routes: Unserved(Reader::for_operator(trail.clone(), org.id)), store, trail })
        };
        let own = client.is_unserved(context).then(|| client.runtime().block_on(open)).transpose()?;
        Ok(Self { own, client })
    }

    pub fn records(&self, query: Query<'_>) -> Result<Value> {
        let Some(own) = &self.own else { return self.client.page(&["audit"], query) };
        self.work(own, async { own.routes.search(&encode(query)).await.map_err(bad_input) })
    }

    pub fn totals(&self, query: Query<'_>) -> Result<Value> {
        let Some(own) = &self.own else { return self.client.page(&["audit", "totals"], query) };
        self.work(own, async { own.routes.totals(&encode(query)).await.map_err(bad_input) })
    }

    pub fn signature(&self) -> Result<Value> {
        let Some(own) = &self.own else { return self.client.page(&["audit", "signature"], &[]) };
        self.work(own, async { Ok(json!(own.routes.0.signature(&*self.notary(own).await?).await?)) })
    }

    pub fn export(&self, query: Query<'_>, to: &mut dyn Write) -> Result<()> {
        let Some(own) = &self.own else {
            return self.client.download(&Call { query, ..Call::new(Method::GET, &["audit", "export"]) }, to);
        };
        self.work(own, async {
            let mut export = own
                .routes
                .export(&self.notary(own).await?, &encode(query))
                .await
                .map_err(anyhow::Error::msg)?;
            while let Some(lines) = export.next().await? {
                to.write_all(&lines)?;
            }
            Ok(())
        })
    }

    /// With no server, nothing else would commit the read's own record.
    fn work<T>(&self, own: &Own, read: impl Future<Output = Result<T>>) -> Result<T> {
        self.client.runtime().block_on(async {
            let outcome = read.await;
            parts::flush(&own.trail).await.and(outcome)
        })
    }

    async fn notary(&self, own: &Own) -> Result<Arc<Notary>> {
        let (vault, _) =
            keys::Given::read(&self.client.folder)?.complete(&self.client.folder, &own.store).await?;
        own.trail.recover().await?;
        Ok(Arc::new(Notary::new(own.trail.clone(), vault)))
    }
}

/// The store's connections can only be closed inside the runtime.
impl Drop for Source {
    fn drop(&mut self) {
        let _inside = self.client.runtime().enter();
        self.own = None;
    }
}

fn encode(query: Query<'_>) -> String {
    url::form_urlencoded::Serializer::new(String::new()).extend_pairs(query).finish()
}
