//! Previews a policy change from any of the editors, and then saves the change exactly as it was previewed.

use axum::response::Response;
use lockkeeper_api::problem::Result;
use lockkeeper_config::{Diagnostic, Diagnostics, ReadPolicy, read_policy_value};
use lockkeeper_control::{Admin, Error, Paging, Versioned};
use lockkeeper_policy::{Difference, Merge, Policy};
use lockkeeper_store::{PolicyHead, sha256_hex};
use maud::{Markup, html};
use serde_json::{Value, json};

use crate::{
    context::{PageContext, onward},
    form::{BASE, PageForm, pointer},
    format::{Tone, code, link, notice, untrusted},
    policy_words,
    preview::{differences, replayed},
};

const MOST_SAVERS: u32 = 20;
const MOST_WARNINGS: usize = 20;

pub(crate) struct PolicyDraft {
    /// The edited policy, merged with whatever other admins have saved since the editor was opened.
    pub policy: Policy,
    base_version: i64,
    current: Versioned,
    /// The changes that other admins have saved since the editor was opened.
    theirs: Vec<Difference>,
    /// Our edits and their edits that cannot both be in force, in that order. `policy` has ours.
    conflicts: Option<[Vec<Difference>; 2]>,
    changes: Vec<Difference>,
    warnings: Vec<Diagnostic>,
    /// A hash of the changes, the conflicts and the version that saving would replace. It identifies one preview.
    digest: String,
}

pub(crate) enum DraftOutcome {
    Saved(Response),
    Shown(Markup),
}

/// Returns the policy to open an editor on, with a notice if that version is not the newest. A browser asks for an
/// older version only when the user goes back.
pub(crate) async fn open(admin: &Admin, cx: &mut PageContext) -> Result<(Policy, Markup)> {
    let current = cx.control().policies.policy(admin).await?;
    let older = cx.form.text(BASE).parse().ok().filter(|version| (0..current.version).contains(version));
    cx.form.set(BASE, [older.unwrap_or(current.version)]);
    let Some(version) = older else { return Ok((current.policy, Markup::default())) };
    let words = html! {
        p {
            "This form shows version " (version) ", and version " (current.version) " has been saved since. "
            "What you change here goes on top of that. " (link(cx.path(), "Start afresh from the newest")) "."
        }
    };
    Ok((cx.control().policies.policy_at(admin, version).await?.policy, notice(Tone::Wary, words)))
}

/// Loads the version of the policy that the form was opened on.
pub(crate) async fn base(admin: &Admin, cx: &PageContext) -> Result<Versioned> {
    let version = cx.form.text(BASE).parse().map_err(|_| Error::in_field(BASE, "open the page afresh"))?;
    Ok(cx.control().policies.policy_at(admin, version).await?)
}

/// Renders a policy editor's form. The Enter key presses the first button, so that button is hidden and never saves.
pub(crate) fn editor(form: &PageForm, action: &str, fields: Markup) -> Markup {
    form.editor(action, BASE, form.text(BASE), html! { button hidden {} (fields) })
}

/// Runs `work` on a blocking thread under the request's parse permit, because the form may be long.
pub(crate) async fn with_parse_permit<T: Send + 'static>(
    cx: &PageContext,
    work: impl FnOnce(&PageForm) -> T + Send + 'static,
) -> Result<T> {
    with_size(cx, cx.form.repeatable().map(|(_, value)| value.len()).sum(), work).await
}

async fn with_size<T: Send + 'static>(
    cx: &PageContext,
    size: usize,
    work: impl FnOnce(&PageForm) -> T + Send + 'static,
) -> Result<T> {
    let form = cx.form.clone();
    let permit = cx.turn.as_ref().ok_or(Error::Forbidden("an admin"))?;
    permit.work(size, move || work(&form)).await
}

/// Copies each named form field to its place in `policy`. An empty text field takes its default.
pub(crate) fn write_fields(policy: &mut Value, form: &PageForm, names: &[&str]) {
    let defaults = Policy::default().in_full();
    for name in names {
        let (Some(place), Some(default)) =
            (policy.pointer_mut(&pointer(name)), defaults.pointer(&pointer(name)))
        else {
            continue;
        };
        *place = match (default, form.with_unit(name)) {
            (Value::Array(_), _) => form.all(name).collect(),
            (Value::Bool(_), given) => given.is_some().into(),
            (_, given) => given.map_or_else(|| default.clone(), Value::from),
        };
    }
}

impl PolicyDraft {
    /// Builds a draft, and merges in any versions saved since `base`. `read` makes the edited policy from the form and
    /// the base policy.
    pub async fn read(
        admin: &Admin,
        cx: &PageContext,
        base: Versioned,
        read: impl FnOnce(&PageForm, &Policy) -> std::result::Result<ReadPolicy, Diagnostics> + Send + 'static,
    ) -> Result<Self> {
        let current = cx.control().policies.policy(admin).await?;
        let lists = cx.control().policies.named_lists(admin).await?;
        let must_merge = base.version != current.version;
        let work = move |form: &PageForm| {
            let mut read = read(form, &base.policy)?;
            let theirs = if base.version == current.version {
                Vec::new()
            } else {
                current.policy.differences_from(&base.policy)
            };
            let mut conflicts = None;
            if !theirs.is_empty() {
                let merge = Merge::of(&base.policy, &read.as_written(), &current.policy, &lists);
                conflicts = merge.has_conflicts().then_some([merge.our_conflicts, merge.their_conflicts]);
                read = read_policy_value(merge.policy)?;
            }
            let ReadPolicy { policy, warnings, .. } = read;
            let changes = policy.differences_from(&current.policy);
            let digest = sha256_hex(json!([current.version, changes, conflicts]).to_string());
            Result::Ok(Self {
                policy,
                base_version: base.version,
                current,
                theirs,
                conflicts,
                changes,
                warnings,
                digest,
            })
        };
        // A merge can take long however short the form is.
        let mut draft = if must_merge {
            with_size(cx, usize::MAX, work).await
        } else {
            with_parse_permit(cx, work).await
        }??;
        if draft.changes.iter().any(|change| change.field == "tools.rules") {
            draft.warnings.extend(cx.control().policies.idle_tool_rules(admin, &draft.policy).await?);
        }
        Ok(draft)
    }

    pub fn changes_nothing(&self) -> bool {
        self.changes.is_empty() && self.conflicts.is_none()
    }

    /// Returns the warnings that can be shown beside the form's fields. Warnings about tool rules are left out if a
    /// merge has brought in changes to those rules, because their numbers may not match the form's rows.
    pub fn warnings_for_fields(&self) -> Vec<Diagnostic> {
        let are_renumbered = self.theirs.iter().any(|change| change.field == "tools.rules");
        self.warnings
            .iter()
            .filter(|warning| !are_renumbered || tool_rule_number(warning).is_none())
            .cloned()
            .collect()
    }

    /// Saves the draft if the user pressed "Save" on a preview that is still accurate, and agreed to replace any
    /// conflicting edits. Otherwise renders the preview. `editor` is the path of the editor's page.
    pub async fn save_or_show(&self, admin: &Admin, cx: &PageContext, editor: &str) -> Result<DraftOutcome> {
        let control = cx.control();
        let previewed = cx.form.given("save");
        let is_holding = previewed == Some(&self.digest);
        if is_holding && (self.conflicts.is_none() || cx.form.given("replace") == previewed) {
            control
                .policies
                .put_policy(admin, self.policy.clone(), |version| version == self.current.version)
                .await?;
            return Ok(DraftOutcome::Saved(onward(editor, "in-force")));
        }
        let changes_network = self.changes.iter().any(|change| change.field.starts_with("egress."));
        let replay = if changes_network {
            Some(control.policies.replay(admin, &self.policy, None).await?)
        } else {
            None
        };
        let paging = Paging { limit: Some(MOST_SAVERS), cursor: None };
        let versions = control.policies.policy_versions(admin, &paging).await?.items;
        Ok(DraftOutcome::Shown(html! {
            section #preview .preview {
                h2 { "Review before saving" }
                @if is_holding {
                    (notice(Tone::Bad, html! { p role="alert" { "Not saved yet: settle the conflict below first." } }))
                } @else if previewed.is_some() {
                    (notice(Tone::Wary, html! { p role="alert" { "Not saved yet: the change is no longer the one that was shown. This is how it stands now." } }))
                }
                @if !self.theirs.is_empty() { (self.saved_meanwhile(&versions)) }
                @if let Some(conflicts) = &self.conflicts { (self.conflict(&cx.form, conflicts)) }
                @if self.changes.is_empty() {
                    p { "This is the policy that is in force, so there is nothing to save." }
                } @else {
                    @if !self.theirs.is_empty() { h3 { "What saving would change" } }
                    (differences(&self.changes))
                    (self.warned(&cx.form))
                    @if let Some(replay) = &replay { (replayed(replay)) }
                    div.actions {
                        button.primary name="save" value=(self.digest) formaction=(editor) { "Save" }
                        a href=(editor) { "Discard the change" }
                    }
                }
            }
        }))
    }

    /// Renders a notice of who saved which changes during the edit. `versions` has the newest first.
    fn saved_meanwhile(&self, versions: &[PolicyHead]) -> Markup {
        let since = versions
            .iter()
            .rev()
            .filter(|head| (self.base_version + 1..=self.current.version).contains(&head.version));
        let unnamed = self.current.version - self.base_version - since.clone().count() as i64;
        let words = html! {
            p {
                strong {
                    @if unnamed > 0 { "After " (unnamed) " other versions, " }
                    @for (at, head) in since.enumerate() {
                        @if at > 0 { ", and " }
                        (untrusted(head.by.name())) " saved version " (head.version)
                    }
                    " while you were editing."
                }
                " Your change goes on top of this:"
            }
            (differences(&self.theirs))
        };
        notice(Tone::Wary, words)
    }

    fn conflict(&self, form: &PageForm, [ours, theirs]: &[Vec<Difference>; 2]) -> Markup {
        let hint =
            "Nothing is saved unless you tick this. To keep theirs, take your edit out of the form below.";
        let words = html! {
            p { strong { "These edits conflict, so they cannot both be in force." } }
            div.columns.sides {
                div { h3 { "Yours" } (differences(ours)) }
                div { h3 { "Theirs" } (differences(theirs)) }
            }
            @if !self.changes.is_empty() {
                (form.tick("checkbox", "replace", &self.digest, "Replace their change with mine", hint))
            }
        };
        notice(Tone::Bad, words)
    }

    fn warned(&self, form: &PageForm) -> Markup {
        let place = |warning: &Diagnostic| match tool_rule_number(warning)
            .and_then(|at| self.policy.tools.rules.get(at))
        {
            Some(rule) => Some(html! { "The rule for " (code(&rule.pattern)) }),
            None => policy_words::label(warning.field.as_deref()?).map(untrusted),
        };
        html! {
            @for warning in self.warnings.iter().take(MOST_WARNINGS) {
                (notice(Tone::Wary, html! { p {
                    @if let Some(place) = place(warning) { strong { (place) } " · " }
                    (form.mistakes.words(&warning.message))
                } }))
            }
            @if self.warnings.len() > MOST_WARNINGS { p.hint { "And " (self.warnings.len() - MOST_WARNINGS) " more warnings." } }
        }
    }
}

fn tool_rule_number(warning: &Diagnostic) -> Option<usize> {
    warning.field.as_deref()?.strip_prefix("tools.rules[")?.split(']').next()?.parse().ok()
}
