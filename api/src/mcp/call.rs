//! `tools/call`: the broker's call, its approval link, and its outcome as a result that a model can act on.

use std::{pin::pin, sync::Arc};

use axum::response::Response;
use http::StatusCode;
use lockkeeper_broker::{Attended, CallError, CallView, NewCall, Progress, Repeating};
use lockkeeper_control::Control;
use lockkeeper_live::Session;
use lockkeeper_policy::{CallCode, CallStatus};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::{
    envelope::{Asked, Elicits},
    reply::{Aside, Failure},
    with,
};

const KEY: &str = "lockkeeper/idempotencyKey";
/// Of our one input request.
const APPROVAL: &str = "approval";

struct Call<'a> {
    control: &'a Control,
    session: &'a Arc<Session>,
    asked: &'a Asked,
    aside: Option<Aside>,
    /// Each notification must tell of more than the one before.
    progress: Option<f64>,
}

pub(super) async fn answer(control: Arc<Control>, session: Arc<Session>, asked: Asked) -> Response {
    let work = async move |mut asked: Asked, aside| {
        let arguments = std::mem::take(&mut asked.arguments);
        let outcome = Call { control: &control, session: &session, asked: &asked, aside, progress: None }
            .run(arguments)
            .await;
        (asked, outcome)
    };
    asked.answer_later(work).await
}

impl Call<'_> {
    async fn run(mut self, arguments: Value) -> Result<Value, Failure> {
        let (broker, asked, (new, repeating)) =
            (&self.control.broker, self.asked, read(self.asked, arguments)?);
        if asked.is_modern
            && !broker.mirrors_arguments(self.session, &new, &asked.headers).await.map_err(CallError::from)?
        {
            return Err(Failure::mismatch("Mcp-Param"));
        }

        let call = self.attend(new, repeating).await?;
        let Some(url) = call.view.approval_url.clone() else {
            return result(call, asked.is_modern);
        };

        let message = format!("{} needs your approval.", asked.at("/name").as_str().unwrap_or_default());
        let elicitation = json!({"mode": "url", "url": url, "message": message});
        let (mut wait, id) = (self.session.org.call_times().wait.duration(), call.view.id.to_string());
        // The worker writes this, so it says only whether to wait.
        let action = asked.at("/inputResponses").get(APPROVAL).and_then(|response| response.get("action"));
        let elicits_aside = !asked.is_modern && asked.elicits() == Elicits::Links && self.aside.is_some();
        match action {
            None if asked.is_modern && asked.elicits() == Elicits::Links => {
                let requests = json!({APPROVAL: {"method": "elicitation/create", "params": elicitation}});
                let state = broker.request_state(self.session, &call).map_err(CallError::from)?;
                return Ok(
                    json!({"resultType": "input_required", "inputRequests": requests, "requestState": state}),
                );
            }
            Some(action) if action != "accept" => wait = Default::default(),
            _ if elicits_aside => self.say(
                Some(format!("{id} for {}", asked.id)),
                "elicitation/create",
                with(elicitation, "elicitationId", Some(id.clone())),
            ),
            // The person may have no link until this returns.
            None if !call.is_repeat => wait /= 2,
            _ => {}
        }
        let waiting = Progress { progress: self.progress.map_or(0.0, |last| last + 1.0), total: None };
        self.report(waiting, Some(format!("Waiting for approval at {url}")));
        let call = broker.await_answer(self.session, call, wait).await?;
        if elicits_aside && call.view.status.is_final() {
            self.say(None, "notifications/elicitation/complete", json!({"elicitationId": id}));
        }
        result(call, asked.is_modern)
    }

    async fn attend(&mut self, new: NewCall, repeating: Repeating) -> Result<Attended, CallError> {
        let (sender, mut reports) = mpsc::channel(32);
        let wants_progress = self.aside.is_some() && self.asked.meta("progressToken").is_some();
        let mut attending =
            pin!(self.control.broker.attend(self.session, new, repeating, wants_progress.then_some(sender)));
        loop {
            tokio::select! {
                biased;
                Some(progress) = reports.recv() => self.report(progress, None),
                call = &mut attending => return call,
            }
        }
    }

    fn report(&mut self, progress: Progress, message: Option<String>) {
        let token = self.asked.meta("progressToken").filter(|token| token.is_string() || token.is_i64());
        if let Some(token) = token.filter(|_| self.progress < Some(progress.progress)) {
            self.progress = Some(progress.progress);
            self.say(
                None,
                "notifications/progress",
                with(with(json!(progress), "progressToken", Some(token.clone())), "message", message),
            );
        }
    }

    fn say(&self, id: Option<String>, method: &str, params: Value) {
        if let Some(aside) = &self.aside {
            aside.send(id, method, params);
        }
    }
}

fn read(asked: &Asked, arguments: Value) -> Result<(NewCall, Repeating), Failure> {
    let text = |value: Option<&Value>, name: &str, longest: usize| {
        let advice = || Failure::invalid(format!("{name} is text of 1 to {longest} bytes"));
        let read = |value: &Value| {
            value
                .as_str()
                .filter(|text| (1..=longest).contains(&text.len()))
                .map(str::to_owned)
                .ok_or_else(advice)
        };
        value.map(read).transpose()
    };
    let tool = text(Some(asked.at("/name")), "name", 256)?.unwrap_or_default();
    let repeating = Repeating {
        key: text(asked.meta(KEY), KEY, 256)?,
        state: text(asked.params.get("requestState"), "requestState", 1024)?,
    };
    let are_objects = |responses: &Value| {
        responses.as_object().is_some_and(|responses| responses.values().all(Value::is_object))
    };
    match arguments {
        _ if !asked.params.get("inputResponses").is_none_or(are_objects) => {
            Err(Failure::invalid("inputResponses is an object of objects"))
        }
        Value::Null | Value::Object(_) => Ok((NewCall { tool, arguments }, repeating)),
        _ => Err(Failure::invalid("arguments is an object")),
    }
}

fn result(Attended { mut view, earlier, .. }: Attended, is_modern: bool) -> Result<Value, Failure> {
    let text = |text: &str| json!({"type": "text", "text": text});
    let mut result = match view
        .result
        .take()
        .map(|result| (serde_json::from_str(result.get()).unwrap_or_default(), result))
    {
        Some((whole, _)) if view.is_remote => whole,
        Some((value, raw)) => with(
            json!({"content": [text(raw.get())], "isError": false}),
            "structuredContent",
            Some::<Value>(value),
        ),
        None if view.code == Some(CallCode::UnknownTool) => {
            return Err(Failure::invalid(view.message.unwrap_or_default()));
        }
        None => json!({"content": [text(&explain(&view))], "isError": true}),
    };
    if let Some((content, made)) = result.get_mut("content").and_then(Value::as_array_mut).zip(earlier) {
        content.push(text(&format!("This is the outcome of an earlier call with the same arguments, made at {made:.0}. Nothing was sent again.")));
    }
    // The older revisions know only objects.
    if let Some(fields) = result.as_object_mut().filter(|_| !is_modern) {
        fields.retain(|name, value| name != "structuredContent" || value.is_object());
    }
    Ok(with(result, "_meta", Some(json!({"lockkeeper/call": view}))))
}

fn explain(view: &CallView) -> String {
    let again = "make the very same call again, which waits for this one and sends nothing twice";
    match (&view.approval_url, view.status) {
        (Some(url), _) => format!(
            "Nothing has been sent: this is waiting for the person's approval at {url} . Give them the link, and then {again}."
        ),
        (None, CallStatus::Running) => format!("This is still being sent; {again}."),
        (None, status) => {
            let code = view.code.map(|code| format!(" ({code})")).unwrap_or_default();
            format!("{status}{code}: {}", view.message.as_deref().unwrap_or_default())
        }
    }
}

impl From<CallError> for Failure {
    fn from(error: CallError) -> Self {
        match error {
            CallError::Refused(fault) => Self::new(StatusCode::OK, -32603, fault),
            _ => Self::invalid(error),
        }
    }
}
