//! A sandbox's request to the MCP endpoint. It is answered in this process; here it is counted, capped and recorded.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http::{Request, Response, request};
use http_body_util::combinators::UnsyncBoxBody;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use lockkeeper_dial::BoxError;
use lockkeeper_live::{Direction, Session};
use lockkeeper_policy::{Denial, End, Size};

use crate::{
    download::Reply,
    forward::{self, Forwarded},
    headers,
    passage::Passage,
    upload::Upload,
};

const LARGEST_BODY: Size = Size(1 << 20);
const FAILED: Denial = Denial::Unavailable("the MCP endpoint failed");

pub type ToolsBody = UnsyncBoxBody<Bytes, BoxError>;
pub type ToolsReply = Pin<Box<dyn Future<Output = Option<Response<ToolsBody>>> + Send>>;
/// Answers as the session that the sandbox has signed in to, whatever the request says of itself.
pub type Tools = Box<dyn Fn(Arc<Session>, Request<Bytes>) -> ToolsReply + Send + Sync>;

/// It owns the passage until the body has ended, or until it is dropped.
pub(crate) struct Answer {
    passage: Passage,
    body: ToolsBody,
}

pub(crate) async fn ask(
    mut passage: Passage,
    head: request::Parts,
    body: Incoming,
) -> Result<Forwarded, Denial> {
    let (flow, visit) = (passage.flow.clone(), passage.visit.clone());
    let read = async {
        flow.charge_whole(Direction::Up, headers::request_size(&head))?;
        Upload::read_whole(body, &flow, LARGEST_BODY).await
    };
    let body = read.await.map_err(|denial| passage.refuse(denial))?;
    let answered = tokio::select! {
        biased;
        denial = flow.until_cut() => Err(denial),
        response = (visit.proxy.tools)(visit.session().clone(), Request::from_parts(head, body)) => response.ok_or(FAILED),
    };
    let (mut head, body) = answered.map_err(|denial| passage.fail(denial))?.into_parts();
    flow.notes().status = Some(head.status.as_u16());
    forward::pass_head(&passage, &mut head, Some(body.size_hint().lower()), None)
        .map_err(|denial| passage.fail(denial))?;
    if body.is_end_stream() {
        passage.end(End::Complete);
    }
    Ok(Forwarded {
        response: Response::from_parts(head, Reply::Tools(Box::new(Answer { passage, body }))),
        websocket: None,
    })
}

impl Answer {
    pub fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Denial>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx)).map(|frame| {
            let frame = frame.map_err(|_| FAILED)?;
            self.passage
                .flow
                .charge_whole(Direction::Down, frame.data_ref().map_or(0, Bytes::len))
                .map(|()| frame)
        });
        // hyper stops asking once it has the announced length, so the end is looked for now.
        if frame.as_ref().is_none_or(|frame| frame.is_ok() && self.body.is_end_stream()) {
            self.passage.end(End::Complete);
        }
        Poll::Ready(frame.map(|frame| frame.map_err(|denial| self.passage.fail(denial))))
    }

    pub fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    pub fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
