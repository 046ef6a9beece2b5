//! Reads a URL that somebody wants checked against a policy.

use http::{HeaderMap, Method, Uri};
use lockkeeper_policy::{
    Content, Host, Invalid, Operations, Push, RefPattern, RefUpdate, Request, Target, Traffic, invalid,
    is_ref_name,
};

/// A typed URL, as the target and request that the proxy would see.
pub struct TypedUrl {
    pub target: Target,
    /// The request to check, or `None` for a tunnel.
    request: Option<Request>,
}

impl TypedUrl {
    /// Reads `url`. A bare name means an HTTPS request, and `host:port` means a tunnel.
    pub fn read(url: &str, method: &str) -> Result<Self, Invalid> {
        let method: Method = method
            .trim()
            .to_ascii_uppercase()
            .parse()
            .map_err(|_| Invalid(format!("{method:?} is not a method")))?;
        let url = url.trim();
        let (scheme, rest) = url.split_once("://").map_or((None, url), |(scheme, rest)| (Some(scheme), rest));
        let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        // A client turns an international name into ASCII before the proxy sees it.
        let authority = match authority.split_once(':') {
            _ if authority.is_ascii() => authority.to_owned(),
            Some((host, port)) => format!("{}:{port}", Host::parse_typed(host)?),
            None => Host::parse_typed(authority)?.to_string(),
        };
        let is_web =
            |scheme: &str| ["http", "https", "ws", "wss"].iter().any(|web| scheme.eq_ignore_ascii_case(web));
        match (scheme, Target::parse(&authority, None)) {
            (None, Ok(target)) if path.is_empty() => return Ok(Self { target, request: None }),
            (Some(scheme), target) if !is_web(scheme) => return Ok(Self { target: target?, request: None }),
            _ => {}
        }
        let uri = format!("{}://{authority}{path}", scheme.unwrap_or("https").to_ascii_lowercase());
        let uri = uri.parse::<Uri>().map_err(|error| Invalid(format!("this is not a URL: {error}")))?;
        let request = (method != Method::CONNECT).then(|| Request::recorded(&method, &uri));
        if let Some(request) = request.as_ref().filter(|_| method == Method::GET && uri.query().is_some()) {
            // Only a rule that has `graphql` for this path looks at this.
            request.set_content(Content::Graphql(Operations::of_request(
                &method,
                &uri,
                &HeaderMap::new(),
                &[],
            )));
        }
        Ok(Self { target: Target::of_url(&uri)?.0, request })
    }

    /// Reads the URL of a repository, as the push of `refs` to it.
    pub fn of_push(url: &str, refs: &[String]) -> Result<Self, Invalid> {
        let mut updates = Vec::new();
        for name in refs.iter().map(|name| name.trim()) {
            name.parse::<RefPattern>()?;
            if !is_ref_name(name) {
                invalid!("{name:?} is a pattern; give one ref that it stands for");
            }
            updates.push(RefUpdate { name: name.into(), old: String::new(), new: String::new() });
        }
        let repository = url.trim().trim_end_matches('/').trim_end_matches("/git-receive-pack");
        Self::posting(
            &format!("{repository}/git-receive-pack"),
            Content::Push(Push { updates, ..Push::default() }),
        )
    }

    pub fn of_graphql(url: &str, document: &str) -> Result<Self, Invalid> {
        Self::posting(url, Content::Graphql(Operations::of_documents(&[document.to_owned()])))
    }

    fn posting(url: &str, content: Content) -> Result<Self, Invalid> {
        let typed = Self::read(url, "POST")?;
        let Some(request) = &typed.request else { invalid!("only HTTP can be read; write an https:// URL") };
        request.set_content(content);
        Ok(typed)
    }

    pub fn ask(&self) -> Traffic<'_> {
        self.request.as_ref().map_or(Traffic::Tunnel, Traffic::Request)
    }
}
