//! Collects the routes of all pages. A GET only reads, and every change is a POST.

mod agents;
mod alerts;
mod allowing;
mod approvals;
mod audit;
mod connections;
mod connector_form;
mod connectors;
mod definitions;
mod evidence;
mod history;
mod internet;
mod keys;
mod oauth_form;
mod overview;
mod packages;
mod pasted;
mod records;
mod report;
mod review;
mod secret_form;
mod secrets;
mod sessions;
mod sign_in;
mod tools;
mod totals;
mod webhooks;

use lockkeeper_control::Paging;

use crate::PageRoutes;

pub(crate) fn routes() -> PageRoutes {
    let groups = [
        sign_in::routes,
        overview::routes,
        internet::routes,
        tools::routes,
        history::routes,
        sessions::routes,
        secrets::routes,
        keys::routes,
        connectors::routes,
        agents::routes,
        review::routes,
        webhooks::routes,
        approvals::routes,
        connections::routes,
        audit::routes,
        totals::routes,
        packages::routes,
        evidence::routes,
        alerts::routes,
        report::routes,
    ];
    groups.into_iter().fold(PageRoutes::new(), |all, group| all.merge(group()))
}

fn first(limit: u32) -> Paging {
    Paging { limit: Some(limit), cursor: None }
}
