//! A reply, read to its end.

use http::{HeaderMap, HeaderName, Response};
use http_body_util::BodyExt;
use hyper::{body::Incoming, ext::ReasonPhrase};
use serde_json::Value;

use crate::patiently;

#[derive(Debug, Default)]
pub struct Reply {
    /// 0 if the connection ended without one.
    pub status: u16,
    pub reason: String,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
    pub trailers: HeaderMap,
    /// The client could tell that it did not get all of it.
    pub is_cut: bool,
}

impl Reply {
    pub(crate) fn cut() -> Self {
        Self { is_cut: true, ..Self::default() }
    }

    pub fn of_head(head: &str) -> Self {
        let mut lines = head.lines();
        let Some((status, reason)) = lines.next().and_then(|line| line.split_once(' ')?.1.split_once(' '))
        else {
            return Self::cut();
        };
        let field = |(name, value): (&str, &str)| {
            (name.parse::<HeaderName>().unwrap(), value.trim().parse().unwrap())
        };
        let headers = lines.filter_map(|line| line.split_once(':')).map(field).collect();
        Self { status: status.parse().unwrap(), reason: reason.into(), headers, ..Self::default() }
    }

    pub async fn read(response: Response<Incoming>) -> Self {
        let (head, mut body) = response.into_parts();
        let reason = head
            .extensions
            .get::<ReasonPhrase>()
            .map(|phrase| String::from_utf8_lossy(phrase.as_bytes()).into());
        let mut reply = Self {
            status: head.status.as_u16(),
            reason: reason.unwrap_or_default(),
            headers: head.headers,
            ..Self::default()
        };
        while let Some(frame) = patiently("a body", body.frame()).await {
            let Ok(frame) = frame else { return Self { is_cut: true, ..reply } };
            reply.body.extend(frame.data_ref().into_iter().flatten());
            reply.trailers.extend(frame.into_trailers().unwrap_or_default());
        }
        reply
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    /// The status and the proxy's code, such as `403 host_denied`, or the origin's status alone.
    pub fn outcome(&self) -> String {
        let code = self.header("lockkeeper-denial").map(|code| format!(" {code}"));
        format!("{}{}{}", self.status, code.unwrap_or_default(), if self.is_cut { " cut" } else { "" })
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into()
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body)
            .unwrap_or_else(|_| panic!("{} is not JSON: {}", self.status, self.text()))
    }

    /// Asserts that this is the usual origin's `200 ok`.
    #[track_caller]
    pub fn assert_ok(&self) {
        assert_eq!((self.outcome().as_str(), self.text().as_str()), ("200", "ok"));
    }

    /// Asserts a whole 200, whatever its body.
    #[track_caller]
    pub fn assert_served(&self) {
        assert!(self.outcome() == "200" && !self.is_cut, "{} {:.300}", self.outcome(), self.text());
    }

    pub fn is_ok(&self) -> bool {
        (200..300).contains(&self.status) && !self.is_cut
    }

    /// The body of an API call that must have succeeded.
    #[track_caller]
    pub fn ok(&self) -> Value {
        assert!(self.is_ok(), "{}: {}", self.status, self.text());
        if self.body.is_empty() { Value::Null } else { self.json() }
    }

    /// The status and code of an API problem, such as `404 not_found`.
    #[track_caller]
    pub fn problem(&self) -> String {
        assert_eq!(
            self.header("content-type"),
            Some("application/problem+json"),
            "{}: {}",
            self.status,
            self.text()
        );
        format!("{} {}", self.status, self.json()["code"].as_str().unwrap())
    }

    /// Every byte of it that a sandbox could read.
    pub fn everything(&self) -> String {
        let fields = self.headers.iter().chain(&self.trailers);
        let fields: String = fields
            .map(|(name, value)| format!("{name}: {}\n", String::from_utf8_lossy(value.as_bytes())))
            .collect();
        format!("{} {}\n{fields}\n{}", self.status, self.reason, self.text())
    }
}
