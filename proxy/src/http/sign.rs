//! Signs a request for AWS. This comes last before sending, so that the signature covers the request as it is sent.

use std::sync::Arc;

use http::{Request, header::EXPECT, request};
use hyper::body::Body as _;
use lockkeeper_credentials::{Credential, aws::SigningRequest};
use lockkeeper_dial::Body;
use lockkeeper_policy::{Denial, Reservation, Size};

use super::{
    request_body::{MeteredBody, RequestBody},
    send,
};
use crate::flow::FlowGuard;

/// The largest body that is read whole in order to sign it.
const LARGEST_READ: Size = Size(25 << 20);

pub(crate) struct Signing {
    pub request: SigningRequest,
    pub credential: Arc<Credential>,
}

impl Signing {
    /// Signs the request and attaches its body. The body streams, unless the signature needs all of it first.
    pub(super) async fn sign(
        self,
        guard: &FlowGuard,
        mut head: request::Parts,
        body: RequestBody,
        room: Reservation,
    ) -> Result<Request<Body>, Denial> {
        if !self.request.needs_body() || body.is_end_stream() {
            self.request.sign(&self.credential, &mut head, b"")?;
            return send::attach_body(guard, head, body, room).await;
        }
        let too_large = Denial::TooLargeToSign(LARGEST_READ);
        if body.size_hint().lower() > LARGEST_READ.0 {
            return Err(too_large);
        }
        let mut whole = Default::default();
        if let Some(mut upload) = MeteredBody::new(body, &guard.flow, Some(room)) {
            upload.watch_for_credentials(&head.headers);
            let read = upload.into_whole(LARGEST_READ).await;
            whole = read
                .map_err(|denial| if matches!(denial, Denial::BadRequest(_)) { too_large } else { denial })?;
        }
        head.headers.remove(EXPECT);
        self.request.sign(&self.credential, &mut head, &whole)?;
        Ok(Request::from_parts(head, Body::whole(whole)))
    }
}
