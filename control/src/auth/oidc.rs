//! Talks to the operator's OpenID Connect issuer: fetches its metadata and keys, and exchanges codes for tokens.

mod claims;
mod jwt;

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::Request;
use lockkeeper_config::Oidc;
use lockkeeper_credentials::oauth::{self, OAuthClient, OAuthGrant};
use lockkeeper_dial::{Client, Dialer, Retry};
use lockkeeper_policy::{
    Target, Voucher,
    address::{Requester, Use},
    decide_on_named,
};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;
use tokio::{sync::Mutex, time::timeout};
use url::Url;

pub(crate) use self::claims::OidcIdentity;
use self::jwt::{Jwk, Jwt};
use crate::{Error, Result, now};

const KEYS_FRESH: Duration = Duration::from_secs(10 * 60);
/// How long the issuer's keys stay in use while the issuer cannot be reached.
const KEYS_KEPT: Duration = Duration::from_secs(24 * 3600);
/// The shortest time between two fetches of the keys. Anyone can send a token that names an unknown key, so such tokens
/// must not set the rate of requests to the issuer.
const ASK_AT_MOST_EVERY: Duration = Duration::from_secs(5);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// A client of the operator's OpenID Connect issuer, with a cache of the issuer's metadata and keys.
pub struct Issuer {
    pub settings: Oidc,
    redirect_url: String,
    secret: Option<SecretString>,
    client: Client,
    known: std::sync::Mutex<Option<Arc<Published>>>,
    /// The time of the last fetch, and its error if it failed. The lock is held during a fetch, so only one runs at
    /// once.
    asked: Mutex<Option<(Instant, Option<String>)>>,
}

/// The random values that tie a callback to the browser that began the login.
#[derive(Serialize, Deserialize)]
pub(crate) struct LoginChallenge {
    pub state: String,
    pub nonce: String,
    pub verifier: String,
}

struct Published {
    metadata: Metadata,
    keys: Vec<Jwk>,
    read_at: Instant,
}

#[derive(Deserialize)]
struct Metadata {
    issuer: String,
    authorization_endpoint: Url,
    token_endpoint: String,
    jwks_uri: String,
    token_endpoint_auth_methods_supported: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct KeySet {
    keys: Vec<Value>,
}

#[derive(Deserialize)]
struct IdTokenResponse {
    id_token: String,
}

impl Issuer {
    /// Reads the client secret from its file. No request goes to the issuer until a login or a token needs one.
    pub fn new(settings: &Oidc, public_url: &str, dialer: &Arc<Dialer>) -> io::Result<Self> {
        let secret =
            settings.client_secret_file.as_ref().map(lockkeeper_config::read_key_file).transpose()?;
        let requester = Requester::operator(Use::SignIn);
        Ok(Self {
            settings: settings.clone(),
            redirect_url: format!("{public_url}/sign-in/callback"),
            secret: secret.map(|text| text.trim().into()),
            client: Client::new(Arc::new(dialer.for_org(requester))),
            known: Default::default(),
            asked: Mutex::default(),
        })
    }

    /// Closes the connections that have been idle too long.
    pub fn tidy(&self) {
        self.client.expire();
    }

    pub(crate) fn voucher(&self) -> Voucher {
        Voucher { issuer: Some(self.settings.issuer.clone()), ..Voucher::default() }
    }

    pub(crate) async fn authorize_url(&self, challenge: &LoginChallenge) -> Result<String> {
        let mut url = self.published(|_| true).await?.metadata.authorization_endpoint.clone();
        let scopes = self.settings.scopes.as_ref().map_or("profile email".into(), |scopes| scopes.join(" "));
        let others = scopes.split_whitespace().filter(|scope| *scope != "openid");
        url.query_pairs_mut().extend_pairs([
            ("client_id", &self.settings.client_id),
            ("redirect_uri", &self.redirect_url),
            ("scope", &Vec::from_iter(["openid"].into_iter().chain(others)).join(" ")),
            ("state", &challenge.state),
            ("nonce", &challenge.nonce),
        ]);
        url.query_pairs_mut().extend_pairs(oauth::code_request(&challenge.verifier));
        Ok(url.into())
    }

    pub(crate) async fn redeem<'a>(
        &self,
        challenge: &LoginChallenge,
        callback: impl Fn(&str) -> &'a str,
    ) -> Result<OidcIdentity> {
        // RFC 9207: an `iss` parameter, if there is one, must name this issuer.
        if !["", &self.settings.issuer].contains(&callback("iss")) {
            return Err(untrusted("the answer came from another issuer"));
        } else if callback("code").is_empty() {
            return Err(untrusted(format!(
                "the sign-in provider did not let you in ({})",
                safe_error_code(callback("error"))
            )));
        }
        let published = self.published(|_| true).await?;
        let request = self.token_request(&published.metadata, callback("code"), &challenge.verifier);
        let IdTokenResponse { id_token } =
            self.ask("its token endpoint", request).await.map_err(Error::Issuer)?;
        let claims = self.verify(id_token.as_bytes(), std::slice::from_ref(&self.settings.client_id)).await?;
        if claims.get("nonce").and_then(Value::as_str) != Some(&challenge.nonce) {
            return Err(untrusted("the token was issued for another sign-in"));
        } else if claims.get("azp").is_some_and(|party| *party != *self.settings.client_id) {
            return Err(untrusted("the token was issued to another client"));
        }
        OidcIdentity::of(&claims, &self.settings).map_err(untrusted)
    }

    /// Verifies a bearer token that was sent to the API, and returns the identity in it.
    pub(crate) async fn identify_bearer(&self, token: &[u8]) -> Result<OidcIdentity> {
        let audiences =
            self.settings.audiences.as_deref().unwrap_or(std::slice::from_ref(&self.settings.client_id));
        OidcIdentity::of(&self.verify(token, audiences).await?, &self.settings).map_err(untrusted)
    }

    async fn verify(&self, token: &[u8], audiences: &[String]) -> Result<Value> {
        let jwt = Jwt::read(token).map_err(untrusted)?;
        let published =
            self.published(|published| published.keys.iter().any(|key| jwt.may_be_by(key))).await?;
        jwt.verify(&published.keys, &self.settings.issuer, audiences, now()).map_err(untrusted)
    }

    /// Returns the issuer's metadata and keys. They are fetched again if the cached copy is old, or if `suffices`
    /// rejects it.
    async fn published(&self, suffices: impl Fn(&Published) -> bool) -> Result<Arc<Published>> {
        let known = |age| self.known.lock().ok()?.clone().filter(|known| known.read_at.elapsed() < age);
        if let Some(fresh) = known(KEYS_FRESH).filter(|fresh| suffices(fresh)) {
            return Ok(fresh);
        }
        let mut asked = self.asked.lock().await;
        if asked.as_ref().is_none_or(|(at, _)| at.elapsed() > ASK_AT_MOST_EVERY) {
            // The time is set before the fetch, because a caller who disconnects cancels the rest of this function.
            *asked = Some((Instant::now(), None));
            let failure = match self.read().await {
                Ok(published) => {
                    if let Ok(mut cached) = self.known.lock() {
                        *cached = Some(Arc::new(published));
                    }
                    None
                }
                Err(why) => {
                    tracing::warn!("the sign-in provider {why}");
                    Some(why)
                }
            };
            *asked = Some((Instant::now(), failure));
        }
        let failure = || {
            asked.clone().and_then(|(_, failure)| failure).unwrap_or_else(|| "has not answered yet".into())
        };
        known(KEYS_KEPT).ok_or_else(|| Error::Issuer(failure()))
    }

    async fn read(&self) -> std::result::Result<Published, String> {
        let get = |url: &str| Request::get(url).body(Bytes::new());
        let address =
            format!("{}/.well-known/openid-configuration", self.settings.issuer.trim_end_matches('/'));
        let metadata: Metadata = self.ask("its metadata", get(&address)).await?;
        if metadata.issuer != self.settings.issuer {
            return Err(format!("calls itself {:.200}; oidc.issuer must be exactly that", metadata.issuer));
        }
        let KeySet { keys } = self.ask("its keys", get(&metadata.jwks_uri)).await?;
        Ok(Published {
            metadata,
            keys: keys.into_iter().filter_map(Jwk::read).collect(),
            read_at: Instant::now(),
        })
    }

    #[expect(
        clippy::disallowed_methods,
        reason = "the client's secret is read only to be sent to the issuer"
    )]
    fn token_request(&self, metadata: &Metadata, code: &str, verifier: &str) -> http::Result<Request<Bytes>> {
        let id = &self.settings.client_id;
        let methods = metadata.token_endpoint_auth_methods_supported.as_ref();
        let takes_basic =
            methods.is_none_or(|methods| methods.iter().any(|method| method == "client_secret_basic"));
        let client = match self.secret.as_ref().map(ExposeSecret::expose_secret) {
            None => OAuthClient::Public { id },
            Some(secret) if takes_basic => OAuthClient::SecretBasic { id, secret },
            Some(secret) => OAuthClient::SecretPost { id, secret },
        };
        let grant = OAuthGrant::AuthorizationCode { code, redirect_uri: &self.redirect_url, verifier };
        Ok(client.token_request(grant, None).to(metadata.token_endpoint.parse()?))
    }

    /// Sends a request to the issuer, and parses the JSON reply. An error quotes nothing from the reply except the
    /// status and the OAuth error code.
    async fn ask<T: DeserializeOwned>(
        &self,
        what: &str,
        request: http::Result<Request<Bytes>>,
    ) -> std::result::Result<T, String> {
        let exchange = async {
            let request = request.map_err(|_| "the address is not a URL")?;
            let (target, _) = Target::of_url(request.uri()).map_err(|invalid| invalid.0)?;
            let allowed = decide_on_named(&target).map_err(|denial| denial.to_string())?;
            let retry = if request.body().is_empty() { Retry::Idempotent } else { Retry::Never };
            let mut reply =
                self.client.send(&allowed, request, retry).await.map_err(|why| why.denial.to_string())?;
            let body =
                reply.body_mut().whole(1 << 20).await.map_err(|_| "the reply was too long, or cut short")?;
            if !reply.status().is_success() {
                let said: Value = serde_json::from_slice(&body).unwrap_or_default();
                let code = said.get("error").and_then(Value::as_str).map(safe_error_code).unwrap_or_default();
                return Err(format!("it answered {} {code}", reply.status().as_u16()).trim_end().to_owned());
            }
            serde_json::from_slice(&body)
                .map_err(|_| "the reply is not what OpenID Connect describes".to_owned())
        };
        let outcome = timeout(REQUEST_TIMEOUT, exchange)
            .await
            .unwrap_or_else(|_| Err("it did not answer within 10s".into()));
        outcome.map_err(|why| format!("could not be asked at {what}: {why}"))
    }
}

fn untrusted(why: impl Into<std::borrow::Cow<'static, str>>) -> Error {
    Error::Untrusted(why.into())
}

/// Returns the leading lowercase letters and underscores of `code`, at most 40, so that an OAuth error code cannot
/// carry other text.
fn safe_error_code(code: &str) -> String {
    code.chars().take_while(|c| c.is_ascii_lowercase() || *c == '_').take(40).collect()
}
