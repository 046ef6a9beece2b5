//! Renders errors as RFC 9457 problems.

use axum::{
    Json,
    response::{IntoResponse, Response},
};
use http::{
    HeaderValue, StatusCode,
    header::{CONTENT_TYPE, WWW_AUTHENTICATE},
};
use lockkeeper_broker::{CallError, CallFailure, ReviewError};
use lockkeeper_config::Diagnostics;
use lockkeeper_control::Error;
use lockkeeper_policy::CallCode;
use lockkeeper_store::StoreError;
use serde::Serialize;
use utoipa::ToSchema;

/// The most mistakes in the input that one reply lists.
const MOST_ERRORS: usize = 100;

pub type Result<T> = std::result::Result<T, Problem>;

#[derive(Debug, Clone, Serialize, ToSchema)]
pub struct Problem {
    #[serde(rename = "type")]
    kind: &'static str,
    title: &'static str,
    status: u16,
    /// Stable, for programs.
    code: &'static str,
    /// What went wrong and what to do, for people.
    pub detail: String,
    /// Each mistake in the input, with its `line` or `field` and a `message`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(value_type = Vec<Object>, required = false)]
    pub errors: Vec<lockkeeper_config::Diagnostic>,
}

impl Problem {
    pub fn new(status: StatusCode, code: &'static str, detail: impl ToString) -> Self {
        let title = status.canonical_reason().unwrap_or_default();
        Self {
            kind: "about:blank",
            title,
            status: status.as_u16(),
            code,
            detail: detail.to_string(),
            errors: Vec::new(),
        }
    }

    pub fn status(&self) -> StatusCode {
        StatusCode::from_u16(self.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
    }
}

impl From<Diagnostics> for Problem {
    fn from(mut problems: Diagnostics) -> Self {
        problems.0.truncate(MOST_ERRORS);
        let problem = Self::new(StatusCode::BAD_REQUEST, "invalid_input", &problems);
        Self { errors: problems.0, ..problem }
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        let (status, code) = match error {
            Error::Invalid(problems) => return problems.into(),
            Error::Broker(failure) | Error::Call(CallError::Refused(failure)) => return failure.into(),
            Error::Store(StoreError::Damaged(damage)) => {
                let detail = format!(
                    "the stored row {} of {} cannot be read; delete it and set it up again, or ask the operator",
                    damage.row, damage.table
                );
                return Self::new(StatusCode::SERVICE_UNAVAILABLE, "unavailable", detail);
            }
            Error::Store(_) | Error::Certificate(_) => {
                tracing::error!(%error, "an API request failed");
                let detail = "this could not be done just now; try again, and see the server's log";
                return Self::new(StatusCode::SERVICE_UNAVAILABLE, "unavailable", detail);
            }
            Error::Unauthenticated | Error::Untrusted(_) => (StatusCode::UNAUTHORIZED, "unauthenticated"),
            Error::Issuer(_) => (StatusCode::BAD_GATEWAY, "issuer_unavailable"),
            Error::Forbidden(_) => (StatusCode::FORBIDDEN, "forbidden"),
            Error::Suspended => (StatusCode::FORBIDDEN, "org_suspended"),
            Error::NotEntitled(_) => (StatusCode::FORBIDDEN, "not_entitled"),
            Error::Call(CallError::KeyReused) => (StatusCode::UNPROCESSABLE_ENTITY, "key_reused"),
            Error::Review(ReviewError::NoEffect(_))
            | Error::Call(CallError::BadState | CallError::NotAboutHost) => {
                (StatusCode::BAD_REQUEST, "invalid_input")
            }
            Error::Review(ReviewError::StaleDigest | ReviewError::StaleRevision(_))
            | Error::Call(CallError::StaleDigest) => (StatusCode::CONFLICT, "stale_digest"),
            Error::Call(CallError::NotPending(_)) => (StatusCode::CONFLICT, "not_pending"),
            Error::NotFound(_)
            | Error::Call(CallError::NotFound)
            | Error::Review(ReviewError::NoSuchTool(_)) => (StatusCode::NOT_FOUND, "not_found"),
            Error::NameTaken | Error::OperatorsList => (StatusCode::CONFLICT, "name_taken"),
            Error::ListInUse(_) => (StatusCode::CONFLICT, "list_in_use"),
            Error::SessionInactive(_) => (StatusCode::CONFLICT, "session_inactive"),
            Error::AuthorityInUse(_) => (StatusCode::CONFLICT, "authority_in_use"),
            Error::KeyNotReady(_) => (StatusCode::CONFLICT, "key_not_ready"),
            Error::Stale => (StatusCode::PRECONDITION_FAILED, "stale_version"),
            Error::QuotaReached(_) => (StatusCode::TOO_MANY_REQUESTS, "quota_reached"),
        };
        Self::new(status, code, error)
    }
}

impl From<CallError> for Problem {
    fn from(error: CallError) -> Self {
        Error::from(error).into()
    }
}

/// Converts a broker failure that happens outside a tool call. A call's own failure is an ordinary
/// reply with a `status` field.
impl From<CallFailure> for Problem {
    fn from(failure: CallFailure) -> Self {
        let status = match failure.code {
            CallCode::InvalidArguments => {
                return Diagnostics::from(lockkeeper_config::Diagnostic::new(failure)).into();
            }
            CallCode::ProviderRefused => StatusCode::BAD_REQUEST,
            CallCode::NotEntitled
            | CallCode::AccountBlocked
            | CallCode::PrivateAddress
            | CallCode::InternetOff
            | CallCode::HostNotAllowed
            | CallCode::HostDenied
            | CallCode::PortNotAllowed
            | CallCode::RequestNotAllowed => StatusCode::FORBIDDEN,
            CallCode::QuotaReached | CallCode::RateLimited | CallCode::Throttled => {
                StatusCode::TOO_MANY_REQUESTS
            }
            CallCode::ProviderUnavailable | CallCode::SizeLimit => StatusCode::BAD_GATEWAY,
            CallCode::TimeLimit => StatusCode::GATEWAY_TIMEOUT,
            CallCode::Unavailable | CallCode::AuditUnavailable => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::CONFLICT,
        };
        Self::new(status, failure.code.as_str(), failure.in_full())
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let status = self.status();
        let mut response =
            (status, [(CONTENT_TYPE, "application/problem+json")], Json(&self)).into_response();
        // The console reads this extension, and shows the problem as a page.
        response.extensions_mut().insert(self);
        if status == StatusCode::UNAUTHORIZED {
            response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}
