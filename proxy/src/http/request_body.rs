//! Counts and caps a request's body on its way to the origin.

pub(crate) mod expect_continue;
mod source;

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http::{
    HeaderMap,
    header::{CONTENT_TYPE, COOKIE, PROXY_AUTHORIZATION},
};
use http_body_util::{BodyExt, Limited};
use hyper::body::{Body, Frame, SizeHint};
use lockkeeper_credentials::{FormCheck, is_credential_header};
use lockkeeper_dial::{BoxError, CountedBody};
use lockkeeper_policy::{BufferUse, Denial, Reservation, Size};
use lockkeeper_state::Direction;

use self::expect_continue::ContinueSignal;
pub(crate) use self::source::RequestBody;
use super::{credentials::unreplaced::BodySearch, headers::fields_size, outbox::Outbox};
use crate::flow::{Flow, costs};

/// A request's body that is charged to its flow. An error in the body aborts the request, so the origin never takes a
/// partial body for a whole one.
pub(crate) struct MeteredBody {
    body: RequestBody,
    flow: Arc<Flow>,
    outbox: Arc<Outbox>,
    search: Option<BodySearch>,
    form: Option<FormCheck>,
    go_ahead: Option<ContinueSignal>,
}

/// A whole body, which counts against its session's memory for as long as anything holds it.
struct WholeBody(Vec<u8>, Reservation);

impl MeteredBody {
    /// Returns `None` if there is no body. `reservation` is released once the body has been written.
    pub fn new(body: RequestBody, flow: &Arc<Flow>, reservation: Option<Reservation>) -> Option<Self> {
        if body.is_end_stream() {
            return None;
        }
        flow.set_uploading(true);
        Some(Self {
            body,
            flow: flow.clone(),
            outbox: Outbox::new(reservation),
            search: None,
            form: None,
            go_ahead: None,
        })
    }

    /// Turns on the search of a form or JSON body for placeholders, and of a form for credentials that are not the
    /// session's.
    pub fn watch_for_credentials(&mut self, fields: &HeaderMap) {
        let policy = self.flow.session.effective_policy();
        if policy.secrets().next().is_none() && self.flow.secrets.is_empty() {
            return;
        }
        let kinds = fields
            .get_all(CONTENT_TYPE)
            .iter()
            .map(|kind| String::from_utf8_lossy(kind.as_bytes()).to_ascii_lowercase());
        let kinds = String::from_iter(kinds);
        self.search = BodySearch::for_type(&kinds);
        self.form =
            (self.flow.secrets.refuse_others() && kinds.contains("x-www-form-urlencoded")).then(|| {
                FormCheck::new(
                    policy.secrets().filter_map(|secret| secret.binding.placeholder.clone()).collect(),
                )
            });
    }

    pub fn wait_for(&mut self, signal: Option<ContinueSignal>) {
        self.go_ahead = signal;
    }

    /// Reads the whole body of a request that is answered in this process.
    pub async fn read_whole(body: CountedBody, flow: &Arc<Flow>, cap: Size) -> Result<Bytes, Denial> {
        match Self::new(RequestBody::Client(body), flow, None) {
            Some(upload) => upload.into_whole(cap).await,
            None => Ok(Bytes::new()),
        }
    }

    /// Reads the body into one buffer. The pieces are copied, since each piece keeps a larger buffer alive.
    pub async fn into_whole(mut self, cap: Size) -> Result<Bytes, Denial> {
        let flow = self.flow.clone();
        let mut whole = WholeBody(Vec::new(), flow.session.buffers.count(0));
        let read = async {
            while let Some(frame) = self.frame().await {
                let failure = |_| flow.check_cut().err().unwrap_or(Denial::BodyEndedEarly);
                let Ok(data) = frame.map_err(failure)?.into_data() else { continue };
                if (whole.0.len() + data.len()) as u64 > cap.0 {
                    return Err(Denial::BadRequest(format!("its body is larger than {cap}")));
                }
                whole.0.extend_from_slice(&data);
                whole.1.resize(whole.0.capacity() as u64, BufferUse::Request)?;
            }
            Ok(())
        };
        tokio::select! {
            biased;
            denial = flow.until_cut() => return Err(denial),
            read = read => read?,
        }
        Ok(Bytes::from_owner(whole))
    }

    /// Reads and discards a short body. A stream that is answered before its body has ended is reset (RFC 9113, section
    /// 8.1), and curl 7 then shows an error in place of the refusal.
    pub async fn pass_over(body: impl Body<Error: Into<BoxError>> + Unpin) {
        let mut body = Limited::new(body, 64 << 10);
        let to_end = async { while let Some(Ok(_)) = body.frame().await {} };
        tokio::time::timeout(Duration::from_millis(250), to_end).await.ok();
    }

    fn check_form(&mut self, piece: &[u8], is_last: bool) -> Result<(), Denial> {
        let checked = self.form.as_mut().map_or(Ok(()), |form| form.feed(piece, is_last));
        checked.map_err(|denial| self.flow.cut(denial.into()))
    }

    fn pass_trailers(&self, trailers: &mut HeaderMap) -> Result<(), Denial> {
        trailers.remove(PROXY_AUTHORIZATION);
        // Some servers read trailers as headers.
        if self.flow.secrets.refuse_others()
            && trailers.keys().any(|name| name == COOKIE || is_credential_header(name))
        {
            return Err(self.flow.cut(Denial::ForeignCredential("a trailer".into()).into()));
        }
        self.flow.charge_whole(Direction::Up, fields_size(trailers))
    }
}

impl Body for MeteredBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if let Some(signal) = &mut self.go_ahead {
            ready!(signal.poll(cx));
            self.go_ahead = None;
        }
        ready!(self.outbox.poll_room(cx, costs::SMALL_OUTBOX * 2));
        ready!(self.flow.poll_flushed(cx));
        let Some(frame) = ready!(Pin::new(&mut self.body).poll_frame(cx)) else {
            self.check_form(&[], true)?;
            return Poll::Ready(self.flow.check_cut().err().map(|denial| Err(denial.into())));
        };
        let mut frame = frame.map_err(|_| self.flow.cut(Denial::BodyEndedEarly.into()))?;
        let is_last = frame.is_trailers() || self.body.is_end_stream();
        self.check_form(frame.data_ref().map_or(&[], |data| data), is_last)?;
        if let Some(trailers) = frame.trailers_mut() {
            self.pass_trailers(trailers)?;
        }
        let Self { flow, outbox, search, .. } = &mut *self;
        if let Some(data) = frame.data_ref() {
            flow.charge_whole(Direction::Up, data.len())?;
            if let Some(search) = search {
                search.feed(flow, data);
            }
        }
        Poll::Ready(Some(Ok(frame.map_data(|data| Bytes::from_owner(outbox.piece(data))))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for MeteredBody {
    fn drop(&mut self) {
        self.flow.set_uploading(false);
    }
}

impl AsRef<[u8]> for WholeBody {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}
