//! What `serve` says once it is ready.

use std::io::Write;

use lockkeeper_config::Settings;

use super::listeners::Listeners;
use crate::{
    cli::own_command,
    data_dir::{DataDir, FIRST_ORG},
};

/// Only the first start has a `link`.
pub fn print(settings: &Settings, folder: &DataDir, listeners: &Listeners, link: Option<String>) {
    let (proxy, api) = (listeners.proxy_address, listeners.api_address);
    tracing::info!(%proxy, %api, version = env!("CARGO_PKG_VERSION"), "listening");

    let data = match settings.database_url {
        Some(_) => "PostgreSQL".to_owned(),
        None => folder.path().display().to_string(),
    };
    let mut text = format!("Lockkeeper is ready.\n  proxy  http://{proxy}\n  API    http://{api}\n");
    for (key, address) in listeners.addresses.iter().skip(2) {
        text += &format!("  {key:5}  {address}\n");
    }
    text += &format!("  data   {data}\n\n");
    let lockkeeper = own_command(settings, folder);
    if let Some(link) = link {
        text += &format!(
            "The organisation \"{FIRST_ORG}\" is new, and has no internet access. This link opens its console, \
             once, within an hour:\n  {link}\n\nOr, in another terminal:\n  \
             {lockkeeper} policy allow example.org\n  \
             {lockkeeper} session exec -- curl -sSI https://example.org https://example.net\n"
        );
    } else {
        text += &format!(
            "To open the console, or see what sandboxes have done, in another terminal:\n  {lockkeeper} console\n"
        );
    }
    let to: &mut dyn Write =
        if settings.audit.stdout { &mut std::io::stderr() } else { &mut std::io::stdout() };
    // Nobody may be reading, and that is no reason to stop.
    writeln!(to, "{text}  {lockkeeper} audit list").ok();
}
