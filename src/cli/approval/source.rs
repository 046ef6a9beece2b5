//! Finds cards wherever they wait: at the runs on this data folder, and at the server.

use std::{
    io::{self, BufRead, BufReader, Write},
    os::unix::net::UnixStream,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, anyhow};
use http::Method;
use lockkeeper_broker::{Approval, Choice};
use lockkeeper_policy::{HostAccess, Role};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    cli::{
        Context, bad_input,
        client::{ApiClient, ApiRequest},
        given,
    },
    run_socket::{RunFolder, RunReply, RunRequest},
};

/// A run that has been stopped with Ctrl-Z accepts a connection, and never answers.
const RUN_ANSWERS_WITHIN: Duration = Duration::from_secs(20);
const TOKEN_USED_FOR: Duration = Duration::from_secs(600);

pub struct Sources<'a> {
    context: &'a Context,
    member: ApiClient,
    server: Server,
}

enum Server {
    /// Nothing says whose cards to ask a server for.
    Unused,
    /// `LOCKKEEPER_KEY` is the person's own token.
    OwnToken,
    /// A key vouches for the person. The client holds the token that was made at the time given.
    Vouched(String, Option<Box<(ApiClient, Instant)>>),
}

pub struct Found {
    pub approval: Approval,
    pub json: Value,
    /// `None` for a card at the server.
    run: Option<RunFolder>,
}

impl<'a> Sources<'a> {
    pub fn open(context: &'a Context, person: Option<String>) -> Result<Self> {
        let member = context.as_member(Role::Service)?;
        let has_own_token =
            member.own_key.as_ref().is_some_and(|key| key.starts_with("lkp_") || key.starts_with("eyJ"));
        let server = match person {
            Some(_) if has_own_token => {
                return Err(bad_input(
                    "LOCKKEEPER_KEY is a person's own token; unset it, or leave out --person",
                ));
            }
            Some(person) => Server::Vouched(person, None),
            None if has_own_token => Server::OwnToken,
            None if context.api.is_some() => {
                return Err(bad_input(
                    "say whose cards to read: give --person, or put their token in LOCKKEEPER_KEY",
                ));
            }
            None => Server::Unused,
        };
        Ok(Self { context, member, server })
    }

    /// Returns a sentence about the cards that are not being looked for, if a server may have some.
    pub fn advice(&self) -> &'static str {
        let may_have_server = self.member.folder.is_served() || self.member.own_key.is_some();
        if matches!(self.server, Server::Unused) && may_have_server {
            " For a server's cards, give --person."
        } else {
            ""
        }
    }

    pub fn waiting(&mut self) -> Result<Vec<Found>> {
        let mut waiting = Vec::new();
        for run in RunFolder::all(&self.member.folder) {
            // A run may end at any moment.
            let Ok((Value::Array(cards), _)) = ask(&run, &RunRequest::List) else { continue };
            for json in cards {
                waiting.push(Found::new(json, Some(run.try_clone()?))?);
            }
        }
        self.renew_token()?;
        if let Some(server) = self.server() {
            for json in server.list(&["approvals"], &[])? {
                waiting.push(Found::new(json, None)?);
            }
        }
        Ok(waiting)
    }

    /// `typed` is a card's id, or a link that holds it.
    pub fn find(&mut self, typed: &str) -> Result<Found> {
        let mut words = typed.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        let id = words.rfind(|word| word.starts_with("call_")).ok_or_else(|| {
            bad_input(format!(
                "{typed:?} is not a card's id, which begins with call_; `lockkeeper approval list` has them"
            ))
        })?;
        for run in RunFolder::all(&self.member.folder) {
            if let Ok((json @ Value::Object(_), _)) = ask(&run, &RunRequest::Show { id: id.into() }) {
                return Found::new(json, Some(run));
            }
        }
        self.renew_token()?;
        let missing = || anyhow!("no running `lockkeeper run` has the card {id}.{}", self.advice());
        let card = self.server().ok_or_else(missing)?.page(&["approvals", id], &[]);
        Found::new(card.with_context(|| format!("cannot read this person's card {id}"))?, None)
    }

    pub fn answer(&mut self, found: &Found, decision: Choice, access: Option<HostAccess>) -> Result<Value> {
        let id = found.approval.id.to_string();
        let digest = found.approval.digest.clone();
        if let Some(run) = &found.run {
            return Ok(ask(run, &RunRequest::Answer { id, decision, access, digest })?.0);
        }
        self.renew_token()?;
        let body = given(json!({"decision": decision, "digest": digest, "access": access}));
        self.server().context("there is no server")?.send(Method::POST, &["approvals", &id], Some(&body))
    }

    pub fn download(&self, found: &Found, handle: &str, to: &mut dyn Write) -> Result<()> {
        let id = found.approval.id.as_str();
        if let Some(run) = &found.run {
            let (size, mut bytes) =
                ask(run, &RunRequest::Attachment { id: id.into(), handle: handle.into() })?;
            size.as_u64().context("there is no such attachment")?;
            return Ok(io::copy(&mut bytes, to).map(drop)?);
        }
        let path = ["approvals", id, "attachments", handle];
        self.server().context("there is no server")?.download(&ApiRequest::new(Method::GET, &path), to)
    }

    fn server(&self) -> Option<&ApiClient> {
        match &self.server {
            Server::Unused => None,
            Server::OwnToken => Some(&self.member),
            Server::Vouched(_, made) => made.as_ref().map(|made| &made.0),
        }
    }

    fn renew_token(&mut self) -> Result<()> {
        if let Server::Vouched(person, made) = &mut self.server
            && made.as_ref().is_none_or(|made| made.1.elapsed() > TOKEN_USED_FOR)
        {
            let reply =
                self.member.send(Method::POST, &["person-tokens"], Some(&json!({"person": person})))?;
            let token = reply.get("token").and_then(Value::as_str).context("the reply holds no token")?;
            *made = Some(Box::new((
                self.context.as_member(Role::Service)?.with_key(token.into()),
                Instant::now(),
            )));
        }
        Ok(())
    }
}

impl Found {
    fn new(json: Value, run: Option<RunFolder>) -> Result<Self> {
        Ok(Self { approval: Approval::deserialize(&json).context("a card cannot be read")?, json, run })
    }
}

/// Returns a run's reply, and the stream of whatever follows it.
fn ask(run: &RunFolder, request: &RunRequest) -> Result<(Value, BufReader<UnixStream>)> {
    let exchange = || -> io::Result<(RunReply, _)> {
        let mut stream = run.connect()?;
        stream.set_read_timeout(Some(RUN_ANSWERS_WITHIN))?;
        writeln!(stream, "{}", json!(request))?;
        let mut stream = BufReader::new(stream);
        let mut line = String::new();
        stream.read_line(&mut line)?;
        Ok((serde_json::from_str(&line)?, stream))
    };
    let (reply, stream) = exchange().context("the run that asked has ended, or does not answer")?;
    Ok((reply.map_err(anyhow::Error::msg)?, stream))
}
