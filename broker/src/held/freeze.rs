//! Freezes a sandbox's request: seals its body into a file as it arrives, and fixes its head.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use base64::prelude::{BASE64_STANDARD, Engine};
use http::{
    HeaderMap, HeaderName, HeaderValue,
    header::{CONTENT_LENGTH, CONTENT_TYPE, EXPECT},
};
use lockkeeper_policy::{CallCode, Denial, Kind, Record};
use lockkeeper_state::{
    Session,
    approvals::{BodyPieces, HeldRequest, Question},
};
use lockkeeper_store::{HeldFacts, TokenHash, hex};
use serde::{Deserialize, Serialize};

use super::{
    HeldTraffic,
    ask::{Draft, Earlier},
    body_card::StoredBody,
    fingerprint,
    multipart::{self, Splitter},
    request_card, to_denial,
};
use crate::{
    FileInfo, FileWriter,
    approvals::frozen::Work,
    failure::{CallFailure, Result},
    now,
};

/// All that is sent if a request's card is approved.
#[derive(Serialize, Deserialize)]
pub(crate) struct FrozenRequest {
    pub method: String,
    /// The path and the query.
    pub uri: String,
    /// Each header's name, and its value in base64.
    headers: Vec<(String, String)>,
    pub body: Option<FileInfo>,
    /// Where in the body each of the card's attachments lies, by its handle.
    pub attachments: BTreeMap<String, Range<u64>>,
}

/// A body that has been read to its end.
pub(super) struct ReadBody {
    fingerprint: TokenHash,
    size: u64,
    segments: Vec<Range<u64>>,
    /// The file that holds the body, or why there is none. A request that repeats another needs none.
    file: Result<FileWriter>,
}

impl FrozenRequest {
    pub fn headers(&self) -> Option<HeaderMap> {
        let read = |(name, value): &(String, String)| {
            let value = HeaderValue::from_bytes(&BASE64_STANDARD.decode(value).ok()?).ok()?;
            Some((name.parse::<HeaderName>().ok()?, value))
        };
        self.headers.iter().map(read).collect()
    }
}

impl HeldTraffic {
    pub(super) async fn freeze(
        &self,
        session: &Arc<Session>,
        request: &HeldRequest,
        body: &mut dyn BodyPieces,
    ) -> std::result::Result<ReadBody, Denial> {
        let fingerprint_with = |body| {
            fingerprint::of_request(&self.call_store.keyring, session, request, body).map_err(to_denial)
        };
        let of_push = fingerprint::of_push(request).map(fingerprint_with).transpose()?;
        let content_type = request.headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
        let mut file = Ok(self.files.new_file(session, "body", content_type));
        if let Some(fingerprint) = &of_push
            && let Earlier::Standing(_) = self.earlier(session, fingerprint).await.map_err(to_denial)?
        {
            file =
                Err(CallFailure::new(CallCode::Interrupted, "this push's card has just ended; push again"));
        }

        let limit = session.effective_policy().limits().file;
        let allowance = session.effective_policy().limits().session_upload;
        let mut splitter = Splitter::new(multipart::boundary(&request.headers).as_deref());
        let mut size = 0;
        while let Some(piece) = body.next().await? {
            size += piece.len() as u64;
            if size > limit.0 {
                return Err(Denial::TooLargeToAsk(limit));
            } else if of_push.is_none() {
                splitter.feed(&piece);
            }
            // A body is stored before it is known to be a repeat, so a sandbox could otherwise keep the disk busy for ever.
            if file.is_ok() && session.frozen_bytes.fetch_add(piece.len() as u64, Relaxed) > allowance.0 {
                let why = format!(
                    "the session has asked about {allowance} of requests, as much as limits.session_upload allows"
                );
                file = Err(CallFailure::new(CallCode::SizeLimit, why));
            }
            // The reading goes on past a full quota, since an approved request must still be recognised.
            if let Ok(writer) = &mut file
                && let Err(failure) = writer.write(&piece).await
            {
                file = Err(failure);
            }
        }
        let (digest, segments) = splitter.finish();
        let fingerprint = of_push.map_or_else(|| fingerprint_with(hex(digest).into()), Ok)?;
        Ok(ReadBody { fingerprint, size, segments, file })
    }

    pub(super) async fn ask_request(
        self,
        session: Arc<Session>,
        mut request: HeldRequest,
        ReadBody { fingerprint, size, segments, file }: ReadBody,
    ) -> Result<Question> {
        let _turn = session.asking.lock().await;
        let was_sent_before = match self.earlier(&session, &fingerprint).await? {
            Earlier::Standing(id) => return Ok(self.standing(&id)),
            earlier => matches!(earlier, Earlier::Used),
        };
        // The body is whole, so it goes with its length, and waits for no invitation.
        request.headers.remove(EXPECT);
        if size > 0 || request.headers.contains_key(CONTENT_LENGTH) {
            request.headers.insert(CONTENT_LENGTH, size.into());
        }
        let file = if size > 0 { Some(file?.finish().await?) } else { None };
        let handle = file.as_ref().map(|file| file.handle.clone());

        let body = file.map(|file| StoredBody::new(&self.files, &session.org.id, file, segments));
        let asked = match draft(&session, &request, body, was_sent_before).await {
            Ok(draft) => self.ask(&session, &fingerprint, draft).await,
            Err(failure) => Err(failure),
        };
        // After a failure of the database the card may have been stored all the same, and the file is left to expire.
        let is_unused = match &asked {
            Ok(question) => question.new_title.is_none(),
            Err(failure) => failure.code != CallCode::Unavailable,
        };
        if let Some(handle) = handle.filter(|_| is_unused) {
            self.call_store.store.delete_file(&session.org.id, &handle).await?;
        }
        asked
    }
}

async fn draft(
    session: &Session,
    request: &HeldRequest,
    mut body: Option<StoredBody>,
    was_sent_before: bool,
) -> Result<Draft> {
    let card = request_card::card(session, request, body.as_mut(), was_sent_before).await?;
    let (body, attachments) = body.map(|body| (body.file, body.attachments)).unzip();
    let encoded =
        |(name, value): (&HeaderName, &HeaderValue)| (name.to_string(), BASE64_STANDARD.encode(value));
    let frozen = FrozenRequest {
        method: request.method.to_string(),
        uri: request.uri.to_string(),
        headers: request.headers.iter().map(encoded).collect(),
        body,
        attachments: attachments.unwrap_or_default(),
    };
    let as_recorded = Record { path: Some(&request.recorded_path), ..Record::new(now(), Kind::Request) };
    let facts = HeldFacts {
        host: request.target.host.as_str().into(),
        port: request.target.port,
        method: Some(request.method.as_str().chars().take(32).collect()),
        path: as_recorded.redacted(|record| record.path.map(str::to_owned)),
        content: request.content.as_ref().map(|content| content.facts()),
    };
    let rule = request.refused.rule.as_deref().map(str::to_owned);
    Ok(Draft { card, work: Work::Request(Box::new(frozen)), facts, rule })
}
