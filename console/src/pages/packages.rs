//! Shows which packages sessions have fetched, and has the form that adds a rule for a package index.

use axum::{response::Response, routing::get};
use lockkeeper_api::{
    extract::Path,
    problem::Result,
    routes::{
        audit::Filtered,
        packages::{NoParams, bill_of_materials},
    },
};
use lockkeeper_audit::{FetchedPackage, FetchedPackages};
use lockkeeper_control::{Auditor, Error};
use lockkeeper_policy::{PackageIndex, PackageKind, PackageRule, Rule, read_min_age};
use maud::{Markup, html};

use super::audit;
use crate::{
    PageRoutes,
    context::SignedInAs,
    form::PageForm,
    format::{
        Tone, address, below, code, count, empty, link, moment, notice, section, table, text, untrusted,
    },
};

const KIND: &str = "packages.kind";
const INDEX: &str = "packages.index";
const MIN_AGE: &str = "packages.min_age";
const ALLOW: &str = "packages.allow";
const DENY: &str = "packages.deny";
/// A longer list is folded away on a session's page.
const SHOWN_OPEN: usize = 15;

pub(super) fn routes() -> PageRoutes {
    PageRoutes::new().route("/packages", get(search)).route("/sessions/{id}/packages.cdx.json", get(export))
}

async fn search(SignedInAs(auditor, mut cx): SignedInAs<Auditor>) -> Result<Response> {
    let reader = cx.control().audit.reader(auditor);
    let searched = async {
        if cx.form.given("package").is_none() {
            return Result::Ok(None);
        }
        let Filtered(search, NoParams {}) = audit::filtered(&cx.form, &[])?;
        Ok(Some(reader.packages(&search).await?))
    }
    .await;
    let found = cx.form.unless_refused(searched).flatten();
    let row = |item: &FetchedPackage| {
        let who = item.actor.as_ref().map_or(item.session.as_str(), |actor| &actor.id);
        let session = html! { (link(&below("/sessions", &item.session), who)) div.hint { (untrusted(item.session.as_str())) } };
        [session, text(item.ecosystem), code(&item.package), code(&item.version), moment(item.first_at)]
    };
    let body = html! {
        p.lead { "Find the sessions that have fetched a package under a rule for its index." }
        section { form method="get" action="/packages" {
            div.columns.small.filters {
                (cx.form.input("package", "Package", "Such as numpy or @types/node"))
                (cx.form.input("version", "Version", "Any, if left empty"))
            }
            button.primary { "Search" }
        } }
        @if let Some(found) = &found {
            (incomplete(found))
            @if found.items.is_empty() {
                (empty("No session has fetched it", html! { "Packages that came under another rule, or from a cache, are not known." }))
            } @else {
                section { (table(["Session", "Kind", "Package", "Version", "First fetched (UTC)"], found.items.iter().map(row))) }
            }
        }
    };
    Ok(cx.screen("Packages", body))
}

async fn export(SignedInAs(auditor, cx): SignedInAs<Auditor>, Path(id): Path<String>) -> Result<Response> {
    Ok(bill_of_materials(&cx.control().audit.reader(auditor).packages_of(&id).await?, &id))
}

/// Renders the section of a session's page, if the session has fetched anything.
pub(super) fn of_session(id: &str, found: &FetchedPackages) -> Markup {
    let row = |item: &FetchedPackage| {
        let others =
            address("/packages", [("package", item.package.as_str()), ("version", item.version.as_str())]);
        [text(item.ecosystem), code(&item.package), link(&others, &item.version), moment(item.first_at)]
    };
    let content = html! {
        (incomplete(found))
        details open[found.items.len() <= SHOWN_OPEN] {
            summary { "It fetched " (count(found.items.len(), "packages")) }
            (table(["Kind", "Package", "Version", "First fetched (UTC)"], found.items.iter().map(row)))
        }
        div.actions { a.button href=(below("/sessions", id) + "/packages.cdx.json") { "Export as CycloneDX" } }
    };
    html! { @if !found.items.is_empty() { (section("Packages", content)) } }
}

fn incomplete(found: &FetchedPackages) -> Markup {
    html! { @if !found.complete { (notice(Tone::Wary, html! { p { "There are too many to list, and these are the newest." } })) } }
}

/// Renders the fields of a new rule, inside the editor of internet access.
pub(super) fn rule_fields(form: &PageForm) -> Markup {
    html! {
        details open[form.uses(&[INDEX, MIN_AGE, ALLOW, DENY])] {
            summary { "Add a package index" }
            p.hint { "Sandboxes can then install from it, and nothing but the packages' names leaves. The rule joins the allowed domains when you review the change." }
            div.columns {
                (form.select(KIND, "Kind of packages", "", &[("python", "Python (pip, uv)"), ("npm", "npm (npm, pnpm)")]))
                (form.input(INDEX, "URL of the index", "As the installer is given it, such as https://index.example.org/simple/"))
                (form.input(MIN_AGE, "Hide versions younger than", "Such as 3d. None are hidden, if left empty"))
                (form.input(ALLOW, "Only these packages", "Any, if left empty. * stands for any text"))
                (form.input(DENY, "Never these packages", "Names, with spaces or commas between them"))
            }
        }
    }
}

/// Moves the rule that the fields describe, if they are in use, to the end of the text box `list`.
pub(super) fn add_rule(form: &mut PageForm, list: &str) -> Result<()> {
    if !form.uses(&[INDEX, MIN_AGE, ALLOW, DENY]) {
        return Ok(());
    }
    let kind: PackageKind = form.text(KIND).parse().map_err(|why| Error::in_field(KIND, why))?;
    let index = PackageIndex::new(kind, form.text(INDEX)).map_err(|why| Error::in_field(INDEX, why))?;
    let min_age =
        form.given(MIN_AGE).map(read_min_age).transpose().map_err(|why| Error::in_field(MIN_AGE, why))?;
    let names = |field| {
        let words = form.given(field)?.split([' ', ',', ';']).filter(|word| !word.is_empty());
        Some(Vec::from_iter(words.map(str::to_owned)))
    };
    PackageRule::new(index.clone(), None, names(ALLOW), None).map_err(|why| Error::in_field(ALLOW, why))?;
    let rule = PackageRule::new(index, min_age, names(ALLOW), names(DENY)).and_then(Rule::of_packages);
    let rule = rule.map_err(|why| Error::in_field(DENY, why))?;
    form.set(list, [format!("{}\n{rule}\n", form.text(list).trim_end()).trim_start()]);
    for field in [INDEX, MIN_AGE, ALLOW, DENY] {
        form.set(field, [""]);
    }
    Ok(())
}
