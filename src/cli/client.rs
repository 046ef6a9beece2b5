//! Calls the API, with a key from the environment or a short-lived key that is made with the operator's key.

use std::{env, io::Write, time::Duration};

use anyhow::{Context as _, Result, anyhow, bail};
use http::{Method, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use lockkeeper_certs::Roots;
use lockkeeper_config::Settings;
use lockkeeper_dial::Body;
use lockkeeper_policy::{Role, Target};
use lockkeeper_store::{Store, TokenHash};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::{runtime::Runtime, time::timeout};
use url::Url;

use super::{BadInput, Context, bad_input, read_settings};
use crate::data_dir::{API_URL, DataDir, FIRST_ORG, OPERATOR_KEY};

const TIMEOUT: Duration = Duration::from_secs(60);
const URL_FORM: &str = "write the API's URL as http://HOST:PORT or https://HOST";
const OWN_KEY: &str = "LOCKKEEPER_KEY";
const OPERATORS: &str = "the operator's key";

pub struct ApiClient {
    runtime: Runtime,
    base: Url,
    pub settings: Settings,
    pub folder: DataDir,
    /// The role that the command needs, or `None` for the operator's own routes.
    role: Option<Role>,
    pub org: String,
    /// The value of `LOCKKEEPER_KEY`, if it is set.
    pub own_key: Option<String>,
}

pub struct ApiRequest<'a> {
    pub method: Method,
    /// The path segments after `/v1`. Each is percent-encoded, so a name cannot change the route.
    pub path: &'a [&'a str],
    pub query: &'a [(&'a str, String)],
    pub body: Option<&'a Value>,
    pub if_match: Option<&'a str>,
}

pub struct ApiResponse {
    pub etag: Option<String>,
    /// The value of each `Lockkeeper-Warning` header.
    pub warnings: Vec<String>,
    pub body: Value,
}

impl<'a> ApiRequest<'a> {
    pub fn new(method: Method, path: &'a [&'a str]) -> Self {
        Self { method, path, query: &[], body: None, if_match: None }
    }
}

/// Parses the URL that was typed for `--api`, with or without the `/v1` that every route has.
pub(super) fn api_url(text: &str) -> Result<Url, &'static str> {
    let root = text.trim().trim_end_matches('/');
    let url = Url::parse(root.strip_suffix("/v1").unwrap_or(root)).ok();
    url.filter(|url| matches!(url.scheme(), "http" | "https")).ok_or(URL_FORM)
}

impl Context {
    pub(super) fn as_operator(&self) -> Result<ApiClient> {
        ApiClient::new(self, None)
    }

    pub(super) fn as_member(&self, role: Role) -> Result<ApiClient> {
        let client = ApiClient::new(self, Some(role))?;
        if client.own_key.is_some() && self.org.is_some() {
            return Err(bad_input("LOCKKEEPER_KEY names its own organisation; unset it, or leave out --org"));
        }
        Ok(client)
    }
}

impl ApiClient {
    fn new(context: &Context, role: Option<Role>) -> Result<Self> {
        let settings = read_settings(context.config.as_deref())?;
        let folder = DataDir::of(&settings)?;
        let base = match &context.api {
            Some(url) => url.clone(),
            None => {
                folder.read(API_URL)?.unwrap_or_else(|| format!("http://{}", settings.listen.api)).parse()?
            }
        };
        Ok(Self {
            runtime: tokio::runtime::Builder::new_current_thread().enable_all().build()?,
            org: context.org.clone().unwrap_or_else(|| FIRST_ORG.into()),
            own_key: env::var(OWN_KEY).ok().filter(|key| !key.is_empty()),
            base,
            settings,
            folder,
            role,
        })
    }

    /// Whether there is a store, such as `run` leaves, and no server to ask about it.
    pub fn is_unserved(&self, context: &Context) -> bool {
        let has_store = self.settings.database_url.is_some() || Store::is_in(self.folder.path());
        context.api.is_none() && self.own_key.is_none() && !self.folder.is_served() && has_store
    }

    pub fn runtime(&self) -> &Runtime {
        &self.runtime
    }

    pub fn send(&self, method: Method, path: &[&str], body: Option<&Value>) -> Result<Value> {
        Ok(self.call(&ApiRequest { body, ..ApiRequest::new(method, path) })?.body)
    }

    /// Returns every item of a list, from all of its pages.
    pub fn list(&self, path: &[&str], filter: &[(&str, String)]) -> Result<Vec<Value>> {
        Ok(self.list_up_to(usize::MAX, path, filter)?.0)
    }

    /// Returns the first `most` items of a list, and the list's first page.
    pub fn list_up_to(
        &self,
        most: usize,
        path: &[&str],
        filter: &[(&str, String)],
    ) -> Result<(Vec<Value>, Value)> {
        read_pages(most, filter, |query| self.page(path, query))
    }

    pub fn page(&self, path: &[&str], query: &[(&str, String)]) -> Result<Value> {
        Ok(self.call(&ApiRequest { query, ..ApiRequest::new(Method::GET, path) })?.body)
    }

    pub fn call(&self, call: &ApiRequest<'_>) -> Result<ApiResponse> {
        self.read(self.open(call)?, self.own_key_name())
    }

    /// Streams a reply of any length to `to`.
    pub fn download(&self, call: &ApiRequest<'_>, to: &mut dyn Write) -> Result<()> {
        let mut response = self.open(call)?;
        if !response.status().is_success() {
            return self.read(response, self.own_key_name()).map(drop);
        }
        while let Some(frame) =
            self.runtime.block_on(async { timeout(TIMEOUT, response.body_mut().frame()).await })?
        {
            let frame =
                frame.map_err(|error| anyhow!("the reply was cut short ({error}); see the server's log"))?;
            to.write_all(&frame.into_data().unwrap_or_default())?;
        }
        Ok(())
    }

    fn open(&self, call: &ApiRequest<'_>) -> Result<Response<Body>> {
        match (self.role, &self.own_key) {
            (None, _) => self.exchange(call, &self.operator_key()?),
            (Some(_), Some(key)) => self.exchange(call, key),
            (Some(role), None) => self.exchange_with_made_key(call, role),
        }
    }

    /// Sends a request that is authenticated with a token from an earlier reply.
    pub fn send_as(&self, token: &str, method: Method, path: &[&str], body: &Value) -> Result<Value> {
        let response =
            self.exchange(&ApiRequest { body: Some(body), ..ApiRequest::new(method, path) }, token)?;
        Ok(self.read(response, "the token that it gave")?.body)
    }

    /// Returns this client with `token` as its key.
    pub fn with_key(self, token: String) -> Self {
        Self { own_key: Some(token), ..self }
    }

    /// Sends `call` with a short-lived key that is made with the operator's key. The short-lived key is kept in the
    /// data folder until it expires, so that the trail does not record a new key for each command.
    fn exchange_with_made_key(&self, call: &ApiRequest<'_>, role: Role) -> Result<Response<Body>> {
        let operator_key = self.operator_key()?;
        let file = format!(
            "cli-{:x}.key",
            TokenHash::of(json!([self.base, self.org, role, operator_key]).to_string().as_bytes())
        );
        if let Some(key) = self.folder.read(&file)? {
            let reply = self.exchange(call, &key)?;
            if reply.status() != StatusCode::UNAUTHORIZED {
                return Ok(reply);
            }
        }
        let wanted = json!({"name": "command line", "role": role, "expires_in": "1h"});
        let path = ["orgs", &self.org, "keys"];
        let made = self.exchange(
            &ApiRequest { body: Some(&wanted), ..ApiRequest::new(Method::POST, &path) },
            &operator_key,
        )?;
        let made = self
            .read(made, OPERATORS)
            .with_context(|| format!("cannot enter the organisation {:?}", self.org))?
            .body;
        let key = made.get("key").and_then(Value::as_str).context("the reply holds no key")?;
        // If the folder cannot be written, the next command just makes another key.
        self.folder.create().and_then(|()| self.folder.write(&file, key, true)).ok();
        self.exchange(call, key)
    }

    fn operator_key(&self) -> Result<String> {
        OPERATOR_KEY.find(&self.folder)?.with_context(|| {
            let variables = if self.role.is_some() { "LOCKKEEPER_KEY or " } else { "" };
            let folder = self.folder.path().display();
            format!("there is no key in the data folder {folder}; start `lockkeeper serve`, pass its --config, or set {variables}{}", OPERATOR_KEY.variable)
        })
    }

    fn exchange(&self, call: &ApiRequest<'_>, key: &str) -> Result<Response<Body>> {
        let mut url = self.base.clone();
        let bad_url = || bad_input(URL_FORM);
        url.path_segments_mut().map_err(|()| bad_url())?.pop_if_empty().push("v1").extend(call.path);
        if call.path.iter().any(|segment| matches!(*segment, "" | "." | "..")) {
            return Err(bad_input("a name or id cannot be empty, or only dots"));
        }
        if !call.query.is_empty() {
            url.query_pairs_mut().extend_pairs(call.query);
        }
        let uri = url.as_str().parse()?;
        let (target, tls) = Target::of_url(&uri).map_err(|_| bad_url())?;
        let tls =
            tls.then(|| Roots::load(&self.settings.network.extra_ca_files)?.client_config()).transpose()?;

        let mut request = Request::builder().method(call.method.clone()).uri(uri);
        request = request
            .header(header::AUTHORIZATION, format!("Bearer {key}"))
            .header(header::CONTENT_TYPE, "application/json");
        if let Some(etag) = call.if_match {
            request = request.header(header::IF_MATCH, etag);
        }
        let request =
            request.body(Body::whole(call.body.map(Value::to_string).unwrap_or_default().into()))?;
        let sent = async { timeout(TIMEOUT, lockkeeper_dial::request_own_api(&target, tls, request)).await? };
        (self.runtime.block_on(sent))
            .map_err(|error| anyhow!("no answer from {target} ({error}); is `lockkeeper serve` running? If so, give its --config, or its URL as --api"))
    }

    fn own_key_name(&self) -> &'static str {
        if self.role.is_some() && self.own_key.is_some() { OWN_KEY } else { OPERATORS }
    }

    /// Reads a reply, and turns a refusal into an error. `key` names the key that was sent, for the error message.
    fn read(&self, response: Response<Body>, key: &str) -> Result<ApiResponse> {
        let (head, body) = response.into_parts();
        let server = self.base.authority();
        if head.headers.contains_key("lockkeeper-denial") {
            bail!("{server} is Lockkeeper's proxy; give the URL of its API, which is at listen.api");
        }
        let body = self
            .runtime
            .block_on(async { timeout(TIMEOUT, Limited::new(body, 64 << 20).collect()).await })?;
        let body =
            match body.map_err(|error| anyhow!("the reply cannot be read: {error}"))?.to_bytes().as_ref() {
                [] => Value::Null,
                body => serde_json::from_slice(body)
                    .map_err(|_| anyhow!("{server} does not answer as Lockkeeper's API does"))?,
            };
        let etag = head.headers.get(header::ETAG).and_then(|etag| etag.to_str().ok()).map(str::to_owned);
        let warnings = head.headers.get_all("lockkeeper-warning").iter();
        let warnings =
            warnings.map(|warning| String::from_utf8_lossy(warning.as_bytes()).into_owned()).collect();
        match (head.status, body.get("detail").and_then(Value::as_str)) {
            (status, _) if status.is_success() => Ok(ApiResponse { etag, warnings, body }),
            (StatusCode::BAD_REQUEST, Some(detail)) => {
                let problems = body.get("errors").and_then(|errors| Vec::deserialize(errors).ok());
                Err(BadInput { message: detail.into(), problems: problems.unwrap_or_default() }.into())
            }
            (StatusCode::UNAUTHORIZED, _) => bail!(
                "{server} does not accept {key}, which is mistyped, expired, revoked or another server's; --config or --api chooses the server"
            ),
            (StatusCode::FORBIDDEN, Some(detail)) if key == OWN_KEY => {
                bail!("{detail} (the key came from {OWN_KEY})")
            }
            (_, Some(detail)) => bail!("{detail}"),
            (status, None) => bail!("the API answered {status}"),
        }
    }
}

/// Returns the first `most` items of the list that `page` reads, and the list's first page.
pub fn read_pages(
    most: usize,
    filter: &[(&str, String)],
    page: impl Fn(&[(&str, String)]) -> Result<Value>,
) -> Result<(Vec<Value>, Value)> {
    let mut items = Vec::new();
    let mut first = None;
    let mut cursor = None;
    loop {
        let limit = ("limit", (most - items.len()).clamp(1, 1000).to_string());
        let mut page = page(&filter.iter().cloned().chain([limit]).chain(cursor).collect::<Vec<_>>())?;
        items.append(page.get_mut("items").and_then(Value::as_array_mut).context("the reply is not a list")?);
        cursor = page.get("next").and_then(Value::as_str).map(|next| ("cursor", next.to_owned()));
        let first = first.get_or_insert(page);
        if cursor.is_none() || items.len() >= most {
            items.truncate(most);
            return Ok((items, first.take()));
        }
    }
}
